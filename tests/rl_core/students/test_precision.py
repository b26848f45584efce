"""Mixed precision leaves values, actions and losses in float32."""

import numpy as np
import pytest
import torch
from small_runs import cue_demos, probe, small, train_student

from demoflow.rl_core import MLP, TwinMLP, fit
from demoflow.rl_core.algorithms import learner_of
from demoflow.rl_core.nets.images import spatial_softmax
from demoflow.rl_core.nets.networks import ResidualMLP
from demoflow.rl_core.nets.optimizer import Optimizer
from demoflow.rl_core.training.offline import train_student as train_with

CASES = [(algo, False) for algo in ("bc", "distill", "dt", "iql", "cql")]
CASES += [(algo, True) for algo in ("bc", "dt", "iql", "cql", "td3bc", "flow-matching")]


@pytest.mark.parametrize(("algo", "continuous"), CASES)
def test_only_hidden_layers_are_rounded(algo, continuous, monkeypatch):
    config, outputs, hidden = small(algo, updates=2, precision="bfloat16"), set(), set()

    def build(config, data):
        learner = learner_of(config)(config, data)
        policy = learner.policy
        networks = [n for n in vars(learner).values() if isinstance(n, torch.nn.Module)]
        for module in (module for network in networks for module in network.modules()):
            is_head = isinstance(module, MLP | TwinMLP | ResidualMLP)
            is_head &= module is not getattr(policy, "trunk", None)
            is_head |= module is getattr(policy, "head", None)
            seen = outputs if is_head else hidden
            module.register_forward_hook(lambda _, __, y, seen=seen: seen.add(y.dtype))
        return learner

    def noted(optimizer, metrics, differentiate=Optimizer._differentiate):
        outputs.update(value.dtype for value in metrics.values())
        return differentiate(optimizer, metrics)

    monkeypatch.setattr(Optimizer, "_differentiate", noted)
    train_with(build, config, cue_demos(continuous), 0)
    assert outputs == {torch.float32} and torch.bfloat16 in hidden


def test_cql_tells_apart_rewards_that_are_small_beside_its_values():
    """Values are near 100, where bfloat16 has steps of 0.5."""
    actions = np.arange(401) % 2
    demos = {"observations": np.zeros((401, 1)), "actions": actions, "rewards": 1 + 0.1 * actions}
    settings = {"unknown_endings": "truncated", "alpha": 0, "hidden": [8], "lr": 1e-2}
    policy = fit("cql", demos, updates=200, precision="bfloat16", progress=False, **settings)
    gap = policy(torch.zeros(1, 1)).diff().item()
    assert gap == pytest.approx(0.1 / np.sqrt(np.square(demos["rewards"]).mean()), abs=0.005)


def test_iql_discounts_by_a_gamma_near_1():
    config, shares = small("iql", updates=1, gamma=0.999, precision="bfloat16"), []

    class Noting(learner_of(config)):
        def backup(self, batch, next_values):
            unpaid = {"rewards": 0, "terminated": torch.tensor(False)}
            shares.extend((super().backup(unpaid, next_values) / next_values).tolist())
            return super().backup(batch, next_values)

    train_with(Noting, config, cue_demos(), 0)
    assert shares == pytest.approx([0.999] * config.batch_size)


def test_keypoints_are_not_rounded():
    maps = torch.randn(2, 3, 24, 24).bfloat16()
    with torch.autocast("cpu"):
        mixed = spatial_softmax(maps)
    assert torch.equal(mixed, spatial_softmax(maps.float()))


def test_daggers_expert_labels_in_float32():
    demos, mixed = cue_demos(), []
    expert = train_student(small("bc", updates=1), demos, 0).policy
    expert.register_forward_hook(lambda *_: mixed.append(torch.is_autocast_enabled("cpu")))
    config = small("dagger", updates=2, rounds=1, labels_per_round=2, precision="bfloat16")
    train_student(config, demos, 0, probe("Cue"), expert=expert)
    assert mixed == [False, False]
