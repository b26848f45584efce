"""A run of several tasks: what it prints, records and registers."""

import pytest
from projects import computed, score, stage
from table_tasks import SMALL, SPOON, copy_example

from demoflow.artifacts.store.workspace import Workspace
from demoflow.artifacts.tracking.registry import read_score

ODD = "pick / place: 50% [α]"
SETTINGS = [f"--set={change}" for change in (*SMALL, SPOON.replace("spoon=", f"{ODD}=", 1))]


@pytest.fixture(scope="module")
def ran(new_project):
    project = new_project()
    copy_example(project.folder)
    project.first = project.run(*SETTINGS, experiment="table.toml")
    return project


def test_a_policy_has_one_score_with_each_tasks_mean(ran):
    assert [each["policy"] for each in ran.first["scores"]] == ["random", "expert", "bc"]
    expert = score(ran.first, "expert")
    assert (expert["tasks"], expert["episodes"]) == (dict.fromkeys(["cup", ODD, "plate"], 1), 6)
    assert stage(ran.first, f"demos/{ODD}")["task"] == ODD
    assert stage(ran.first, "demos")["metrics"]["episodes"] == 12


def test_mlflow_has_each_tasks_mean_and_no_run_or_model_for_each_task(ran):
    assert ran.versions() == [("table-bc", 1)]
    stages = {run.data.tags.get("demoflow.stage"): run for run in ran.runs()}
    evaluations = {f"evaluate:{policy}" for policy in ("random", "expert", "bc")}
    assert stages.keys() == {None, "demos", "bc", *evaluations}
    assert stages["evaluate:expert"].data.metrics["task.cup"] == 1
    assert stages[None].data.metrics["expert.task.plate"] == 1


def test_a_second_run_is_cached(ran):
    assert computed(ran.run(*SETTINGS, experiment="table.toml")) == set()


def test_other_tasks_give_another_version_whose_score_has_other_conditions(ran, new_project):
    project = new_project().copy_from(ran)
    result = project.run(*SETTINGS, "--set=tasks.plate=null", experiment="table.toml")
    assert stage(result, "demos")["reasons"] == ["the task 'plate' was removed"]
    home = Workspace(project.workspace)
    old, new = (read_score(f"models:/table-bc/{n}", home)[0]["conditions"] for n in (1, 2))
    assert old["tasks"].keys() - new["tasks"].keys() == {"plate"}
    assert new["tasks"]["cup"]["instructions"] == ["Go to the cup", "Reach for the mug"]


def test_evaluate_says_which_instruction_it_gave(ran):
    asked = "evaluate", "models:/table-bc/1", "--task", "cup", "--episodes", 1
    assert 'told: "Go to the plate"' in ran.call(*asked, "--instruction", "Go to the plate").stdout
    assert "told" not in ran.call(*asked).stdout
