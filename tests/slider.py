"""An env in which a clone of poor demos has something left to learn."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Slider(gym.Env):
    """Succeeds, and ends, when the slider is within 0.1 of 0. It has 8 steps.

    It pays `pay` for each step, so with a positive one the return favours failing.
    """

    observation_space = Box(-2, 2, (1,))

    def __init__(self, discrete=False, pay=-1.0):
        self.action_space = Discrete(3) if discrete else Box(-1, 1, (1,))
        self.discrete, self.pay = discrete, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = self.np_random.uniform(-1, 1, 1).astype(np.float32), 0
        return self.place, {}

    def step(self, action):
        move = 0.15 * (action - 1) if self.discrete else 0.2 * action
        self.place, self.steps = (self.place + move).clip(-2, 2).astype(np.float32), self.steps + 1
        success = bool(abs(self.place[0]) < 0.1)
        return self.place, self.pay, success, self.steps == 8, {"success": success}


class Endless(Slider):
    """Pays 100, less the distance from 0."""

    def step(self, action):
        place, *_ = super().step(action)
        return place, 100 - abs(float(place[0])), False, False, {}


def poor(place):
    """Stops at 0.2, so it succeeds only from the left."""
    return (2.5 * (0.2 - place)).clip(-1, 1)


def poor_discrete(place):
    return 2 if place[0] < 0.1 else 0 if place[0] > 0.3 else 1


def good(place):
    return (-5 * place).clip(-1, 1)
