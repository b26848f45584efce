"""Every kind of action space, through its codec."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import tensor
from torch.distributions import Categorical, Normal

from demoflow.rl_core.base.actions import ActionRules
from demoflow.rl_core.base.spaces import ActionMask, stack, take
from demoflow.rl_core.nets.codec import make_codec
from demoflow.rl_core.nets.mlp_policy import MLPPolicy
from demoflow.rl_core.rollout.adapter import MaskedPolicy

MIXED = Dict({"arm": Box(0, 4, (1,)), "gear": MultiDiscrete([3, 2], start=[1, -1])})
SPACES = [
    Discrete(3, start=-1),
    Box(-2, 6, (2, 2)),
    MultiBinary(3),
    MultiDiscrete([[2, 3], [4, 2]]),
    Tuple([Box(-1, 1, ()), Discrete(4)]),
    Dict({"only": Box(-1, 1, (2,))}),
    MIXED,
]
# The logits of the two gears, then the arm.
OUTPUTS = tensor([[0.0, 0.0, np.log(2), np.log(3), 0.0, 0.5]], dtype=torch.float32)


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_an_action_comes_back_from_the_networks_form_and_from_its_own_features(space):
    policy, generator = MLPPolicy(Box(0, 1, (1,)), space), np.random.default_rng(0)
    codec, rules = policy.action_codec, ActionRules(space)
    actions = stack([rules.random(generator) for _ in range(9)])
    ours = policy.from_env(torch.from_numpy(codec.flatten(actions)))
    back = policy.best_actions(codec.features(ours))
    np.testing.assert_allclose(codec.flatten(back), codec.flatten(actions), atol=1e-6)
    assert all(space.contains(take(back, (row, ...))) for row in range(9))


def test_the_loss_of_mixed_actions_is_the_mean_over_their_entries():
    codec, actions = make_codec(MIXED), tensor([[-0.5, 2.0, 1.0]])
    assert codec.loss(OUTPUTS, actions, "l1") == pytest.approx((np.log(2) + np.log(4) + 1) / 3)
    agreement = codec.agreement(OUTPUTS, actions, scale=tensor([2.0, 1, 1]))
    assert agreement == {"accuracy": 0.5, "action_error": 2}


def test_odds_and_entropy_of_mixed_actions_match_torch():
    log_std = tensor([9.0] * 5 + [-1.0])
    log_p, entropy = make_codec(MIXED).log_prob(OUTPUTS, tensor([[-0.5, 2.0, 1.0]]), log_std)
    parts = [Categorical(logits=OUTPUTS[0, :3]), Categorical(logits=OUTPUTS[0, 3:5])]
    parts.append(Normal(0.5, log_std[-1].exp()))
    wanted = sum(p.log_prob(tensor(x)) for p, x in zip(parts, (2, 1, -0.5), strict=True))
    torch.testing.assert_close((log_p[0], entropy), (wanted, sum(p.entropy() for p in parts)))


def test_draws_follow_the_logits_and_the_deviation():
    codec = make_codec(MIXED)
    noise = torch.from_numpy(codec.noise(np.random.default_rng(0), 4000))
    arm, first, second = codec.best(codec.perturb(OUTPUTS, noise, torch.full((6,), 0.1))).T
    shares = [(first == 2).float().mean(), (second == 0).float().mean(), arm.mean(), arm.std()]
    np.testing.assert_allclose(shares, [0.5, 0.75, 0.5, 0.1], atol=0.02)


@pytest.mark.parametrize("sample", [False, True])
@pytest.mark.parametrize("own", [False, True], ids=["given", "observed"])
@pytest.mark.parametrize("space", [Discrete(5), MIXED], ids=str)
def test_a_forbidden_option_is_never_chosen(space, own, sample):
    generator, vectors = np.random.default_rng(0), Box(-9, 9, (2,))
    masks = np.int8([[1, 0, 0, 1, 0], [0, 1, 0, 0, 1], [0, 1, 1, 1, 1]] * 20)
    seen = generator.uniform(-9, 9, (60, 2))
    policy = MLPPolicy(
        Dict(observation=vectors, action_mask=ActionMask(5)) if own else vectors, space
    )
    policy.sample = sample
    masked = policy if own else MaskedPolicy(policy)
    actions = masked.act({"observation": seen, "action_mask": masks})
    assert all(ActionRules(space).allows(take(actions, row), masks[row]) for row in range(60))
