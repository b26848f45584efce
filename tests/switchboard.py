"""An env with actions of any space, and its perfect expert. Imports no torch."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from demoflow.rl_core.base.packing import Packer
from demoflow.rl_core.base.spaces import stack

# Each space, and its right actions for the two cues.
ACTIONS = {
    "multi_discrete": (MultiDiscrete([2, 3], start=[0, -1]), [0, 1], [1, -1]),
    "multi_binary": (MultiBinary(2), [0, 1], [1, 0]),
    "tuple": (Tuple([Discrete(2, start=3), Box(0, 4, (1,))]), (3, [1]), (4, [3])),
    "dict": (
        Dict(arm=Box(-2, 2, (1,)), hand=Tuple([MultiBinary(1), Discrete(2)])),
        {"arm": [-1], "hand": ([1], 0)},
        {"arm": [1], "hand": ([0], 1)},
    ),
}


class Switchboard(gym.Env):
    """Four steps. A reward is the share of the action's entries that match the cue."""

    observation_space = Box(-1, 1, (2,))  # the cue, and which space it is

    def __init__(self, actions):
        self.action_space, self.kind = ACTIONS[actions][0], list(ACTIONS).index(actions)
        self.packer = Packer(self.action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look(), {}

    def step(self, action):
        if not self.action_space.contains(action):
            raise ValueError(f"{action!r} is not in {self.action_space}")
        given, right = self.packer.pack(stack([action, expert(self.seen)]))
        self.steps += 1
        return self.look(), np.mean(abs(given - right) < 0.6), self.steps == 4, False, {}

    def look(self):
        self.seen = np.float32([self.np_random.choice([-1, 1]), self.kind / 4])
        return self.seen


def expert(seen):
    return list(ACTIONS.values())[round(4 * seen[1])][1 + (seen[0] > 0)]
