"""Envs that an EnvPool steps as arrays, which spares a Python call for each env and step.

Each gives exactly what the env that it stands for gives, as the tests check. Its `step`
gives arrays of observations, rewards, terminated and ended, and a list of infos.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

from .bit_flip import BitFlip, BitFlips
from .config import EnvConfig


def native_form(env: gym.Env, config: EnvConfig) -> "BitFlips | CartPoles | None":
    if type(env) is BitFlip:
        return BitFlips(env.n_bits)
    changed = (
        config.kwargs or config.wrappers or config.action_mask or (config.frame_stack or 1) > 1
    )
    if config.id in ("CartPole-v0", "CartPole-v1") and not changed:
        assert env.spec and env.spec.max_episode_steps and isinstance(env.unwrapped, CartPoleEnv)
        return CartPoles(env.unwrapped, env.spec.max_episode_steps)
    return None


def _index(envs: Sequence[int]) -> slice | np.ndarray:
    return slice(envs.start, envs.stop, envs.step) if isinstance(envs, range) else np.asarray(envs)


class CartPoles:
    """The pole's equations of motion by Barto, Sutton and Anderson, with Gymnasium's constants."""

    def __init__(self, model: CartPoleEnv, limit: int) -> None:
        self.model, self.limit = model, limit
        self.states = np.zeros((0, 4))  # position, velocity, angle, angular velocity
        self.steps = np.zeros(0, int)
        self.pushes = np.array([-model.force_mag, model.force_mag])

    def reset(self, envs: Sequence[int], seeds: Sequence[int]) -> np.ndarray:
        if (missing := max(envs) + 1 - len(self.steps)) > 0:
            self.states = np.pad(self.states, np.array([(0, missing), (0, 0)]))
            self.steps = np.pad(self.steps, (0, missing))
        for env, seed in zip(envs, seeds, strict=True):
            self.model.reset(seed=seed)
            self.states[env], self.steps[env] = self.model.state, 0
        return self.states[list(envs)].astype(np.float32)

    def step(self, envs: Sequence[int], actions: np.ndarray) -> tuple[Any, ...]:
        model, rows = self.model, _index(envs)
        states, mass = self.states[rows], model.total_mass
        spin, cos, sin = states[:, 3], np.cos(states[:, 2]), np.sin(states[:, 2])
        thrust = (self.pushes[actions] + model.polemass_length * (spin * spin) * sin) / mass
        inertia = model.length * (4 / 3 - model.masspole * (cos * cos) / mass)
        rates = np.empty_like(states)
        rates[:, ::2] = states[:, 1::2]
        rates[:, 3] = turning = (model.gravity * sin - cos * thrust) / inertia
        rates[:, 1] = thrust - model.polemass_length * turning * cos / mass
        self.states[rows] = states = states + model.tau * rates
        self.steps[rows] = steps = self.steps[rows] + 1
        fallen = abs(states[:, 2]) > model.theta_threshold_radians
        terminated = fallen | (abs(states[:, 0]) > model.x_threshold)
        ended = terminated | (steps >= self.limit)
        rewards, infos = np.ones(len(states)), [{}] * len(states)
        return states.astype(np.float32), rewards, terminated, ended, infos
