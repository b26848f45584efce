"""The problems of `estimates.py`: each env, its operators' controller, and how they misread it."""

from collections.abc import Callable
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Tank(gym.Env):
    """Hold a level at 1 against noise. Each step pays, less the cost of the valve."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Box(-1, 1, (1,))

    def __init__(self, pays="each step"):
        self.pays = pays

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps, self.earned = self.np_random.normal(0, [1, 0.3]), 0, 0.0
        return self.state.astype(np.float32), {}

    def step(self, action):
        level, flow = self.state
        flow = 0.6 * flow + 0.4 * action[0]
        self.state = np.array([0.9 * level + 0.5 * flow, flow]) + self.np_random.normal(0, 0.05, 2)
        reward = 5 - 2 * abs(self.state[0] - 1) - action[0] ** 2 + self.np_random.normal(0, 0.5)
        self.steps, self.earned = self.steps + 1, self.earned + reward
        ends = self.steps == 20 and self.pays != "each step"  # no clock is observed
        paid = {"each step": reward, "last state": 10 * reward * ends, "sum": self.earned * ends}
        return self.state.astype(np.float32), float(paid[self.pays]), ends, False, {}


class SlipperyGrid(gym.Env):
    """Only the far corner pays. A fifth of the moves go a random way, and two cells are pits."""

    observation_space, action_space = Box(0, 6, (2,)), Discrete(4)
    MOVES = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = self.np_random.integers(0, 2, 2)
        return self.cell.astype(np.float32), {}

    def step(self, action):
        move = self.np_random.integers(4) if self.np_random.random() < 0.2 else action
        self.cell = np.clip(self.cell + self.MOVES[move], 0, 6)
        won, fell = tuple(self.cell) == (6, 6), tuple(self.cell) in ((1, 4), (5, 2))
        return self.cell.astype(np.float32), float(won), won or fell, False, {}


class Offers(gym.Env):
    """One step: choose one of three offers for a customer, who buys or does not."""

    observation_space, action_space = Box(-np.inf, np.inf, (5,)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.customer = self.np_random.normal(size=5).astype(np.float32)
        return self.customer.copy(), {}

    def step(self, action):
        chance = 1 / (1 + np.exp(1 - 1.5 * appeal(*self.customer)[action]))
        return self.customer, float(self.np_random.random() < chance), True, False, {}


def appeal(a, b, c, d, _):
    return [a + b, c * d, -a + abs(c) - 1]


def swing_up(cos, sin, spin):
    near_top = -10 * np.arctan2(sin, cos) - 2 * spin
    torque = near_top if cos > 0.85 else spin * (15 * (1 - cos) - spin**2 / 2)
    return np.clip([torque], -2, 2).astype(np.float32)


def balance(*state):
    return int(np.dot(state, [0.1, 0.5, 10, 2]) > 0)


def fill(level, flow):
    return np.clip([0.2 + (1 - level) - 0.5 * flow], -1, 1).astype(np.float32)


def to_the_corner(x, y):
    return int(y < x) if max(x, y) < 7 else 2 + int(y > x)


class Problem(NamedTuple):
    kind: str
    env: str
    control: Callable
    distortion: list[float]  # its size, for each number that an operator observes
    steps: int = 5_000  # that each operator logs
    episodes: int = 1_000  # that give the truth, whose own error must be small beside an interval


gym.register("Tank-v0", Tank, max_episode_steps=40)
gym.register("TankLast-v0", Tank, max_episode_steps=40, kwargs={"pays": "last state"})
gym.register("TankSum-v0", Tank, max_episode_steps=40, kwargs={"pays": "sum"})
gym.register("SlipperyGrid-v0", SlipperyGrid, max_episode_steps=25)
gym.register("Offers-v0", Offers, max_episode_steps=1)

PROBLEMS = {
    "cartpole": Problem("dense", "CartPole-v1", balance, [2, 2, 0.2, 2], episodes=400),
    "pendulum": Problem("dense", "Pendulum-v1", swing_up, [0.4, 0.4, 2]),
    "tank": Problem("dense, noisy", "Tank-v0", fill, [1, 0.5], 1_000),
    "mountain-car": Problem("a far goal", "MountainCar-v0", lambda _, v: 2 * (v > 0), [0.5, 0.02]),
    "grid": Problem("sparse", "SlipperyGrid-v0", to_the_corner, [1, 1], 2_000, 2_000),
    "tank-last": Problem("at the end, by the last state", "TankLast-v0", fill, [1, 0.5], 1_000),
    "tank-sum": Problem("at the end, for all steps", "TankSum-v0", fill, [1, 0.5], 1_000),
    "offers": Problem(
        "one step", "Offers-v0", lambda *x: np.argmax(appeal(*x)), [1] * 5, 1_000, 40_000
    ),
    "acrobot": Problem(
        "policies that loop",
        "Acrobot-v1",
        lambda *s: 2 * (s[5] > s[4]),
        [2, 2, 2, 2, 4, 8],
        5_000,
        100,
    ),
}
