"""The bit-flipping task of the hindsight replay paper, as one env and as many in arrays.

Action i flips bit i. Matching the goal pays 1 and ends the episode, which is cut after n steps.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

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
        cut = self.steps >= self.n_bits and not solved
        return (
            _observation(self.bits, self.goal),
            float(solved),
            solved,
            cut,
            {"is_success": solved},
        )

    @staticmethod
    def compute_terminated(achieved_goal: Any, desired_goal: Any, info: Any = None) -> np.ndarray:
        return np.equal(achieved_goal, desired_goal).all(-1)

    @staticmethod
    def compute_reward(achieved_goal: Any, desired_goal: Any, info: Any = None) -> np.ndarray:
        return BitFlip.compute_terminated(achieved_goal, desired_goal).astype(np.float32)


class BitFlipVector(VectorEnv):
    """Env i with seed s plays as a BitFlip with that seed does. Resets on the step after an end."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012
    compute_terminated = staticmethod(BitFlip.compute_terminated)
    compute_reward = staticmethod(BitFlip.compute_reward)

    def __init__(self, num_envs: int = 1, n_bits: int = 20) -> None:
        one = BitFlip(n_bits)
        self.num_envs, self.n_bits = num_envs, n_bits
        self.single_observation_space = one.observation_space
        self.single_action_space = one.action_space
        self.observation_space = batch_space(one.observation_space, num_envs)
        self.action_space = batch_space(one.action_space, num_envs)
        self.bits, self.goals = np.zeros((2, num_envs, n_bits), np.int8)
        self.steps, self._ended = np.zeros(num_envs, int), np.zeros(num_envs, bool)
        self._generators: dict[int, np.random.Generator] = {}

    def reset_some(self, envs: Sequence[int], seeds: Sequence[int | None]) -> Any:
        if (missing := max(envs, default=0) + 1 - len(self.steps)) > 0:  # an EnvPool grows
            self.bits, self.goals = np.pad([self.bits, self.goals], ((0, 0), (0, missing), (0, 0)))
            self.steps = np.pad(self.steps, (0, missing))
        for env, seed in zip(envs, seeds, strict=True):
            if seed is not None or env not in self._generators:
                self._generators[env] = np.random.default_rng(seed)
            self.bits[env], self.goals[env] = _start(self._generators[env], self.n_bits)
        rows = np.asarray(envs, int)
        self.steps[rows] = 0
        return _observation(self.bits[rows], self.goals[rows])

    def step_some(self, envs: Sequence[int], actions: np.ndarray) -> tuple[Any, ...]:
        rows = np.asarray(envs, int)
        self.bits[rows, actions] ^= 1
        self.steps[rows] += 1
        bits, goals = self.bits[rows], self.goals[rows]
        solved = self.compute_terminated(bits, goals)
        cut = (self.steps[rows] >= self.n_bits) & ~solved
        return _observation(bits, goals), solved.astype(float), solved, cut, {"is_success": solved}

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        envs = range(self.num_envs)
        seeds = (
            seed if isinstance(seed, list) else [seed if seed is None else seed + i for i in envs]
        )
        self._ended[:] = False
        return self.reset_some(envs, seeds), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        _, _, solved, cut, _ = self.step_some(range(self.num_envs), np.asarray(actions))
        playing, restarted = ~self._ended, np.flatnonzero(self._ended).tolist()
        self.reset_some(restarted, [None] * len(restarted))
        solved, cut = solved & playing, cut & playing
        self._ended = solved | cut
        info = {"is_success": solved, "_is_success": playing}
        return _observation(self.bits, self.goals), solved.astype(float), solved, cut, info


gym.register("BitFlip", f"{__name__}:BitFlip", vector_entry_point=f"{__name__}:BitFlipVector")
