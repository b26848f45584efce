"""Envs stepped side by side, with their outputs checked and batched.

Gymnasium's vector envs reset by themselves and step every env at once. Here nothing resets unless
asked, and each episode has its own seed, so an episode does not depend on its neighbours and can
be restored from that seed and its actions.
"""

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
    infos: Sequence[dict[str, Any]]  # flat, where an episode ended; elsewhere lives and success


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
            return Step(*self._native.step(envs, actions))
        for i in envs:
            self._steps[i] += 1
        started = time.perf_counter()
        try:
            results = self._group.step(envs, split_actions(self.action_space, actions))
        except EnvFault as fault:
            raise self._failure(*fault.args) from fault
        self._total_steps += len(envs)
        self._total_seconds += time.perf_counter() - started
        observations, rewards, terminated, ended, infos = zip(*results, strict=True)
        if not self._limited:
            for i, over in zip(envs, ended, strict=True):
                if not over and self._steps[i] >= LONGEST_UNLIMITED_EPISODE:
                    raise self._failure(i, "the episode has not ended. Set env.max_episode_steps")
        batch = self._batch(envs, observations)
        return Step(batch, np.array(rewards), np.array(terminated), np.array(ended), infos)

    def expert_actions(self, envs: Sequence[int]) -> Tree:
        """What the envs' scripted expert would do now."""
        try:
            actions = self._group.expert_actions(envs, [None] * len(envs))
        except EnvFault as fault:
            raise self._failure(*fault.args) from fault

        def stack(path: TreePath) -> np.ndarray:
            check = SpaceCheck(leaf_at(self.action_space, path))
            values, problem = _stacked(actions, path, check)
            if problem:
                raise self._failure(envs[problem[0]], f"the expert's action {problem[1]}")
            return values.astype(check.dtype, copy=False)

        return build_tree(self.action_space, stack)

    def _batch(self, envs: Sequence[int], observations: Sequence[Any]) -> Tree:
        def stack(path: TreePath) -> np.ndarray:
            values, problem = _stacked(observations, path, self._checks[path])
            if problem:
                self._refuse_or_warn(envs, observations, path)
            return values.astype(self._checks[path].dtype, copy=False)

        return build_tree(self.observation_space, stack)

    def _refuse_or_warn(
        self, envs: Sequence[int], observations: Sequence[Any], path: TreePath
    ) -> None:
        """Floats past their bounds can be used: simulators give them."""
        name = "the observation" + "".join(f"[{key!r}]" for key in path)
        check = SpaceCheck(leaf_at(self.observation_space, path), float_bounds=False)
        # One string or None changes the whole batch's type, so look row by row.
        for env, observation in zip(envs, observations, strict=True):
            if problem := _stacked([observation], path, check)[1]:
                raise self._failure(env, f"{name} {problem[1]}")
        self._checks[path] = check
        warn(
            f"Env '{self.config.id}': {name} goes past the bounds of its Box. "
            "Such values are used as they are."
        )

    def _failure(self, env: int, what: str) -> StageError:
        return StageError(
            f"Env '{self.config.id}', at step {self._steps[env]:,} of the episode with seed "
            f"{self._seeds[env]}: {what}."
        )


def _stacked(
    observations: Sequence[Any], path: TreePath, check: SpaceCheck
) -> tuple[np.ndarray, tuple[int, str] | None]:
    """One part of each observation as a batch, and the check's problem with it."""
    try:
        values = np.array([leaf_at(o, path) for o in observations] if path else observations)
    except (LookupError, TypeError, ValueError):
        return np.empty(0), (0, "is missing, or is not an array")
    return values, check.problem(values)
