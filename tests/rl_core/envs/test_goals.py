"""Goal envs as they come: methods that take one goal, that read `info`, or that are missing."""

import numpy as np
import pytest

from demoflow.rl_core import BitFlip, InputError
from demoflow.rl_core.base.packing import Packer
from demoflow.rl_core.base.spaces import stack
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.goals import Goals
from demoflow.rl_core.envs.making import make_env


def relabelled(env, achieved, desired, reward, terminated, new_goals):
    """One step, with each new goal in turn."""
    goals, seen = Goals(env), env.observation_space.sample()
    seen |= {"achieved_goal": np.array(achieved), "desired_goal": np.array(desired)}
    count = len(new_goals)
    rewards, ends = goals.relabel(
        Packer(env.observation_space).pack(stack([seen] * count)),
        np.array(new_goals, np.float32),
        np.full(count, reward, np.float32),
        np.full(count, terminated),
    )
    return rewards.tolist(), ends.tolist()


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
