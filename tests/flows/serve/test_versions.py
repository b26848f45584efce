"""A server follows its alias, counts outcomes as trials, and tests two versions blind."""

import random
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box
from manual import ROOT
from projects import Project, call
from registered import files_of, flip_a_bit, publish
from robots import ACTION, constant, plain, robot, run_episode, served, states, trained

from demoflow.artifacts import open_dataset
from demoflow.artifacts.store.trials import read_trials
from demoflow.artifacts.store.workspace import Workspace
from demoflow.flows.serve import models
from demoflow.flows.serve.client import ServerError
from demoflow.rl_core import Schema

STATE = states(1)[0]


@pytest.fixture
def lab(tmp_path, empty_workspace):
    """A project with a registry, and no Prefect."""
    shutil.rmtree(tmp_path)
    return Project(tmp_path, None, empty_workspace)


def test_an_alias_is_followed_between_episodes_if_its_version_can_serve(lab, capsys):
    wider = constant(0.3, Schema.of(Box(-1, 1, (4,)), ACTION))
    policies = [constant(0.1), constant(0.2), wider, constant(0.4)]
    *_, damaged = (publish(lab, "arm", policy) for policy in policies)
    flip_a_bit(files_of(lab, damaged) / "data/policy/weights.safetensors")

    def point_at(version):
        lab.mlflow.set_registered_model_alias("made-arm", "champion", version)

    point_at(1)
    alias, folder = "models:/made-arm@champion", lab.folder / "day"
    with served(lab.folder, alias, record=folder) as url, robot(url) as client:
        for version, value in [(2, 0.1), (3, 0.2), (4, 0.2), (1, 0.2), (1, 0.1)]:
            client.report(client.act(STATE))
            point_at(version)
            np.testing.assert_allclose(run_episode(client, states(2))[0], value)
        lab.mlflow.delete_registered_model_alias("made-arm", "champion")
        with pytest.raises(ServerError, match="names no version now"):
            client.act(STATE)
    assert [episode.source[-1] for episode in open_dataset(folder)] == list("12221")
    assert capsys.readouterr().err.count("so models:/made-arm/2 goes on") == 2


def test_outcomes_are_trials_and_a_takeover_is_a_failure(lab):
    with served(lab.folder, publish(lab, "arm", constant(0))) as url, robot(url) as client:
        for success, taken_over in [(True, ()), (False, ()), (True, {2}), (None, ())]:
            run_episode(client, states(3), success, taken_over)
        run_episode(client, states(3), True, taken_over={0, 1, 2})  # a demonstration
    assert [trial["successes"] for trial in read_trials(Workspace(lab.workspace))] == [1, 0, 0]
    assert lab.mlflow.get_model_version("made-arm", "1").tags["trials"].startswith("1 of 3")


def test_an_ab_test_goes_on_after_a_restart_and_decides_a_promotion(lab, monkeypatch, capsys):
    monkeypatch.setattr(models, "secrets", SimpleNamespace(choice=random.Random(0).choice))
    worse, better = (publish(lab, "arm", constant(value)) for value in (-0.5, 0.5))
    lab.mlflow.set_registered_model_alias("made-arm", "champion", 1)
    answers = []
    for most in (5, 60):
        with served(lab.folder, worse, better) as url, robot(url) as client:
            while len(answers) < most and not (answers and answers[-1]["decided"]):
                answers.append(client.end(success=client.act(STATE)[0] > 0))
    *undecided, last = (answer["verdict"] for answer in answers)
    assert undecided == [f"Trials so far: {n}. More are needed." for n in range(1, len(answers))]
    assert f"{better} succeeds more often than {worse}" in last
    lines = [line for line in capsys.readouterr().err.splitlines() if "More are needed" in line]
    assert len(lines) == len(undecided) and not any("made-arm" in line for line in lines)
    assert call("promote", better, "--workspace", lab.workspace, "--json").json["promoted"]


def test_replies_do_not_tell_two_models_apart(tmp_path, monkeypatch):
    turns = iter([0, 1])
    monkeypatch.setattr(models, "secrets", SimpleNamespace(choice=lambda pair: pair[next(turns)]))
    pair, seen = [trained(horizon=8, execute=6), trained(horizon=4, history=2, execute=3)], []
    with served(tmp_path, *pair) as url:
        for policy in pair:
            with plain(url) as client:
                reply = client.infer({"observation": STATE, "demoflow": {"step": 0}})
            actions = reply.pop("actions")
            np.testing.assert_array_equal(actions[:3], policy.act_after(STATE[None])[:3])
            seen.append(str([client.metadata, actions.shape, {*reply}, reply["demoflow"]]))
    assert seen[0] == seen[1] and "policy0" not in seen[0]


@pytest.mark.slow
def test_the_example_improves_on_its_demos_and_traces_back_to_every_round(tmp_path):
    loop = [sys.executable, ROOT / "examples/robot/loop.py", tmp_path / "lab", "--trials=30"]
    lines = subprocess.check_output(loop, text=True).splitlines()
    before, after, _ = (float(line.split()[0]) for line in lines[-3:])
    assert before < 0.5 and after >= 0.9

    from mlflow import MlflowClient

    uri = f"sqlite:///{tmp_path}/lab/.demoflow/mlflow.db"
    champion = MlflowClient(uri, uri).get_model_version_by_alias("robot-bc", "champion")
    names = [each.split("=")[0] for each in champion.tags["datasets"].split(", ")]
    assert int(champion.version) == 4 and names == ["demos", "round1", "round2", "round3"]
