"""Students that train on several ranks, through the real torchrun."""

import contextlib
import socket
from pathlib import Path

import psutil
import pytest
import torch
from projects import TINY, finish, stage, wait_for
from troubles import all_end, descendants, ended_afterwards

from demoflow.artifacts import load_policy

# Adam would blow rounding error up to whole steps wherever a gradient is nearly 0.
SETTINGS = (
    TINY.replace("[students.bc]\nupdates = 20", "[students.bc]\nupdates = 600")
    .replace(
        "updates = 10\n", 'updates = 10\nbatch_size = 7\noptimizer = "sgd"\nlr = 1\ncontext = 40\n'
    )
    .replace("context = 3\n", "")
)


def assert_alike(first, second, name, tolerance):
    weights = [load_policy(stage(result, name)["path"]).state_dict() for result in (first, second)]
    # Rounding can put one input on the other side of a ReLU's kink. Only the pace head has ReLUs.
    for key, value in weights[0].items():
        allowed = 1e-3 if key.startswith("pace_head") else tolerance
        torch.testing.assert_close(value, weights[1][key], rtol=0, atol=allowed, msg=key)
    assert weights[0].keys() == weights[1].keys()


@pytest.fixture(scope="module")
def alone(new_project, finished):
    project = new_project().copy_from(finished)
    project.write("tiny.toml", SETTINGS)
    project.first = project.run()
    return project


def test_two_ranks_match_one_and_stop_together(new_project, alone):
    project = new_project().copy_from(alone)
    result = project.run(
        *("--set", "students.dt.world_size=2", "--set", "students.bc.world_size=2"),
        *("--set", "students.bc.validation.stop_return=1"),
    )
    assert_alike(result, alone.first, "dt", 1e-5)
    assert stage(result, "bc")["metrics"]["updates"] == 60
    assert stage(result, "bc")["metrics"]["stop_reason"] == "target"
    assert len(project.runs("params.world_size = '2'")) == 2
    assert len(project.versions()) == len(alone.versions()) + 2


@pytest.mark.slow
def test_two_nodes_match_one_and_resume_exactly_after_a_rank_dies(new_project, alone):
    project = new_project().copy_from(alone)
    with socket.create_server(("127.0.0.1", 0)) as free:
        rendezvous = f"127.0.0.1:{free.getsockname()[1]}"
    # The function that two ranks on one node compute too, so their digests are equal.
    two = ("--set", "students.bc.world_size=2", "--set", "checkpoint_seconds=0")
    nodes = (*two, "--set", "students.bc.nodes=2", "--set", f"students.bc.rendezvous={rendezvous}")

    with ended_afterwards(project.start("run", "tiny.toml", *two)) as command:
        wait_for(lambda: list(project.workspace.glob("stages/student/*/checkpoint/*.json")))
        family = descendants(command)
        sockets = [s for process in family for s in process.net_connections()]
        assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}
        (second_rank,) = [process for process in family if rank_of(process) == "1"]
        second_rank.kill()
        outcome = finish(command)
    assert outcome.status == 1 and "Traceback" not in outcome.stderr
    assert "rank died" in outcome.stderr.partition("Error: bc: ")[2]
    all_end(family)

    with ended_afterwards(project.start("join", rendezvous, "--node", 1)) as other_node:
        resumed = project.run(*nodes, "--set", "checkpoint_seconds=60")
        assert finish(other_node).status == 0
    assert stage(resumed, "bc")["metrics"]["resumed_from"] > 0
    assert_alike(resumed, alone.first, "bc", 1e-3)

    unbroken = project.run("--set", "students.bc.world_size=2", "--refresh", "bc")
    assert "resumed_from" not in stage(unbroken, "bc")["metrics"]
    assert stage(unbroken, "bc")["digest"] == stage(resumed, "bc")["digest"]
    assert not list(Path(project.workspace / "rendezvous").iterdir())


def rank_of(process):
    with contextlib.suppress(psutil.Error):
        return process.environ().get("RANK")
