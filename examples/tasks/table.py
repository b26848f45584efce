"""A gripper above a table with a cup, a plate and a spoon, and a script that moves it to each."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

THINGS = ("cup", "plate", "spoon")
SPEED, TOLERANCE = 0.2, 0.1


class Table(gym.Env):
    """The observation does not show the target, so a policy must be told it."""

    observation_space = Box(-np.inf, np.inf, (6,))  # from the gripper to each thing
    action_space = Box(-1, 1, (2,))

    def __init__(self, target):
        self.target = THINGS.index(target)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offsets = self.np_random.uniform(-1, 1, (3, 2)).astype(np.float32)
        return self.offsets.flatten(), {}

    def step(self, action):
        self.offsets = self.offsets - SPEED * action
        reached = bool(np.linalg.norm(self.offsets[self.target]) < TOLERANCE)
        return self.offsets.flatten(), float(reached), reached, False, {"success": reached}


def to_cup(observation):
    return observation[0:2] / SPEED


def to_plate(observation):
    return observation[2:4] / SPEED


def to_spoon(observation):
    return observation[4:6] / SPEED
