"""Students' defaults that follow from their data."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from demoflow.artifacts import load_policy, save_policy
from demoflow.rl_core import Episode, InputError, MLPPolicy, fit
from demoflow.rl_core.algorithms import STUDENTS
from demoflow.rl_core.base.episode import EpisodeTable
from demoflow.rl_core.base.schema import Schema
from demoflow.rl_core.data.training_data import TrainingData

BITS = 30
GOALS = {
    "observation_space": Dict(achieved_goal=MultiBinary(BITS), desired_goal=MultiBinary(BITS)),
    "action_space": Discrete(BITS),
    "progress": False,
}
NUMBERS, CAMERA = Box(-1, 1, (2,)), Box(0, 255, (8, 8, 1), np.uint8)


def one_wrong_bit(steps, seed):
    """The action is that bit."""
    generator = np.random.default_rng(seed)
    bits = generator.integers(2, size=(steps, BITS), dtype=np.int8)
    actions = generator.integers(BITS, size=steps)
    goal = bits ^ np.eye(BITS, dtype=np.int8)[actions]
    return Episode({"achieved_goal": bits, "desired_goal": goal}, actions, None)


@pytest.mark.parametrize("settings", [{}, {"goal_difference": False}], ids=["default", "control"])
def test_a_student_sees_what_is_left_to_its_goal_and_so_does_the_next(settings, tmp_path):
    demos, unseen = [one_wrong_bit(600, 0)], one_wrong_bit(200, 1)
    save_policy(fit("bc", demos, updates=200, **GOALS, **settings), tmp_path / "policy")
    further = fit("bc", demos, init=tmp_path / "policy", updates=1, **GOALS, **settings)
    for policy in (load_policy(tmp_path / "policy"), further):
        right = np.mean(policy.act(unseen.observations) == unseen.actions)
        assert right < 0.5 if settings else right > 0.95


def test_goal_difference_is_refused_without_goals():
    demos = {"observations": np.eye(4), "actions": np.arange(4)}
    with pytest.raises(InputError, match="goal_difference: this has no effect"):
        fit("bc", demos, action_space=Discrete(4), goal_difference=True)
    fit("bc", demos, action_space=Discrete(4), goal_difference=False, updates=1, progress=False)


def test_a_plain_policy_takes_goal_difference():
    spaces = GOALS["observation_space"], GOALS["action_space"]
    assert MLPPolicy(*spaces, goal_difference=True).encoder.size == 4 * BITS


def resolved(algo, steps=100, actions=1, space=NUMBERS, **settings):
    seen = np.zeros((steps + 1, *space.shape), space.dtype)
    episode = Episode(seen, np.zeros((steps, actions), np.float32), np.ones(steps), "truncated")
    table = EpisodeTable.of([episode], space, Box(-1, 1, (actions,)))
    return TrainingData(table, STUDENTS[algo].config(**settings), 0).config


@pytest.mark.parametrize(
    ("steps", "iql", "dt"), [(100, 10_000, 1_500), (63_000, 25_000, 9_000), (10**6, 10**5, 10**4)]
)
def test_the_budget_grows_with_the_demos(steps, iql, dt):
    assert [resolved(algo, steps).updates for algo in ("iql", "dt")] == [iql, dt]


def test_bc_fits_wider_actions_for_longer_unless_updates_are_slow():
    changes = {"actions": 1}, {"actions": 2}, {"actions": 9}, {"actions": 9, "space": CAMERA}
    assert [resolved("bc", **each).updates for each in changes] == [10_000, 20_000, 30_000, 10_000]


def test_iql_is_warier_with_wider_actions():
    narrow, wide = resolved("iql"), resolved("iql", actions=4)
    assert (narrow.beta, narrow.expectile) == pytest.approx((2.5, 0.9))
    assert (wide.beta, wide.expectile) == pytest.approx((1.25, 0.6375))


def test_iql_is_warier_with_a_discrete_action():
    schema = Schema.of(Box(-1, 1, (3,)), Discrete(2))
    assert STUDENTS["iql"].config().for_schema(schema).expectile == 0.8


def test_a_larger_transformer_learns_more_slowly():
    rates = [resolved("dt", **change).lr for change in ({}, {"width": 128}, {"space": CAMERA})]
    assert rates == [3e-3, 1e-3, 1e-3]


def test_what_is_given_stays():
    iql, dt = resolved("iql", beta=0, expectile=0.6, updates=7), resolved("dt", lr=0.5, updates=7)
    assert (iql.beta, iql.expectile, iql.updates, dt.lr, dt.updates) == (0, 0.6, 7, 0.5, 7)
