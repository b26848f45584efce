"""The bit-flipping task of the hindsight replay paper, as one env and as many in arrays.

Action i flips bit i. A match is rewarded with 1, and ends the episode. The time limit is n steps.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary

from ..base.errors import InputError

MAX_BITS = 10_000


def _start(generator: np.random.Generator, n_bits: int) -> tuple[np.ndarray, np.ndarray]:
    bits = goal = generator.integers(2, size=n_bits, dtype=np.int8)
    while (goal == bits).all():
        goal = generator.integers(2, size=n_bits, dtype=np.int8)
    return bits, goal


def _observation(bits: np.ndarray, goal: np.ndarray) -> dict[str, np.ndarray]:
    return {"observation": bits.copy(), "achieved_goal": bits.copy(), "desired_goal": goal.copy()}


class BitFlip(gym.Env):
    def __init__(self, n_bits: int = 20) -> None:
        if type(n_bits) is not int or not 1 <= n_bits <= MAX_BITS:
            raise InputError(f"n_bits is a whole number from 1 to {MAX_BITS:,}, not {n_bits!r}.")
        self.n_bits = n_bits
        self.action_space = Discrete(n_bits)
        keys = ("achieved_goal", "desired_goal", "observation")
        self.observation_space = Dict({key: MultiBinary(n_bits) for key in keys})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        (self.bits, self.goal), self.steps = _start(self.np_random, self.n_bits), 0
        return _observation(self.bits, self.goal), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.bits[action] ^= 1
        self.steps += 1
        solved = bool(self.compute_terminated(self.bits, self.goal))
        truncated = self.steps >= self.n_bits and not solved
        info = {"is_success": solved}
        return _observation(self.bits, self.goal), float(solved), solved, truncated, info

    @staticmethod
    def compute_terminated(achieved_goal: Any, desired_goal: Any, info: Any = None) -> np.ndarray:
        return np.equal(achieved_goal, desired_goal).all(-1)

    @staticmethod
    def compute_reward(achieved_goal: Any, desired_goal: Any, info: Any = None) -> np.ndarray:
        return BitFlip.compute_terminated(achieved_goal, desired_goal).astype(np.float32)


class BitFlips:
    """Env i with seed s gives what a BitFlip with that seed does."""

    def __init__(self, n_bits: int) -> None:
        self.n_bits, self.steps = n_bits, np.zeros(0, int)
        self.bits, self.goals = np.zeros((2, 0, n_bits), np.int8)

    def reset(self, envs: Sequence[int], seeds: Sequence[int]) -> Any:
        if (missing := max(envs) + 1 - len(self.steps)) > 0:  # an EnvPool grows
            rows = np.array([(0, missing), (0, 0)])
            self.bits, self.goals = np.pad(self.bits, rows), np.pad(self.goals, rows)
            self.steps = np.pad(self.steps, (0, missing))
        for env, seed in zip(envs, seeds, strict=True):
            self.bits[env], self.goals[env] = _start(np.random.default_rng(seed), self.n_bits)
        rows = np.asarray(envs, int)
        self.steps[rows] = 0
        return _observation(self.bits[rows], self.goals[rows])

    def step(self, envs: Sequence[int], actions: np.ndarray) -> tuple[Any, ...]:
        rows = np.asarray(envs, int)
        self.bits[rows, actions] ^= 1
        self.steps[rows] += 1
        bits, goals = self.bits[rows], self.goals[rows]
        solved = BitFlip.compute_terminated(bits, goals)
        ended = solved | (self.steps[rows] >= self.n_bits)
        infos = [{"is_success": success} for success in solved.tolist()]
        return _observation(bits, goals), solved.astype(float), solved, ended, infos


gym.register("BitFlip", f"{__name__}:BitFlip")
