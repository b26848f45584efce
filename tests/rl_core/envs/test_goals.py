"""Goal envs as they come: methods that take one goal, that read `info`, or that are missing."""

import numpy as np
import pytest
from gymnasium.wrappers import TransformReward

from demoflow.rl_core import BitFlip, InputError, Transitions
from demoflow.rl_core.base.packing import Packer
from demoflow.rl_core.base.spaces import stack
from demoflow.rl_core.data.hindsight import HindsightReplay
from demoflow.rl_core.data.hindsight_config import Hindsight
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.goals import Goals
from demoflow.rl_core.envs.making import make_env


def relabelled(env, achieved, desired, reward, terminated, new_goals, next_desired=None):
    """One step, as the replay samples it with each new goal in turn."""
    packer, seen = Packer(env.observation_space), env.observation_space.sample()

    def row(achieved, desired):
        goals = {"achieved_goal": np.array(achieved), "desired_goal": np.array(desired)}
        return packer.pack(stack([seen | goals]))

    def step(before, paid, after, terminated, ended):
        flags = np.array([terminated]), np.array([ended])
        return Transitions(before, np.zeros(1), np.array([paid], np.float32), after, *flags)

    goals, outcomes = Goals(env), []
    before, after = row(achieved, desired), row(achieved, next_desired or desired)
    for goal in new_goals:  # each is what its episode achieves last
        replay = HindsightReplay(2, 1, 0.5, Hindsight(strategy="final", fraction=1), goals)
        replay.store(step(before, reward, after, terminated, False))
        replay.store(step(after, 0, row(goal, desired), False, True))
        _, _, [paid], _, [discount] = replay.gather(np.array([0]), np.random.default_rng(0))
        outcomes.append((paid, discount == 0))
    return tuple(map(list, zip(*outcomes, strict=True)))


def test_an_episodic_maze_ends_only_where_the_new_goal_is_near():
    pytest.importorskip("gymnasium_robotics")
    env = make_env(EnvConfig(id="PointMaze_UMaze-v3", kwargs={"continuing_task": False}))
    assert relabelled(env, [1, 1], [0, 0], 0, False, [[1, 1.2], [2, 2]]) == ([1, 0], [True, False])


@pytest.mark.parametrize("crashed", [False, True])
def test_a_parked_car_ends_at_its_new_goal_and_a_crash_still_costs(crashed):
    pytest.importorskip("highway_env")
    env, here, far = make_env(EnvConfig(id="parking-v0")), np.zeros(6), np.eye(6)[0]
    paid, ends = relabelled(env, here, far, -1 - 5 * crashed, crashed, [here, 4 * far])
    assert (paid, ends) == ([-5 * crashed, -2 - 5 * crashed], [True, crashed])


HERE, OLD, ELSEWHERE = [1, 0, 0], [1, 1, 1], [0, 0, 0]


def test_a_crash_stays_although_the_goal_methods_know_nothing_of_it():
    assert relabelled(BitFlip(3), HERE, OLD, -5, True, [HERE, ELSEWHERE]) == ([-4, -5], [True] * 2)


def test_a_reward_wrapper_applies_to_the_new_goals_reward():
    env = TransformReward(TransformReward(BitFlip(3), lambda r: r - 1), lambda r: 10 * r)
    for old, reward in ((OLD, -10), (HERE, 0)):
        outcome = relabelled(env, HERE, old, reward, old == HERE, [HERE, ELSEWHERE])
        assert outcome == ([0, -10], [True, False])


@pytest.mark.parametrize(("before", "after"), [(HERE, OLD), (OLD, HERE)])
def test_a_goal_that_moves_during_a_step_leaves_no_prize_behind(before, after):
    outcome = relabelled(BitFlip(3), HERE, before, 1, False, [HERE, ELSEWHERE], after)
    assert outcome[0] == [1, 0]


class Costly(BitFlip):
    """Its methods take one goal, and its reward has a cost from `info`."""

    def step(self, action):
        *rest, info = super().step(action)
        return *rest, info | {"cost": int(action)}

    def compute_reward(self, achieved, desired, info=None):
        return 0 if info is None else self.paid(np.array_equal(achieved, desired), info)

    def compute_terminated(self, achieved, desired, info=None):
        return np.array_equal(achieved, desired)

    def paid(self, reached, info):
        return reached - info["cost"]


def test_what_a_reward_adds_from_info_is_kept():
    new_goals = [[1, 0, 0], [0, 0, 0]]
    outcome = relabelled(Costly(3), [1, 0, 0], [1, 1, 1], -2, False, new_goals)
    assert outcome == ([-1, -2], [True, False])


@pytest.mark.parametrize(
    "paid",
    [lambda reached, info: reached * info.get("cost", 1), lambda _, info: info["is_success"]],
)
def test_a_reward_whose_goal_term_needs_info_is_refused(paid):
    env = Costly(6)
    env.paid = paid
    with pytest.raises(InputError, match="may only be added"):
        Goals(env)
