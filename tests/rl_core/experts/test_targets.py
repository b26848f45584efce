"""Targets and losses against worked numbers. Large values are decoys for a wrong index."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from small_runs import small
from torch import tensor
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution

from demoflow.rl_core.data.learner import Task
from demoflow.rl_core.data.replay import ReplayBatch
from demoflow.rl_core.experts.dqn import DQN, QPolicy, q_target
from demoflow.rl_core.experts.offpolicy_ppo import clipped_value_loss
from demoflow.rl_core.experts.ppo import advantages, surrogate_loss
from demoflow.rl_core.experts.sac import SquashedGaussian, soft_target
from demoflow.rl_core.nets.actor_critic import ActorCritic
from demoflow.rl_core.nets.codec import make_codec

OBSERVATIONS = Box(-1, 1, (3,))


def test_q_target_values_the_choosers_action_unless_terminated():
    next_q, chooser_q = tensor([[6.0, 90.0], [70.0, 80.0]]), tensor([[50.0, 40.0], [0.0, 1.0]])
    target = q_target(tensor([1.0, 3.0]), tensor([0.5, 0.0]), next_q, chooser_q)
    assert target.tolist() == [4.0, 3.0]  # 1 + 0.5 * 6; the reward alone


@pytest.mark.parametrize(("double", "loss"), [(True, 4.0), (False, 100.0)])
def test_double_dqn_lets_the_online_network_choose(double, loss):
    config = small("dqn", hidden=(), dueling=False, double=double, loss="mse")
    learner = DQN(config, Task(OBSERVATIONS, Discrete(2)))
    learner.policy.advantage.linears[0].bias.data.copy_(tensor([2.0, 1.0]))
    learner.target.advantage.linears[0].bias.data.copy_(tensor([4.0, 20.0]))
    zeros = torch.zeros(1, 3)
    batch = ReplayBatch(zeros, tensor([1]), tensor([1.0]), zeros, tensor([0.5]))
    assert learner.update(batch)["loss"] == loss  # (1 + 0.5 * 4 - 1)², or (1 + 0.5 * 20 - 1)²


def test_dqns_weight_decay_shrinks_what_has_no_gradient_and_the_target_follows():
    config = small("dqn", hidden=(), lr=0.1, weight_decay=2, target_every=1, anneal=False)
    learner, zeros = DQN(config, Task(OBSERVATIONS, Discrete(2))), torch.zeros(1, 3)
    weight = learner.policy.advantage.linears[0].weight
    before = weight.detach().clone()
    learner.update(ReplayBatch(zeros, tensor([1]), tensor([1.0]), zeros, tensor([0.5])))
    torch.testing.assert_close(weight.detach(), 0.8 * before)
    torch.testing.assert_close(learner.target.state_dict(), learner.policy.state_dict())


@pytest.mark.parametrize(("temperature", "shares"), [(0, [0, 1, 0]), (0.5, [0.25, 0.75, 0])])
def test_dqn_explores_by_the_softmax_of_its_values(temperature, shares):
    plain = {"hidden": (), "dueling": False, "epsilon_start": 0, "epsilon_end": 0}
    learner = DQN(small("dqn", temperature=temperature, **plain), Task(OBSERVATIONS, Discrete(3)))
    learner.policy.advantage.linears[0].bias.data.copy_(tensor([0, 0.5 * np.log(3), -9]))
    learner.updates = 1
    actions = learner.explore(np.zeros((4000, 3), np.float32))
    assert np.bincount(actions, minlength=3) / 4000 == pytest.approx(shares, abs=0.03)


def test_dueling_centres_the_advantages():
    policy = QPolicy(OBSERVATIONS, Discrete(2), (), (), dueling=True)
    policy.advantage.linears[0].bias.data.copy_(tensor([100.0, 104.0]))
    policy.value.linears[0].bias.data.fill_(7)
    assert policy(torch.zeros(1, 3)).tolist() == [[5.0, 9.0]]


def test_gae_stops_at_any_end_and_bootstraps_only_at_a_time_limit():
    # Three envs see the same numbers. At the middle step they go on, terminate and time out.
    rewards, values, next_values = (
        np.repeat(np.array(column, np.float32)[:, None], 3, axis=1)
        for column in ([1, 2, 3], [4, 6, 10], [6, 20, 46])
    )
    terminated, ended = np.zeros((2, 3, 3), bool)
    terminated[1, 1] = ended[1, 1] = ended[1, 2] = True
    estimates = advantages(rewards, values, next_values, terminated, ended, 0.5, 0.25)
    # The TD errors are 0, 6 (or -4 with no bootstrap) and 16, and an eighth is carried back.
    assert estimates.T.tolist() == [[1, 8, 16], [-0.5, -4, 16], [0.75, 6, 16]]


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "has_gradient"),
    [
        (1.1, 10, -11, True),
        (2.0, 10, -12, False),
        (0.5, 10, -5, True),
        (2.0, -10, 20, True),
        (0.5, -10, 8, False),
    ],
)
def test_the_surrogate_clips_only_gains(ratio, advantage, loss, has_gradient):
    log_p = tensor([0.25 * ratio]).log().requires_grad_()
    result = surrogate_loss(log_p, tensor([0.25]).log(), tensor([float(advantage)]), 0.2)
    result.backward()
    assert result.item() == pytest.approx(loss)
    assert bool(log_p.grad) == has_gradient


def test_the_clipped_value_loss_takes_the_worse_error_of_each_sample():
    loss = clipped_value_loss(tensor([5.0, 5.0]), tensor([1.0, 1.0]), tensor([6.0, 2.0]), 1.0)
    assert loss == (16 + 9) / 4  # held at 2, the first misses by 4; unheld, the second by 3


def test_the_soft_target_takes_each_samples_lower_critic():
    next_q = tensor([[4.0, 90.0, 70.0], [80.0, 10.0, 60.0]])
    rewards, discounts = tensor([1.0, 2.0, 3.0]), tensor([0.5, 0.5, 0.0])
    target = soft_target(rewards, discounts, next_q, tensor([-8.0, 16.0, 50.0]), tensor(0.25))
    assert target.tolist() == [4.0, 5.0, 3.0]  # 1 + (4 + 2) / 2; 2 + (10 - 4) / 2; reward alone


def test_sac_densities_match_torch_and_squash_only_bounded_dimensions():
    space = Box(np.float32([-2, -np.inf]), np.float32([2, np.inf]))
    policy = SquashedGaussian(OBSERVATIONS, space, ())
    mean, log_std = tensor([0.3, 4.0]), tensor([-0.7, 0.5])
    policy.network.linears[0].bias.data.copy_(torch.cat([mean, log_std]))
    rows, noise = torch.zeros(50, 3), torch.randn(50, 2)
    actions, log_density = policy.draw(rows, noise)
    squashed, free = (Normal(mean[i], log_std[i].exp()) for i in range(2))
    expected = TransformedDistribution(squashed, TanhTransform()).log_prob(actions[:, 0])
    torch.testing.assert_close(log_density, expected + free.log_prob(actions[:, 1]))
    torch.testing.assert_close(actions, policy.perturbed(rows, noise))


def test_sac_densities_stay_finite_where_tanh_saturates():
    policy = SquashedGaussian(OBSERVATIONS, Box(-1, 1, (1,)), ())
    _, log_density = policy.draw(torch.zeros(2, 3), tensor([[-60.0], [60.0]]))
    assert log_density.isfinite().all()


def test_categorical_odds_and_entropy_match_torch():
    logits, actions = torch.randn(5, 3), tensor([0, 2, 1, 1, 2])
    log_p, entropy = ActorCritic(OBSERVATIONS, Discrete(3), (), (), "tanh").evaluate_actions(
        logits, actions
    )
    torch.testing.assert_close(log_p, Categorical(logits=logits).log_prob(actions))
    torch.testing.assert_close(entropy, Categorical(logits=logits).entropy().mean())


def test_gaussian_odds_and_entropy_match_torch():
    policy = ActorCritic(OBSERVATIONS, Box(-1, 1, (2,)), (), (), "tanh")
    policy.log_std.data.copy_(tensor([-1.0, 0.4]))
    means, actions = torch.randn(2, 5, 2)
    log_p, entropy = policy.evaluate_actions(means, actions)
    normal = Normal(means, policy.log_std.exp())
    torch.testing.assert_close(log_p, normal.log_prob(actions).sum(1))
    torch.testing.assert_close(entropy, normal.entropy().sum(1).mean())


def test_action_losses():
    outputs, actions = tensor([[1.0, 5.0]]), tensor([[2.0, 2.0]])
    box, choice = make_codec(Box(-1, 1, (2,))), make_codec(Discrete(2))
    assert box.loss(outputs, actions, "l1").tolist() == [2.0]
    assert box.loss(outputs, actions, "mse").tolist() == [5.0]
    assert choice.loss(tensor([[1.0, 3.0]]).log(), tensor([0]), "l1") == pytest.approx(np.log(4))
