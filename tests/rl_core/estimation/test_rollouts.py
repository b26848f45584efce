"""Estimates, on logs whose values can be worked out by hand."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from demoflow.rl_core import Episode, InputError
from demoflow.rl_core.base.episode import EpisodeTable
from demoflow.rl_core.base.monitor import Monitor
from demoflow.rl_core.base.policy import RandomPolicy
from demoflow.rl_core.base.schema import Schema
from demoflow.rl_core.base.spaces import tree_length
from demoflow.rl_core.estimation.config import EstimateConfig
from demoflow.rl_core.estimation.rollouts import estimate_returns

SPACES = Box(-np.inf, np.inf, (1,)), Discrete(2)


class Rule(RandomPolicy):
    def __init__(self, rule, spaces):
        super().__init__(*spaces)
        self.schema = Schema.of(*spaces)
        self.rule = rule if callable(rule) else lambda seen: np.full(tree_length(seen), rule)

    def reset(self, envs=None, seeds=None):
        """It draws nothing, so it needs no generator for each of thousands of episodes."""

    def act(self, observations, envs=None):
        return np.asarray(self.rule(observations), int).ravel()


def estimates(episodes, *rules, spaces=SPACES, updates=1, **settings):
    config = EstimateConfig(hidden=(16,), members=4, updates=updates, **settings)
    policies = {f"rule {i}": Rule(rule, spaces) for i, rule in enumerate(rules)}
    return estimate_returns(policies, EpisodeTable.of(episodes, *spaces), config, Monitor())


def values(*arguments, **keywords):
    return [estimate["value"] for estimate in estimates(*arguments, **keywords)]


def logs(lengths, pay, ending="unknown", chance=0.5):
    """Observations are noise. `pay` gives an episode's rewards from its actions."""
    generator, episodes = np.random.default_rng(0), []
    for length in lengths:
        actions = (generator.random(length) < chance).astype(int)
        observations = generator.normal(size=(length, 1)).astype(np.float32)
        episodes.append(Episode(observations, actions, np.asarray(pay(actions), float), ending))
    return episodes


def at_the_end(amount):
    return lambda actions: np.eye(len(actions))[-1] * amount(actions)


def investing(chance=0.5, episodes=200, length=4):
    """Action 1 costs 1, and adds 1 to the stock. Each step pays the stock that it starts with."""
    generator, made = np.random.default_rng(0), []
    for _ in range(episodes):
        actions = (generator.random(length) < chance).astype(int)
        stocks = np.concatenate([[0], actions.cumsum()]).astype(np.float32)
        made.append(Episode(stocks[:, None], actions, stocks[:-1] - actions, "truncated"))
    return made


def test_it_values_what_pays_only_later():
    for estimate, value in zip(estimates(investing(), 0, 1), [0, -1 + 0 + 1 + 2], strict=True):
        assert estimate["value"] == pytest.approx(value, abs=0.1)
        assert estimate["low"] <= estimate["value"] <= estimate["high"]
        assert estimate["logged"] == pytest.approx(np.mean([e.total_reward for e in investing()]))
        assert (estimate["horizon"], estimate["straying"] < 0.05) == (4, True)


@pytest.mark.parametrize(
    ("lengths", "ending"),
    [
        ([5] * 300, "unknown"),
        ([1] * 300, "unknown"),
        ([600] * 12, "truncated"),
        ([4, 5, 6, 7, 8] * 60, "truncated"),
        ([4, 5, 6, 7, 8] * 60, "terminated"),
    ],
)
def test_what_the_last_row_pays_is_counted(lengths, ending):
    (estimate,) = estimates(logs(lengths, at_the_end(lambda _: 10), ending), 0)
    assert (estimate["value"], estimate["logged"]) == pytest.approx((10, 10), abs=0.05)


def test_a_clock_that_is_not_observed_ends_the_episode():
    episodes = logs([10] * 300, at_the_end(lambda a: 47 + 6 * a[-1]), "terminated")
    assert values(episodes, 0, 1) == pytest.approx([47, 53], abs=0.2)


def test_a_last_step_may_pay_for_all_before_it():
    episodes = logs([6] * 400, at_the_end(lambda a: 47 + a.sum()), "terminated")
    assert values(episodes, 0, 1) == pytest.approx([47, 53], abs=0.4)


@pytest.mark.parametrize("delay", [1, 4])
def test_an_action_that_pays_steps_later_is_credited(delay):
    episodes = logs([10] * 300, lambda actions: [0] * delay + [*actions[:-delay]], "truncated")
    assert values(episodes, 0, 1) == pytest.approx([0, 10 - delay], abs=0.4)


@pytest.mark.parametrize(
    ("pay", "value"),
    [(np.ones_like, 8), (lambda actions: 100 * (np.arange(len(actions)) == 7), 100)],
)
def test_unfinished_episodes_do_not_lower_the_return(pay, value):
    episodes = logs([8] * 60, pay, "terminated") + logs([2, 3, 4, 5] * 15, pay, "truncated")
    (estimate,) = estimates(episodes, 0)
    assert (estimate["value"], estimate["logged"]) == pytest.approx((value, value), rel=0.01)


def test_a_policy_that_loops_where_the_logs_left_pays_for_it():
    """Each step costs 1. Action 1 moves on, and the third such ends the episode."""
    generator, episodes = np.random.default_rng(0), []
    for _ in range(300):
        actions = np.concatenate([[0] * (generator.geometric(0.6) - 1) + [1] for _ in range(3)])
        places = np.concatenate([[0], actions.cumsum()]).astype(np.float32)[:, None]
        episodes.append(Episode(places, actions, -np.ones(len(actions)), "terminated"))
    loops, leaves = estimates(episodes, lambda place: place != 1, 1, updates=2)
    assert (loops["value"], leaves["value"]) == pytest.approx((-loops["horizon"], -3), abs=0.3)
    assert loops["horizon"] > max(map(len, episodes))


def test_nothing_is_earned_after_a_termination():
    """Each step pays 1, and action 1 ends the episode."""
    episodes = [
        Episode(
            np.zeros((length + 1, 1), np.float32),
            np.array([0] * (length - 1) + [int(length < 4)]),
            np.ones(length),
            "terminated" if length < 4 else "truncated",
        )
        for length in [1, 2, 3, 4] * 30
    ]
    assert values(episodes, 0, 1, updates=2) == pytest.approx([4, 1], abs=0.1)


def test_the_kind_of_ending_is_asked_for_where_it_decides():
    episodes = logs([2, 3, 5, 8, 13] * 20, np.ones_like)
    with pytest.raises(InputError, match='unknown_endings = "terminated"'):
        estimates(episodes, 0)
    assert values(episodes, 0, unknown_endings="truncated", horizon=12) == pytest.approx([12])
    ended = values(episodes, 0, unknown_endings="terminated", updates=2)
    assert ended == pytest.approx([6.2], abs=0.5)


def test_an_action_that_was_never_logged_gets_no_interval():
    logged, new = estimates(investing(chance=0), 0, 1)
    assert (logged["straying"], logged["low"], logged["high"]) == (0, 0, 0)
    assert (new["straying"], new["low"], new["high"]) == (1, None, None)


def test_nor_does_one_that_was_logged_only_in_other_states():
    seen = np.random.default_rng(0).normal(size=(1000, 1, 5)).astype(np.float32)
    episodes = [Episode(x, (x.sum(1) > 0).astype(int), np.ones(1)) for x in seen]
    rules = (lambda x: x.sum(1) > 0), (lambda x: x.sum(1) < 0)
    same, other = estimates(episodes, *rules, spaces=(Box(-9, 9, (5,)), Discrete(2)))
    assert same["straying"] < 0.05 and other["low"] is None


def test_categories_are_simulated():
    """An episode keeps its product, and action 1 pays only for the second."""
    episodes = [
        Episode({"product": np.full(5, i % 2), "x": e.observations}, e.actions, e.actions * (i % 2))
        for i, e in enumerate(logs([5] * 200, np.zeros_like))
    ]
    spaces = Dict(product=Discrete(2), x=SPACES[0]), SPACES[1]
    rules = (lambda seen: seen["product"]), (lambda seen: 1 - seen["product"])
    assert values(episodes, *rules, spaces=spaces, updates=2) == pytest.approx([2.5, 0], abs=0.25)


def test_one_long_series_is_estimated_over_a_part():
    (estimate,) = estimates(logs([1005], lambda actions: 1 + actions), 1)
    assert (estimate["horizon"], estimate["value"]) == pytest.approx((100, 200), abs=2)


def test_the_order_of_the_episodes_changes_nothing():
    episodes = logs([5] * 60, lambda actions: actions)
    assert estimates(episodes, 1) == estimates(episodes[::-1], 1)


def test_too_few_steps_give_no_estimate():
    with pytest.raises(InputError, match="needs 200 steps"):
        estimates(investing(episodes=10), 0)


def test_images_give_no_estimate():
    episodes = [Episode(np.zeros((30, 8, 8), np.uint8), np.zeros(30, int), np.ones(30))] * 10
    with pytest.raises(InputError, match="cannot simulate images"):
        estimates(episodes, 0, spaces=(Box(0, 255, (8, 8), np.uint8), SPACES[1]))
