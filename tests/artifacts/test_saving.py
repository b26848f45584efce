"""`save_policy` stores what `load_policy` gives back, and harms nothing else."""

import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from demoflow.artifacts import load_policy, save_policy
from demoflow.artifacts.policies import storage
from demoflow.rl_core import InputError, NetworkPolicy
from demoflow.rl_core.base.schema import Schema
from demoflow.rl_core.base.spaces import ActionMask
from demoflow.rl_core.rollout.function_policy import FunctionPolicy
from demoflow.rl_core.usercode.references import load_reference

SEEN, ACTIONS = Box(-1, 1, (3,)), Discrete(4)
OBSERVATIONS = np.linspace(-1, 1, 30, dtype=np.float32).reshape(10, 3)
OWN = """
import torch
from demoflow.artifacts.policies import storage
from demoflow.rl_core import NetworkPolicy

class Linear(NetworkPolicy):
    def __init__(self, observation_space, action_space):
        super().__init__(observation_space, action_space)
        self.layer, self.target_return = torch.nn.Linear(3, 4), 0.0

    def forward(self, rows):
        return self.layer(rows)

def act(observation):
    return int(observation[0] > 0)
"""


@pytest.fixture
def linear(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_linear.py").write_text(OWN)
    return load_reference("own_linear.py:Linear")


def test_a_policy_comes_back_acting_as_it_did(linear, tmp_path):
    policy = linear(SEEN, ACTIONS)
    policy.sample, policy.target_return = True, np.float32(7)
    policy.sampling_temperature = 0.5
    save_policy(policy, "saved")
    (tmp_path / "own_linear.py").unlink()
    save_policy(load_policy("saved", trust=True), "again")
    loaded = load_policy("again", trust=True)
    for each in (policy, loaded):
        each.reset(seeds=range(10))
    assert (loaded.sample, loaded.sampling_temperature, loaded.target_return) == (True, 0.5, 7)
    assert loaded.act(OBSERVATIONS).tolist() == policy.act(OBSERVATIONS).tolist()


def test_a_loaded_function_is_saved_with_its_own_code(linear, tmp_path):
    save_policy(FunctionPolicy(SEEN, ACTIONS, "own_linear.py:act"), "saved")
    (tmp_path / "own_linear.py").write_text("def act(observation):\n    return 3\n")
    save_policy(load_policy("saved", trust=True), "again")
    assert load_policy("again", trust=True).act(OBSERVATIONS).tolist() == [0] * 5 + [1] * 5


def test_a_loaded_policy_is_stored_again_with_the_data_of_its_code(linear, tmp_path):
    (tmp_path / "gains.txt").write_text("3")
    policy = FunctionPolicy(SEEN, ACTIONS, "own_linear.py:act")
    digest = storage.save_policy(policy, tmp_path / "saved", None, files=["gains.txt"])
    (tmp_path / "gains.txt").unlink()
    save_policy(load_policy("saved", trust=True), "again")
    assert (tmp_path / "again/code/gains.txt").read_text() == "3"
    assert json.loads((tmp_path / "again/policy.json").read_text())["digest"] == digest


def test_a_schema_is_kept_and_its_names_change_the_digest_and_the_version(linear, tmp_path):
    policy, stored = FunctionPolicy(SEEN, ACTIONS, "own_linear.py:act"), []
    for known in (
        {},
        {"rate": 10},
        {"names": {"observation": "xyz"}},
        {"names": {"observation": "zyx"}},
    ):
        policy.schema, folder = Schema.of(SEEN, ACTIONS, **known), tmp_path / str(len(stored))
        save_policy(policy, folder)
        assert load_policy(folder, trust=True).schema == policy.schema
        stored.append(json.loads((folder / "policy.json").read_text()))
    assert len({about["digest"] for about in stored}) == 4 and "schema" not in stored[0]
    assert [about["version"] for about in stored] == [1, 1, 3, 3]


def test_a_folder_that_holds_anything_is_refused(linear, tmp_path):
    with pytest.raises(InputError, match="already exists"):
        save_policy(linear(SEEN, ACTIONS), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["own_linear.py"]


def test_a_class_of_the_running_script_is_refused_with_the_way_on(tmp_path):
    in_script = type("Mine", (NetworkPolicy,), {"__module__": "__main__"})
    with pytest.raises(InputError, match=r"Mine is defined in the script.*Move it to a \.py file"):
        save_policy(in_script(SEEN, ACTIONS), tmp_path / "saved")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("space", "version"), [(SEEN, 1), (Dict(observation=SEEN, action_mask=ActionMask(4)), 2)]
)
def test_a_masked_policy_needs_the_second_version(linear, tmp_path, space, version):
    save_policy(linear(space, ACTIONS), "saved")
    assert json.loads((tmp_path / "saved" / "policy.json").read_text())["version"] == version
    assert load_policy("saved", trust=True).observation_space == space
