from contextlib import ExitStack

import pytest
import torch
from small_runs import probe

from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.nets.mlp_policy import MLPPolicy
from demoflow.rl_core.training.validation import Target, Validator

# What an action pays in each of the first 16 validation episodes.
LUCKY = [10] * 4 + [0] * 12
STEADY = [6] * 16
POOR = [1] * 16
ERRATIC = [11, 0] * 8  # mean 5.5, standard error 1.42


@pytest.fixture
def make_validator():
    with ExitStack() as stack:

        def make(payouts, target=None, margin=2, score="return", of="returns"):
            pool = stack.enter_context(EnvPool(probe("Lottery", payouts=payouts)))
            policy = MLPPolicy(pool.observation_space, pool.action_space, hidden=())
            return Validator(
                pool,
                policy,
                target and Target(target, of),
                episodes=4,
                confirm_episodes=16,
                margin=margin,
                score=score,
            )

        yield make


def validate(validator, action):
    bias = validator.policy.network.linears[0].bias.data
    bias.copy_(torch.eye(len(bias))[action])
    metrics, confirmed = validator.validate()
    return metrics["validation_return"], confirmed


def kept(validator):
    best = validator.keep_best()["validation_return"]
    return validator.policy.act(torch.zeros(1, 1).numpy()).item(), best


def test_lucky_first_episodes_do_not_confirm_the_target(make_validator):
    validator = make_validator([LUCKY, STEADY], target=5)
    assert validate(validator, 0) == (2.5, False)
    assert validate(validator, 1) == (6, True)
    assert kept(validator) == (1, 6)


@pytest.mark.parametrize(("margin", "confirmed"), [(0, True), (2, False)])
def test_the_mean_must_clear_the_target_by_the_margin(make_validator, margin, confirmed):
    assert validate(make_validator([ERRATIC], 5, margin), 0) == (5.5, confirmed)


def test_hopeless_weights_play_only_the_first_episodes(make_validator):
    assert validate(make_validator([LUCKY], target=50), 0) == (10, False)


def test_the_best_weights_outlive_a_collapse(make_validator):
    validator = make_validator([POOR, STEADY])
    assert [validate(validator, action)[0] for action in (0, 1, 0)] == [1, 6, 1]
    assert kept(validator) == (1, 6)


def test_the_score_chooses_the_weights_although_their_return_is_lower(make_validator):
    validator = make_validator([STEADY, POOR], score="info.action")
    assert [validate(validator, action)[0] for action in (0, 1, 0)] == [6, 1, 6]
    assert kept(validator) == (1, 1)


@pytest.mark.parametrize(("of", "reaching"), [("returns", 0), ("scores", 1)])
def test_a_target_is_held_against_what_it_names(make_validator, of, reaching):
    validator = make_validator([[6], [0]], target=1, score="info.action", of=of)
    assert [action for action in (0, 1) if validate(validator, action)[1]] == [reaching]


def test_lucky_weights_do_not_displace_well_tested_ones(make_validator):
    validator = make_validator([LUCKY, ERRATIC], target=5)
    validate(validator, 1)
    validate(validator, 0)
    assert kept(validator) == (1, 5.5)


def test_the_last_weights_beat_an_earlier_lucky_best(make_validator):
    validator = make_validator([LUCKY, STEADY])
    assert [validate(validator, action)[0] for action in (0, 1)] == [10, 6]
    assert kept(validator) == (1, 6)


def test_validation_leaves_the_policy_in_training_mode(make_validator):
    validator = make_validator([STEADY])
    validate(validator, 0)
    assert validator.policy.training
