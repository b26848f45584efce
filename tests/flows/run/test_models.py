"""Registered models, used away from where they were trained."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from projects import score, stage
from registered import files_of

from demoflow.artifacts import load_policy, open_dataset
from demoflow.rl_core import InputError

ELSEWHERE = """
import json, sys
import mlflow, numpy as np
from demoflow.artifacts import load_policy

observations, actions = (np.array(values) for values in json.load(sys.stdin))  # float64
episode = {"observations": observations, "actions": actions, "rewards": np.ones(len(actions))}
print(json.dumps([
    load_policy("models:/tiny-bc@best").act(observations).tolist(),
    mlflow.pyfunc.load_model("models:/tiny-bc@best").predict(observations).tolist(),
    mlflow.pyfunc.load_model("models:/tiny-dt/1").predict(episode).tolist(),
]))
"""


def test_a_model_loads_in_another_process_and_folder_without_its_stage(warm, tmp_path):
    assert files_of(warm, "models:/tiny-bc/1").is_relative_to(warm.workspace)  # not the original's
    observations = np.random.default_rng(0).normal(size=(40, 4)) * [0.1, 1, 0.1, 1]
    actions = np.arange(39) % 2
    bc = load_policy(stage(warm.first, "bc")["path"]).act(observations).tolist()
    assert set(bc) == {0, 1}
    dt = load_policy(stage(warm.first, "dt")["path"])
    for observation, action in zip(observations, actions, strict=False):
        dt.act(observation[None])
        dt.observe(action[None], np.ones(1))

    warm.mlflow.set_registered_model_alias("tiny-bc", "best", 1)
    shutil.rmtree(warm.workspace / "stages")
    printed = subprocess.check_output(
        [sys.executable, "-c", ELSEWHERE],
        input=json.dumps([observations.tolist(), actions.tolist()]).encode(),
        cwd=tmp_path,
        env=os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{warm.workspace}/mlflow.db"},
    )
    assert json.loads(printed) == [bc, bc, dt.act(observations[-1:]).tolist()]


@pytest.mark.parametrize("policy", ["expert", "bc", "dt"])
def test_evaluate_repeats_a_runs_score(finished, policy):
    scored = score(finished.first, policy)
    for name in (scored["model_uri"], stage(finished.first, policy)["path"]):
        entry = finished.call("evaluate", name, "--episodes", 4, "--json").json
        assert entry["returns"] == scored["returns"]
    shifted = finished.call("evaluate", name, "--episodes", 2, "--seed", 1_000_002, "--json")
    assert shifted.json["returns"] == scored["returns"][2:]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["models:/tiny-bd/1"], "Did you mean 'tiny-"),
        (["models:/tiny-bc/9"], "no such version"),
        (["models:/tiny-bc"], "should be models:/NAME/VERSION"),
        (["nowhere"], "nowhere does not exist"),
        (["models:/tiny-bc/1", "--env", "Pendulum-v1"], "in the env 'Pendulum-v1'"),
        (["models:/tiny-bc/1", "--episodes", "0"], "episodes: should be greater"),
        (["models:/tiny-bc/1", "--target-return", "5"], "takes no target_return"),
    ],
)
def test_evaluate_refuses(finished, arguments, message):
    outcome = finished.call("evaluate", *arguments)
    assert (outcome.status, outcome.stdout) == (2, "") and message in outcome.stderr


def test_observations_of_the_wrong_shape_are_refused(finished):
    policy = load_policy("models:/tiny-bc/latest", workspace=finished.workspace)
    with pytest.raises(InputError, match=r"has shape \(4,\), not \(batch, 4\)"):
        policy.act(np.zeros(4))


def test_data_info_and_verify(finished, tmp_path):
    path = shutil.copytree(stage(finished.first, "demos")["path"], tmp_path / "demos.zarr")
    episodes = list(open_dataset(path))
    info = finished.call("data", "info", path, "--json").json
    assert (info["episodes"], info["steps"]) == (len(episodes), sum(map(len, episodes)))
    assert info["mean_return"] == np.mean([episode.rewards.sum() for episode in episodes])
    assert info["terminated"] + info["truncated"] == len(episodes) and info["unknown_ending"] == 0
    assert finished.call("data", "verify", path).status == 0

    (path / "actions" / "c.0").unlink()
    outcome = finished.call("data", "verify", path)
    assert outcome.status == 1 and "actions/c.0 is missing" in outcome.stderr
    assert finished.call("data", "info", tmp_path / "typo").status == 2
    assert not (tmp_path / "typo").exists()
