"""Envs stepped side by side, with their outputs checked and batched.

Gymnasium's vector envs reset by themselves and step every env at once. Here nothing resets unless
asked, and each episode has its own seed, so an episode does not depend on its neighbours and can
be restored from that seed and its actions.
"""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium.wrappers import TimeLimit

from ..base.actions import split_actions
from ..base.errors import StageError
from ..base.machine import usable_cores
from ..base.monitor import warn
from ..base.spaces import SpaceCheck, Tree, TreePath, build_tree, leaf_at, leaves
from .config import EnvConfig
from .groups import EnvFault, LocalEnvs, SubprocessEnvs
from .making import is_atari, layers, source_files
from .masks import ShowMask
from .native import native_form
from .schemas import env_schema

LONGEST_UNLIMITED_EPISODE = 10_000
SLOW_STEP_SECONDS = 2e-4  # a quicker step costs less than sending its results to another process
WORTH_SECONDS = 8  # of stepping left, for which it pays to start subprocesses


class Step(NamedTuple):
    observations: Tree  # [B, ...]; an episode's true last observation where it ended
    rewards: np.ndarray  # [B] float64
    terminated: np.ndarray  # [B]
    ended: np.ndarray  # [B] terminated or truncated
    infos: Sequence[dict[str, Any]]


class EnvPool:
    """Env i is made when it is first reset. `env` is one of them, to be asked but not stepped."""

    def __init__(self, config: EnvConfig) -> None:
        self.config, self._local = config, LocalEnvs(config)
        self._group: LocalEnvs | SubprocessEnvs = self._local
        if config.subprocesses:
            self._group = SubprocessEnvs(config, config.subprocesses)
        self.env = env = self._local.envs[0] = self._local.make()
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.schema = env_schema(env)
        # As it is without `action_mask`.
        self.own_space = env.own_space if isinstance(env, ShowMask) else env.observation_space
        self._native = native_form(self.env, config)
        self._checks = {path: SpaceCheck(leaf) for path, leaf in leaves(self.observation_space)}
        self._limited = is_atari(config) or any(isinstance(x, TimeLimit) for x in layers(env))
        self._steps: dict[int, int] = {}
        self._seeds: dict[int, int] = {}
        self._total_steps, self._total_seconds = 0, 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._group.close()
        if self._group is not self._local:
            self._local.close()

    def use_spare_cores(self, steps_left: int) -> None:
        """Between episodes: step the envs in subprocesses from now on, if that would save time.

        Not the user's own envs, which may need to be in one process.
        """
        step_seconds = self._total_seconds / max(1, self._total_steps)
        slow = step_seconds > SLOW_STEP_SECONDS and step_seconds * steps_left > WORTH_SECONDS
        movable = source_files(self.config) is None and not self.config.allow_dependence
        if slow and movable and self._group is self._local and usable_cores() > 1:
            self._group = SubprocessEnvs(self.config, usable_cores())

    def reset(self, envs: Sequence[int], seeds: Sequence[int]) -> Tree:
        seeds = [int(seed) for seed in seeds]
        if self._native:
            return self._native.reset(envs, seeds)
        self._steps |= dict.fromkeys(envs, 0)
        self._seeds.update(zip(envs, seeds, strict=True))
        try:
            return self._batch(envs, self._group.reset(envs, seeds))
        except EnvFault as fault:
            raise self._failure(*fault.args) from fault

    def step(self, envs: Sequence[int], actions: Tree) -> Step:
        if self._native:
            batch, rewards, terminated, truncated, infos = self._native.step(envs, actions)
            return Step(batch, rewards, terminated, terminated | truncated, infos)
        for i in envs:
            self._steps[i] += 1
        started = time.perf_counter()
        try:
            results = self._group.step(envs, split_actions(self.action_space, actions))
        except EnvFault as fault:
            raise self._failure(*fault.args) from fault
        self._total_steps += len(envs)
        self._total_seconds += time.perf_counter() - started
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        rewards = [self._reward(i, reward) for i, reward in zip(envs, rewards, strict=True)]
        if not math.isfinite(sum(rewards)):
            row = int(np.argmin(np.isfinite(rewards)))
            raise self._failure(envs[row], f"the reward is {rewards[row]}".replace("nan", "NaN"))
        terminated, ended = np.array(terminated), np.logical_or(terminated, truncated)
        if not self._limited:
            for i, over in zip(envs, ended.tolist(), strict=True):
                if not over and self._steps[i] >= LONGEST_UNLIMITED_EPISODE:
                    raise self._failure(i, "the episode has not ended. Set env.max_episode_steps")
        return Step(self._batch(envs, observations), np.array(rewards), terminated, ended, infos)

    def _reward(self, env: int, reward: Any) -> float:
        try:
            # A reward computed from a one-element action often keeps that shape.
            return float(reward.item() if isinstance(reward, np.ndarray) else reward)
        except (TypeError, ValueError):
            raise self._failure(env, f"the reward is {reward!r}, which is not a number") from None

    def _batch(self, envs: Sequence[int], observations: Sequence[Any]) -> Tree:
        def stack(path: TreePath) -> np.ndarray:
            check = self._checks[path]
            try:
                values = np.array(
                    [leaf_at(o, path) for o in observations] if path else observations
                )
                # One string or None changes the whole batch's type, so look row by row.
                problem = check.problem(values) and self._first_bad_row(observations, path)
            except (LookupError, TypeError, ValueError):
                values, problem = np.empty(0), self._first_bad_row(observations, path)
            if problem:
                raise self._failure(envs[problem[0]], f"{_name(path)} {problem[1]}")
            return values.astype(check.dtype, copy=False)

        return build_tree(self.observation_space, stack)

    def _first_bad_row(self, observations: Sequence[Any], path: TreePath) -> tuple[int, str] | None:
        """The first row that cannot be used. Floats past their bounds can: simulators give them."""
        check = SpaceCheck(dict(leaves(self.observation_space))[path], float_bounds=False)
        for row, observation in enumerate(observations):
            try:
                if problem := check.problem(np.array([leaf_at(observation, path)])):
                    return row, problem[1]
            except (LookupError, TypeError, ValueError):
                return row, "is missing, or is not an array"
        self._checks[path] = check
        warn(
            f"Env '{self.config.id}': {_name(path)} goes past the bounds of its Box. "
            "Such values are used as they are."
        )
        return None

    def _failure(self, env: int, what: str) -> StageError:
        return StageError(
            f"Env '{self.config.id}', at step {self._steps[env]:,} of the episode with seed "
            f"{self._seeds[env]}: {what}."
        )


def _name(path: TreePath) -> str:
    return "the observation" + "".join(f"[{key!r}]" for key in path)
