"""What MLflow is told: a bad record costs no other, and a version has one env."""

import shutil
from types import SimpleNamespace

import pytest
from gymnasium.spaces import Discrete
from projects import call
from registered import publish

from demoflow.artifacts.store.journal import Journal
from demoflow.artifacts.store.outputs import Output
from demoflow.artifacts.store.workspace import Workspace
from demoflow.artifacts.tracking.runs import StageRecord, Tracker
from demoflow.artifacts.tracking.text import described, markdown_text
from demoflow.artifacts.tracking.version_tags import tags_of
from demoflow.rl_core.nets.mlp_policy import MLPPolicy

PAYING = """
import gymnasium as gym

class Paying(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, dict()

    def step(self, action):
        return 0, {}, True, False, dict()
"""


@pytest.fixture
def home(empty_workspace, tmp_path):
    return Workspace(shutil.copytree(empty_workspace, tmp_path / "w"))


def test_odd_names_are_kept_and_a_refused_record_costs_no_other(home, tmp_path):
    told = []
    tracker = Tracker(home, told.append)
    parent = tracker.start_parent("odd", {"top@k": 1}, "test", {})
    Journal(tmp_path, 60).log(1, {"loss[0]": 0.5, "../up": 1.0, "x" * 300: 2.0})
    metrics = {"acc@1": 0.75, "far": float("inf"), "why": "budget"}
    about = {"kind": "student", "key": "k", "digest": "d", "side_digests": {}, "failure": None}
    output = Output(tmp_path, about | {"metrics": metrics, "created": 9.0, "seconds": 2.5})
    record = StageRecord("c", "bc", "student", "k", {"lr": 1, "a=b": [2]}, {}, parent)
    run_id = tracker.ensure_stage(record, output)
    run = tracker.client.get_run(run_id)
    assert (run.info.status, run.data.tags["why"], told) == ("FINISHED", "budget", [])
    assert (run.info.start_time, run.info.end_time) == (6500, 9000)  # the stage's, not the record's
    assert run.data.metrics["acc_1"] == 0.75 and len(run.data.metrics) == 5

    tracker.send(run_id, params={"lr": "2", "new": "3"}, tags={"more": "4"})  # a param is fixed
    data = tracker.client.get_run(run_id).data
    assert (data.params["lr"], data.params["new"], data.tags["more"]) == ("1", "3", "4")
    assert len(told) == 1 and told[0].startswith("MLflow leaves out the param 'lr'")


def test_equal_weights_for_an_edited_env_are_another_version(home, tmp_path):
    policy = MLPPolicy(Discrete(2), Discrete(2), [])
    uris = []
    for index, pay in enumerate((1.0, 11.0, 1.0)):
        (file := tmp_path / str(index) / "paying.py").parent.mkdir()
        file.write_text(PAYING.format(pay))
        made = SimpleNamespace(workspace=home.root)
        uris.append(publish(made, "bc", policy, {"id": f"{file}:Paying"}))
    assert [uri.rpartition("/")[2] for uri in uris] == ["1", "2", "1"]
    options = ("--episodes", 1, "--json", "--trust", "--workspace", home.root)
    assert [call("evaluate", uri, *options).json["mean_return"] for uri in uris[:2]] == [1, 11]


def test_a_version_from_before_an_acting_setting_is_updated_unless_that_is_set(home):
    made = SimpleNamespace(workspace=home.root)
    policy = MLPPolicy(Discrete(2), Discrete(2), [])
    settings = [{}, {"sampling_temperature": None}, {"sampling_temperature": 2}]
    for number, newer in enumerate(settings):
        publish(made, "bc", policy, acting={"sample": True} | newer, lineage={"n": str(number)})
    versions = (Tracker(home).client.get_model_version("made-bc", number) for number in "12")
    assert [tags_of(version)["n"] for version in versions] == ["1", "2"]


def test_a_description_keeps_what_people_wrote_and_names_stay_text():
    first = described("Mine.\n\n**Score:** 1", {"Score": "2", "Made from": "x", "Empty": ""})
    assert first == "Mine.\n\n**Score:** 2\n\n**Made from:** x"
    assert markdown_text("[a](b)\n<i>") == "\\[a\\](b) &#60;i&#62;"


def test_a_model_holds_no_file_of_the_project_that_it_was_made_in(home, tmp_path, monkeypatch):
    for name in ("pyproject.toml", "uv.lock"):
        (tmp_path / name).write_text('index = "https://me:hunter2@packages.example"')
    monkeypatch.chdir(tmp_path)
    publish(SimpleNamespace(workspace=home.root), "bc", MLPPolicy(Discrete(2), Discrete(2), []))
    files = [path for path in home.mlflow_artifacts.rglob("*") if path.is_file()]
    assert "MLmodel" in {file.name for file in files}
    assert not [file.name for file in files if b"hunter2" in file.read_bytes()]
