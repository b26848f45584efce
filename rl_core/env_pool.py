"""Envs stepped side by side, with their outputs checked and batched.

Gymnasium's vector envs reset by themselves and step every env at once. Here nothing resets unless
asked, and each episode has its own seed, so an episode does not depend on its neighbours and can
be restored from that seed and its actions.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TimeLimit

from .config import EnvConfig
from .envs import make_env
from .errors import StageError
from .spaces import SpaceCheck, Tree, TreePath, build_tree, leaf_at, leaves

LONGEST_UNLIMITED_EPISODE = 10_000


class Step(NamedTuple):
    observations: Tree  # [B, ...]; an episode's true last observation where it ended
    rewards: np.ndarray  # [B] float64
    terminated: np.ndarray  # [B]
    ended: np.ndarray  # [B] terminated or truncated
    infos: Sequence[dict[str, Any]]


class EnvPool:
    """Env i is made when it is first reset."""

    def __init__(self, config: EnvConfig) -> None:
        self.config = config
        self.envs = [make_env(config)]
        self.observation_space = self.envs[0].observation_space
        self.action_space = self.envs[0].action_space
        self._checks = {path: SpaceCheck(leaf) for path, leaf in leaves(self.observation_space)}
        self._limited = _has_time_limit(self.envs[0])
        self._steps = [0]
        self._seeds = [0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for env in self.envs:
            env.close()

    def reset(self, envs: Sequence[int], seeds: Sequence[int]) -> Tree:
        while len(self.envs) <= max(envs):
            self.envs.append(make_env(self.config))
            self._steps.append(0)
            self._seeds.append(0)
        observations = []
        for i, seed in zip(envs, seeds, strict=True):
            self._steps[i], self._seeds[i] = 0, int(seed)
            try:
                observation, _ = self.envs[i].reset(seed=int(seed))
            except Exception as error:
                raise self._failure(i, f"reset raised {error!r}") from error
            observations.append(observation)
        return self._batch(envs, observations)

    def step(self, envs: Sequence[int], actions: np.ndarray) -> Step:
        results = []
        # A copy, as some envs change the action they are given.
        discrete = isinstance(self.action_space, gym.spaces.Discrete)
        for i, action in zip(envs, actions.tolist() if discrete else actions.copy(), strict=True):
            self._steps[i] += 1
            try:
                observation, reward, terminated, truncated, info = self.envs[i].step(action)
                ended = bool(terminated or truncated)
            except Exception as error:
                raise self._failure(i, f"step raised {error!r}") from error
            results.append((observation, self._reward(i, reward), bool(terminated), ended, info))
            if not (self._limited or ended) and self._steps[i] >= LONGEST_UNLIMITED_EPISODE:
                raise self._failure(i, "the episode has not ended. Set env.max_episode_steps")
        observations, rewards, terminated, ended, infos = zip(*results, strict=True)
        if not np.isfinite(sum(rewards)):
            row = int(np.argmin(np.isfinite(rewards)))
            raise self._failure(envs[row], f"the reward is {rewards[row]}".replace("nan", "NaN"))
        batch = self._batch(envs, observations)
        return Step(batch, np.array(rewards), np.array(terminated), np.array(ended), infos)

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
                # One stray string or None changes the whole batch's type, so look row by row.
                problem = check.problem(values) and _first_misfit(observations, path, check)
            except (LookupError, TypeError, ValueError):
                values, problem = np.empty(0), _first_misfit(observations, path, check)
            if problem:
                name = "".join(f"[{key!r}]" for key in path)
                raise self._failure(envs[problem[0]], f"the observation{name} {problem[1]}")
            return values.astype(check.dtype, copy=False)

        return build_tree(self.observation_space, stack)

    def _failure(self, env: int, what: str) -> StageError:
        return StageError(
            f"Env '{self.config.id}', at step {self._steps[env]:,} of the episode with seed "
            f"{self._seeds[env]}: {what}."
        )


def _first_misfit(
    observations: Sequence[Any], path: TreePath, check: SpaceCheck
) -> tuple[int, str]:
    for row, observation in enumerate(observations):
        try:
            if problem := check.problem(np.array([leaf_at(observation, path)])):
                return row, problem[1]
        except (LookupError, TypeError, ValueError):
            return row, "is missing, or is not an array"
    return 0, "does not fit its space"


def _has_time_limit(env: gym.Env) -> bool:
    while isinstance(env, gym.Wrapper) and not isinstance(env, TimeLimit):
        env = env.env
    return isinstance(env, TimeLimit)
