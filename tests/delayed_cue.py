"""A probe env that only a policy with memory solves. Name it as "delayed_cue:DelayedCue"."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class DelayedCue(gym.Env):
    """Shows one of two cues at its first step alone, and pays 1 for naming it at its last.

    It observes the cue, whether this is the last step, and noise. Guessing returns 0.5.
    """

    observation_space = Box(-1, 1, (3,))

    def __init__(self, shortest=5, longest=12, continuous=False):
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(3, start=-1)
        self.lengths, self.continuous = (shortest, longest + 1), continuous

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.left = self.np_random.choice([-1, 1]), self.np_random.integers(*self.lengths)
        return self._observe(self.cue), {}

    def step(self, action):
        self.left -= 1
        right = not self.left and abs(np.sum(action) - self.cue) < 0.5
        return self._observe(0), float(right), not self.left, False, {}

    def expert_action(self):
        answer = self.cue * (self.left == 1)
        return np.array([answer], np.float32) if self.continuous else answer

    def _observe(self, cue):
        return np.array([cue, self.left == 1, self.np_random.uniform(-1, 1)], np.float32)
