"""What the first release stored still opens, and a format from the future is refused by name."""

import json
import shutil
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pytest
from projects import call
from stored import behaviour

from demoflow.artifacts import load_policy, open_dataset
from demoflow.artifacts.store.checkpoints import Checkpoint
from demoflow.artifacts.store.files import read_sealed, seal
from demoflow.artifacts.store.outputs import Slot
from demoflow.artifacts.store.workspace import Workspace
from demoflow.artifacts.tracking.registry import SCORE_VERSION
from demoflow.rl_core import InputError
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.rollout.rollouts import evaluate


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "fixtures" / "v1", tmp_path / "old")


@pytest.fixture
def expected(old):
    return json.loads((old / "expected.json").read_text())


def test_policies_act_as_they_did(old, expected):
    assert len(expected["policies"]) >= 6
    for place, outputs in expected["policies"].items():
        np.testing.assert_allclose(behaviour(load_policy(old / place)), outputs, atol=1e-5)


def test_datasets_hold_what_they_did(old, expected):
    (path,) = old.glob("stages/demos/*/demos.zarr")
    demos = list(open_dataset(path))
    assert sum(map(len, demos)) == expected["demos"]["steps"]
    assert np.mean([episode.total_reward for episode in demos]) == expected["demos"]["mean_return"]
    assert call("data", "verify", path, "--env", "CartPole-v1").status == 0

    (episode,) = open_dataset(old / "frames.zarr")
    assert episode.observations[:, :, 0, 0].tolist() == [[0, 0], [0, 1], [1, 2]]
    assert (episode.actions.tolist(), episode.rewards) == ([[-2], [0], [4]], None)
    assert (episode.ending, episode.seed, episode.has_last_observation) == ("unknown", None, False)


def test_a_registered_model_loads_in_mlflow_and_keeps_its_score(old):
    score = read_sealed(old / "model" / "score.json", "score", SCORE_VERSION)
    env = EnvConfig(**score["conditions"]["env"])
    policy, first = load_policy(old / "model"), score["conditions"]["evaluation"]["seed"]
    with EnvPool(env) as pool:
        assert evaluate(pool, policy, range(first, first + 3)).returns == score["returns"]
    observations = np.linspace(-0.2, 0.2, 40, dtype=np.float32).reshape(10, 4)
    served = mlflow.pyfunc.load_model(str(old / "model")).predict(observations)
    assert served.tolist() == policy.act(observations).tolist()


def test_a_checkpoint_holds_what_it_did(old):
    state = Checkpoint(old / "checkpoint").load()
    assert (state["weights"].tolist(), state[4]) == ([1.5], (None, "text"))
    assert (state["blocks"][0].array.tolist(), state["blocks"][0].version) == ([0, 1, 2], 7)


def test_stages_are_whole_and_their_scores_can_be_compared(old, expected):
    folders = list(old.glob("stages/*/*"))
    assert len(folders) == 8
    assert all(Slot(Workspace(old), f.parent.name, f.name).verified() for f in folders)
    (group,) = call("compare", "old", "--workspace", old, "--json").json["groups"]
    means = {entry["name"]: entry["mean_return"] for entry in group["entries"]}
    assert means == {name: np.mean(returns) for name, returns in expected["returns"].items()}


@pytest.mark.parametrize(
    ("kind", "file", "load"),
    [
        ("dataset", "frames.zarr/zarr.json", open_dataset),
        ("policy", "policies/mlp/policy.json", load_policy),
        ("checkpoint", "checkpoint/checkpoint.json", lambda folder: Checkpoint(folder).load()),
    ],
)
def test_a_newer_version_is_refused_by_name(old, kind, file, load):
    whole = json.loads((old / file).read_text())
    document = whole.get("attributes", whole)
    del document["checksum"]
    document |= seal(document | {"version": 99})
    (old / file).write_text(json.dumps(whole))
    with pytest.raises(InputError, match=f"{kind} format version 99.*Upgrade demoflow"):
        load((old / file).parent)
