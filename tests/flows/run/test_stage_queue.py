import pytest

from demoflow.flows.plan.graph import load_graph
from demoflow.flows.run.execution import Execution
from demoflow.flows.run.stage_queue import in_starting_order


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Execution(load_graph("cartpole", ["seeds=[0,1,2]"])).nodes


def test_one_job_finishes_a_seed_before_the_next(nodes):
    assert in_starting_order(nodes, 1) == nodes


def test_two_jobs_start_the_last_expert_before_the_first_evaluation(nodes):
    titles = [node.title for node in in_starting_order(nodes, 2)]
    assert titles.index("expert (seed 2)") < titles.index("evaluate:expert (seed 0)")
    assert titles.index("dt (seed 0)") < titles.index("dt (seed 1)")
