"""The losses of IQL, TD3+BC and CQL, against numbers worked by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from pydantic import ValidationError
from small_runs import (
    mean_return,
    numbered_demos,
    probe,
    random_demos,
    small,
    train_student,
    validated_once,
)
from torch import nn

from demoflow.rl_core import TrainingData
from demoflow.rl_core.students.cql import CQL, conservative_penalty, squashed_draw
from demoflow.rl_core.students.iql import IQL
from demoflow.rl_core.students.td3bc import TD3BC, actor_loss, smoothed

WHOLE = {"validation": {"fraction": 0}, "gamma": 0.5}


def continuous(demos, actions, space=None):
    actions = np.array(actions, np.float32)[:, None]
    return replace(demos, actions=actions, action_space=space or Box(-1, 1, (1,)))


def give(network, *outputs):
    """Make an MLP give these outputs for any input."""
    nn.init.zeros_(network.linears[-1].weight)
    network.linears[-1].bias.data.copy_(torch.tensor(outputs))


def value_at(critic, first, second):
    """Make the twin critics give these values for any input."""
    critic.offset = 0
    nn.init.zeros_(critic.q.weight1)
    critic.q.bias1.data.copy_(torch.tensor([first, second])[:, None, None])


@pytest.mark.parametrize(("ending", "lasts"), [("truncated", 2), ("terminated", 4 / 3)])
def test_values_start_at_the_behaviours(ending, lasts):
    config = small("cql", **WHOLE)
    learner = CQL(config, TrainingData(numbered_demos([[1, 7]], ending), config, 0))
    assert learner.reward_scale == pytest.approx(1 / 5)  # the root of (1 + 49) / 2
    assert learner.start_value == pytest.approx(4 / 5 * lasts)


@pytest.mark.parametrize("constant", [-100, 16, 10_000])
def test_iql_ignores_a_constant_in_the_rewards_if_nothing_terminates(constant):
    demos = continuous(numbered_demos([[-3, 0, -1, -2]] * 2, "truncated"), np.linspace(-1, 1, 8))
    config = validated_once("iql", updates=100, gamma=0.9)
    plain, shifted = (
        train_student(config, replace(demos, rewards=demos.rewards + each), 0).policy
        for each in (0, constant)
    )
    torch.testing.assert_close(shifted.state_dict(), plain.state_dict(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("ending", "start"), [("truncated", 2 * 7), ("terminated", 0)])
def test_iqls_values_start_at_the_best_rewards_if_nothing_terminates(ending, start):
    config = small("iql", **WHOLE)
    data = TrainingData(numbered_demos([[6] * 100 + [7] * 100 + [900]], ending), config, 0)
    learner = IQL(config, data)
    assert learner.start_value / learner.reward_scale == pytest.approx(start)


def test_iql_backs_up_true_values_from_an_inits_start_value():
    config = small("iql", **WHOLE)
    data = TrainingData(numbered_demos([[2, 2]], "terminated"), config, 0)
    learner = IQL(config, data)
    learner.reward_scale, learner.start_value = 1, 10
    give(learner.value, 4.0)
    value_at(learner.critic, 0.0, 0.0)
    loss = learner.critic_losses(data.gather(np.arange(2)))["q_loss"]
    assert loss.item() == pytest.approx(((2 + 14 / 2 - 10) ** 2 + (2 - 10) ** 2) / 2)


def test_the_actor_of_td3bc_weighs_the_value_by_its_size():
    actions, logged = torch.tensor([[1.0, 0.0], [0.0, 0.0]]), torch.tensor([[0.0, 0.0], [0.0, 3.0]])
    for scale in (1, 1000):
        q = torch.tensor([6.0, -2.0]) * scale
        assert actor_loss(q, actions, logged, 3).item() == pytest.approx(10 / 4 - 3 * 2 / 4)


def test_target_noise_is_clipped_and_then_the_action():
    actions, noise = torch.tensor([0.0, 0.75, 0.0]), torch.tensor([9.0, 0.5, -0.25])
    assert smoothed(actions, noise, clip=0.5).tolist() == [0.5, 1, -0.25]


@pytest.mark.parametrize(
    ("ending", "penalty", "backups"),
    [
        ("terminated", 0, [1 + 3, 1]),
        ("truncated", 0, [1 + 3, 1 + 3]),
        ("truncated", 16, [1 + (6 - 8 * 0.25) / 2, 1 + 3]),  # the last step has no next action
    ],
)
def test_td3bc_backs_up_the_lower_target(ending, penalty, backups):
    config = small("td3bc", target_noise=0, critic_penalty=penalty, **WHOLE)
    data = TrainingData(continuous(numbered_demos([[2, 2]], ending), [-1, 0.5]), config, 0)
    learner = TD3BC(config, data)
    learner.policy.action_centre.zero_(), learner.policy.action_scale.fill_(1)
    give(learner.target_policy.network, 0.0)
    value_at(learner.target, 70.0, 6.0)
    value_at(learner.critic, 0.0, 0.0)
    loss = learner.critic_losses(data.gather(np.arange(2)))["loss"]
    assert loss.item() == pytest.approx(np.square(backups).mean())


@pytest.mark.parametrize(
    ("changes", "solves"),
    [({}, True), ({"layer_norm": True, "critic_penalty": 0.01}, True), ({"alpha": 0}, False)],
)
def test_td3bc_improves_on_random_demos(changes, solves):
    env = probe("Cue", continuous=True)
    config = validated_once("td3bc", updates=600, batch_size=64, **changes)
    policy = train_student(config, random_demos(env, 400), 0).policy
    assert (mean_return(env, policy) > 0.85) == solves


def test_the_penalty_is_the_soft_maximum_less_the_logged_value():
    q, logged = torch.tensor([[1.0, 3.0], [2.0, 6.0]]).log(), torch.tensor([1.0, 2.0]).log()
    assert conservative_penalty(q, logged).item() == pytest.approx(math.log(4))


def test_squashed_densities_are_torchs():
    mean, log_std, noise = torch.tensor([[0.3, -1.0], [0.2, -0.5], [1.0, -0.7]])
    actions, log_density = squashed_draw(mean, log_std, noise)
    normal = torch.distributions.Normal(mean, log_std.exp())
    theirs = torch.distributions.TransformedDistribution(
        normal, torch.distributions.TanhTransform()
    )
    assert log_density.item() == pytest.approx(theirs.log_prob(actions).sum().item(), abs=1e-4)


def test_discrete_cql_values_the_networks_choice_by_the_target():
    config = small("cql", alpha=10, **WHOLE)
    data = TrainingData(numbered_demos([[3, 3]]), config, 0)  # actions 0, then 1
    learner = CQL(config, data)
    learner.start_value = 0
    give(learner.policy.network, 0.0, 0.0, math.log(2))
    give(learner.target.network, 70.0, 80.0, 4.0)
    losses = learner.losses(data.gather(np.arange(2)))
    assert losses["q_loss"].item() == pytest.approx(((1 + 2) ** 2 + 1) / 2)
    assert losses["loss"].item() == pytest.approx(5 + 10 * math.log(4))


def test_continuous_cql_corrects_drawn_values_by_their_densities():
    config = small("cql", draws=2000, **WHOLE)
    data = TrainingData(continuous(numbered_demos([[3, 3]]), [-1, 1]), config, 0)
    torch.manual_seed(0)
    learner = CQL(config, data)
    give(learner.policy.network, 0.0)
    learner.log_std.data.zero_()
    value_at(learner.critic, 1.0, 1.0)
    value_at(learner.target, 4.0, 80.0)
    losses = learner.critic_losses(data.gather(np.arange(2)))
    assert losses["q_loss"].item() == pytest.approx((1 + 2 - 1) ** 2 / 2)
    # Each draw's 1 / density has the actions' range as its mean.
    assert losses["penalty"].item() == pytest.approx(math.log(3 * 2000 * 2), abs=0.05)


def test_picked_actions_give_the_soft_maximums_gradient():
    config = small("cql", draws=300, **WHOLE)
    data = TrainingData(continuous(numbered_demos([[3, 3]]), [-1, 1]), config, 0)
    torch.manual_seed(0)
    learner, slopes = CQL(config, data), torch.tensor([2.0, -1.0], requires_grad=True)
    learner.log_std.data.zero_()  # so that its draws reach the edges
    learner.critic.forward = lambda _, actions: slopes[:, None] * actions[..., 0]
    learner.critic_losses(data.gather(np.arange(2000) % 2))["penalty"].backward()
    # With Q = ka on [-1, 1], the soft maximum's slope in k is coth(k) - 1/k. The logs' mean is 0.
    exact = [1 / math.tanh(k) - 1 / k for k in slopes.tolist()]
    assert (2 * slopes.grad).tolist() == pytest.approx(exact, abs=0.05)


@pytest.mark.parametrize(("algo", "build"), [("td3bc", TD3BC), ("cql", CQL)])
def test_tanh_reaches_every_logged_action_that_has_no_bounds(algo, build):
    config = small(algo, **WHOLE)
    demos = continuous(numbered_demos([[1] * 4]), [0, 0, 0, 40], Box(-np.inf, np.inf, (1,)))
    policy = build(config, TrainingData(demos, config, 0)).policy
    assert policy.to_env(np.array([[-1.0], [1.0]])).ravel() == pytest.approx([0, 40], abs=1e-4)


@pytest.mark.parametrize("algo", ["iql", "td3bc", "cql"])
def test_only_played_actions_can_be_valued(algo):
    with pytest.raises(ValidationError, match="only those actions earned the rewards"):
        small(algo, labels="probabilities")


def test_iql_leaves_the_frozen_part_of_an_encoder(tmp_path, monkeypatch):
    (tmp_path / "half_frozen.py").write_text(
        "from torch import nn\n"
        "def build(space):\n"
        "    return nn.Sequential(nn.Linear(1, 4).requires_grad_(False), nn.Linear(4, 4))\n"
    )
    monkeypatch.chdir(tmp_path)
    config = small("iql", encoder="half_frozen.py:build", **WHOLE)
    data = TrainingData(numbered_demos([[1, 2, 3]]), config, 0)
    learner = IQL(config, data)
    frozen, trained = learner.target.encoder.module
    before = frozen.weight.clone(), trained.weight.clone()
    learner.update(data.batch(0))
    assert frozen.weight.equal(before[0]) and not trained.weight.equal(before[1])
