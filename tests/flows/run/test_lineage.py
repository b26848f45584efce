"""Two rounds of training, and a third in another experiment: all can be traced, and is kept."""

import json
from pathlib import Path

import pytest
from projects import stage
from registered import files_of

from demoflow.artifacts.tracking.version_tags import tags_of

# It has no expert, and no dataset called `demos`.
ROUNDS = """
env = { id = "CartPole-v1", max_episode_steps = 30 }
evaluation.episodes = 4
datasets.old.source = "old.zarr"
datasets.new = { policy = "first", steps = 120 }
students.first = { algo = "bc", datasets = ["old"], updates = 20, hidden = [8] }
students.second = { algo = "bc", datasets = { old = 3, new = 1 }, init = "first", updates = 20 }
"""
LATER = """
env = { id = "CartPole-v1", max_episode_steps = 30 }
evaluation.episodes = 4
demos.source = "old.zarr"
students.bc = { init = "models:/rounds-second@champion", updates = 10 }
"""
OTHER_ROUNDS = "--set", "students.first.updates=5"
FIRST_ROUNDS = {"first", "new", "second"}  # the stages which that changes


@pytest.fixture(scope="module")
def rounds(new_project, finished):
    project = new_project()
    project.call("data", "import", stage(finished.first, "demos")["path"], "old.zarr")
    project.write("rounds.toml", ROUNDS)
    project.write("later.toml", LATER)
    project.first = project.run(experiment="rounds.toml")
    assert project.call("promote", "models:/rounds-second/1").status == 0
    project.later = project.run(experiment="later.toml")
    return project


def run_of(project, name, result=None):
    return project.mlflow.get_run(stage(result or project.first, name)["mlflow_run_id"])


def test_a_run_names_its_datasets_with_their_shares_and_schemas(rounds):
    second, found = run_of(rounds, "second"), {}
    for each in second.inputs.dataset_inputs:
        found[each.dataset.name] = {tag.key: tag.value for tag in each.tags}["share"]
        assert stage(rounds.first, each.dataset.name)["digest"].startswith(each.dataset.digest)
        assert json.loads(each.dataset.schema)["observations"][0]["shape"] == [4]
    assert found == {"old": "0.75", "new": "0.25"}
    for name in ("second", "new"):  # one started from it, and the other was recorded from it
        note = run_of(rounds, name).data.tags["mlflow.note.content"]
        assert run_of(rounds, "first").info.run_id in note


def test_a_version_traces_back_through_every_round(rounds):
    tags = tags_of(rounds.mlflow.get_model_version("later-bc", 1))
    assert tags["init"] == "models:/rounds-second/1"
    assert tags["init_digest"] == stage(rounds.first, "second")["digest"]
    assert tags["init"] in run_of(rounds, "bc", rounds.later).data.tags["mlflow.note.content"]

    tags = tags_of(rounds.mlflow.get_model_version("rounds-second", 1))
    assert (tags["datasets"], tags["init"]) == ("new=0.25, old=0.75", "models:/rounds-first/1")
    file = files_of(rounds, "models:/rounds-second/1") / "lineage.json"
    stages = {entry["name"]: entry for entry in json.loads(file.read_text())["stages"]}
    edges = {name: {edge["name"] for edge in stages[name]["made_from"]} for name in stages}
    assert edges == {
        "second": {"old", "new", "first"},
        "new": {"first"},
        "first": {"old"},
        "old": set(),
    }
    assert "old.zarr" in json.dumps(stages["old"]["provenance"])
    assert stages["new"]["schema"]["actions"] and stages["first"]["model_uri"] == tags["init"]


def test_compare_and_the_report_follow_the_graph(rounds):
    (group,) = rounds.call("compare", "rounds", "--json").json["groups"]
    assert {entry["name"] for entry in group["entries"]} == {"random", "first", "second"}
    outcome = rounds.call("report", "rounds", "--episodes", 1)
    page = Path(outcome.stdout.strip()).read_text()
    assert "Warning" not in outcome.stderr and "75% of each batch" in page
    for name in ("old", "new"):
        assert f"second, seed 0, on {name}: the same action in" in page
        assert f"{name}: {stage(rounds.first, name)['metrics']['episodes']} episodes" in page


def test_gc_keeps_what_a_result_or_a_champion_stands_on_in_another_experiment(new_project, rounds):
    project = new_project().copy_from(rounds)

    def kept():
        assert project.call("gc", "--yes").status == 0
        folders = {
            name: Path(stage(rounds.first, name)["path"]).parts[-3:-1] for name in FIRST_ROUNDS
        }
        return {
            n for n, at in folders.items() if project.workspace.joinpath("stages", *at).exists()
        }

    project.run(*OTHER_ROUNDS, experiment="rounds.toml")
    project.mlflow.delete_registered_model_alias("rounds-second", "champion")
    assert kept() == FIRST_ROUNDS  # for the latest run of `later`

    project.mlflow.set_registered_model_alias("later-bc", "champion", "1")
    project.run("--set", "students.bc.init=models:/rounds-second/2", experiment="later.toml")
    assert kept() == FIRST_ROUNDS

    project.mlflow.delete_registered_model_alias("later-bc", "champion")
    assert kept() == set()
