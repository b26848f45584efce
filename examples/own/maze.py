"""An env of your own: walk from a random cell of a maze to its exit."""

from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete

MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])


class Maze(gym.Env):
    def __init__(self, layout):
        self.cells = np.array([list(line) for line in Path(layout).read_text().split()])
        self.observation_space = MultiDiscrete(self.cells.shape)
        self.action_space = Discrete(len(MOVES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)  # draw from self.np_random, so that a seed repeats its episode
        self.place = self.np_random.choice(np.argwhere(self.cells == "."))
        return self.place, {}

    def step(self, action):
        ahead = self.place + MOVES[action]
        if self.cells[tuple(ahead)] != "#":
            self.place = ahead
        out = bool(self.cells[tuple(self.place)] == "X")
        return self.place, -1.0, out, False, {"is_success": out}


class Slippery(gym.ActionWrapper):
    def __init__(self, env, chance):
        super().__init__(env)
        self.chance = chance

    def action(self, action):
        slips = self.np_random.random() < self.chance
        return self.np_random.integers(len(MOVES)) if slips else action
