"""Fitted Q evaluation, on logs whose values can be worked out by hand."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from demoflow.rl_core import Episode, InputError
from demoflow.rl_core.base.episode import EpisodeTable
from demoflow.rl_core.base.policy import RandomPolicy
from demoflow.rl_core.estimation.config import MAX_STRAYING, EstimateConfig
from demoflow.rl_core.estimation.fqe import backup, estimate_return

SPACES = Box(-np.inf, np.inf, (1,)), Discrete(2)
CONFIG = EstimateConfig(hidden=(16,), members=3)


class Always(RandomPolicy):
    def __init__(self, action):
        super().__init__(*SPACES)
        self.action = action

    def act(self, observations, envs=None):
        return np.full(len(observations), self.action)


def investing(chance=0.5, episodes=200, length=4):
    """Action 1 costs 1, and adds 1 to the stock. Each step pays the stock that it starts with."""
    generator, logs = np.random.default_rng(0), []
    for _ in range(episodes):
        actions = (generator.random(length) < chance).astype(int)
        stocks = np.concatenate([[0], actions.cumsum()]).astype(np.float32)
        logs.append(Episode(stocks[:, None], actions, stocks[:-1] - actions, "truncated"))
    return EpisodeTable.of(logs, *SPACES)


def test_a_backup_stops_at_a_termination_and_stays_within_reach():
    rewards, values = torch.tensor([1.0, 1, 1]), torch.tensor([5.0, 5, 99])
    terminated = torch.tensor([False, True, False])
    assert backup(rewards, terminated, values, (0, 10)).tolist() == [6, 1, 11]


@pytest.mark.parametrize(("action", "value"), [(0, 0), (1, -1 + 0 + 1 + 2)])
def test_it_values_what_pays_only_later(action, value):
    table = investing()
    estimate = estimate_return(Always(action), table, CONFIG)
    assert estimate["value"] == pytest.approx(value, abs=0.25)
    assert estimate["low"] <= estimate["value"] <= estimate["high"]
    assert estimate["logged"] == pytest.approx(table.rewards.sum() / 200)
    assert (estimate["horizon"], estimate["straying"] < 0.05) == (4, True)


def test_nothing_is_earned_after_a_termination():
    """Each step pays 1, and action 1 ends the episode."""
    logs = [
        Episode(
            np.zeros((length + 1, 1), np.float32),
            np.array([0] * (length - 1) + [int(length < 4)]),
            np.ones(length),
            "terminated" if length < 4 else "truncated",
        )
        for length in [1, 2, 3, 4] * 30
    ]
    table = EpisodeTable.of(logs, *SPACES)
    values = [estimate_return(Always(action), table, CONFIG)["value"] for action in (0, 1)]
    assert values == pytest.approx([4, 1], abs=0.1)


def test_an_action_that_was_never_logged_is_straying():
    table = investing(chance=0)
    assert estimate_return(Always(1), table, CONFIG)["straying"] > MAX_STRAYING
    assert estimate_return(Always(0), table, CONFIG)["straying"] == 0


def test_too_few_steps_give_no_estimate():
    with pytest.raises(InputError, match="needs 200 steps"):
        estimate_return(Always(0), investing(episodes=10), CONFIG)
