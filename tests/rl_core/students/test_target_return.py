"""A Decision Transformer asks for the return that it is given, whatever its value."""

import json

import numpy as np
import pytest

from demoflow.artifacts import load_policy, save_policy
from demoflow.artifacts.store.files import write_sealed
from demoflow.rl_core import Episode, fit

# The best return is 10, and the best from the start 1 is 2.
EPISODES = [
    Episode(np.full((2, 1), start, np.float32), np.array([action]), np.array([paid]))
    for start, action, paid in [(0, 1, 10.0), (0, 0, 8.0), (1, 1, 0.0), (1, 0, 2.0)]
]


def trained(target_return=None):
    settings = {"context": 1, "width": 16, "blocks": 1, "lr": 1e-2, "progress": False}
    settings |= {"validation": {"fraction": 0}, "target_return": target_return}
    return fit("dt", EPISODES, updates=1, **settings)


def asked(policy):
    """What it asks for from the start 1. Its estimate of the best from there is far below 10."""
    seen = []
    hook = policy.embed_return.register_forward_pre_hook(lambda _, x: seen.append(x[0].item()))
    policy.reset()
    policy.act(np.ones((1, 1), np.float32))
    hook.remove()
    return round(seen[0] * policy.return_scale, 3)


@pytest.mark.parametrize("target", [10, 0, None])
def test_a_target_or_the_lack_of_one_survives_storage(target, tmp_path):
    policy = trained(target)
    assert asked(policy) < 5 if target is None else asked(policy) == target
    save_policy(policy, tmp_path / "policy")
    assert asked(load_policy(tmp_path / "policy")) == asked(policy)
    assert asked(load_policy(tmp_path / "policy", target_return=10)) == 10
    version = json.loads((tmp_path / "policy" / "policy.json").read_text())["version"]
    assert version == (3 if target == 10 else 1)


def test_the_target_of_validation_is_not_left_on_the_policy():
    env, target = "probe_envs:Lottery-v0", {"target_return": 7, "episodes": 1, "fraction": 0}
    policy = fit("dt", EPISODES, env=env, updates=1, validation=target, progress=False)
    assert policy.target_return == 10 and policy.asks_for_the_best


def test_in_version_1_a_target_equal_to_the_default_is_none(tmp_path):
    save_policy(trained(10), tmp_path / "policy")
    description = json.loads((file := tmp_path / "policy" / "policy.json").read_text())
    del description["checksum"], description["version"]
    write_sealed(file, "policy", 1, description)
    old = load_policy(tmp_path / "policy")
    assert asked(old) == asked(trained())
    save_policy(old, tmp_path / "again")
    assert asked(load_policy(tmp_path / "again")) == asked(old)
