"""The goal interface that hindsight replay needs of an env. Imports no torch."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict

from ..base.actions import ActionRules
from ..base.errors import InputError
from ..base.packing import Packer
from ..base.spaces import MASK_KEY, is_masked, stack, take
from ..usercode.references import user_line
from .making import layers

INFO_STEPS = 30  # taken to see what a method does with `info`

Method = Callable[..., Any]  # of the achieved goal, the desired one, and info
Rows = np.ndarray  # [B, size] packed goals or observations


class Goals:
    """An env's goal interface, on packed observations. Refuses an env that lacks it.

    It may reset and step the env.
    """

    def __init__(self, env: gym.Env) -> None:
        space, keys = env.observation_space, ("achieved_goal", "desired_goal")
        if not isinstance(space, Dict) or not all(key in space.spaces for key in keys):
            raise InputError("it needs Dict observations with achieved_goal and desired_goal.")
        self._packer = Packer(space[keys[0]])
        parts = Packer(space).parts
        self.achieved, self.desired = (
            slice(own[0].columns.start, own[-1].columns.stop)
            for own in ([part for part in parts if part.path[0] == key] for key in keys)
        )
        if self.desired.stop - self.desired.start != self._packer.size:
            raise InputError("it needs achieved_goal and desired_goal to have one shape.")

        self._reward, self._terminated = _method(env, "compute_reward"), _termination(env)
        self._reward_wrappers = _reward_wrappers(env)
        self._info = _Info()
        self._batched: dict[Method, bool] = {}
        try:
            self._try_methods()
        except Exception as error:
            if not self._info.was_read:
                raise _raised(error) from error
        if self._info.was_read:
            self._take_info_from(env)

    def relabel(
        self, next_observations: Rows, goals: Rows, rewards: np.ndarray, terminated: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rewards and terminations [B] that steps would have had with these new goals.

        The other arguments are as they were recorded. What the old goal does not explain of a
        reward or an ending, such as a crash, stays.
        """
        achieved, old_goals = (next_observations[:, part] for part in (self.achieved, self.desired))
        new_rewards, new_done = self._reward_and_done(achieved, goals)
        old_rewards, old_done = self._reward_and_done(achieved, old_goals)
        return new_rewards + (rewards - old_rewards), new_done | (terminated & ~old_done)

    def rewarded_goals(
        self, observations: Rows, next_observations: Rows, rewards: np.ndarray
    ) -> Rows:
        """Where a goal moved during a step, whichever of the two explains its reward better."""
        before, after = observations[:, self.desired], next_observations[:, self.desired].copy()
        if len(moved := np.flatnonzero((before != after).any(1))):
            achieved = next_observations[moved, self.achieved]
            error_before, error_after = (
                abs(rewards[moved] - self._reward_and_done(achieved, goals[moved])[0])
                for goals in (before, after)
            )
            rows = moved[error_before < error_after]
            after[rows] = before[rows]
        return after

    def _reward_and_done(self, achieved: Rows, desired: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Rewards [B] and terminations [B], as far as they come from the goals."""
        rewards = self._call(self._reward, achieved, desired, self._info)
        terminated = self._call(self._terminated, achieved, desired, self._info)
        for wrapper in self._reward_wrappers:
            rewards = np.array([wrapper.reward(reward) for reward in rewards.tolist()])
        return rewards.astype(np.float32), terminated.astype(bool)

    def _call(self, method: Method, achieved: Rows, desired: Rows, info: Any) -> np.ndarray:
        call = self._in_batch if self._batched[method] else self._by_row
        return call(method, achieved, desired, info)

    def _in_batch(self, method: Method, achieved: Rows, desired: Rows, info: Any) -> np.ndarray:
        goals = [self._packer.unpack(rows, typed=True) for rows in (achieved, desired)]
        answers = method(*goals, np.full(len(achieved), info))
        # Envs that never terminate give one False for any batch.
        return np.broadcast_to(np.ravel(answers), len(achieved))

    def _by_row(self, method: Method, achieved: Rows, desired: Rows, info: Any) -> np.ndarray:
        goals = [self._packer.unpack(rows, typed=True) for rows in (achieved, desired)]
        answers = [method(*(take(g, row) for g in goals), info) for row in range(len(achieved))]
        return np.array(answers).reshape(len(achieved))

    def _try_methods(self) -> None:
        """A method written for one goal often runs on a batch, and gives one wrong answer."""
        self._packer.space.seed(0)
        achieved = self._packer.pack(stack([self._packer.space.sample() for _ in range(5)]))
        desired = achieved[[0, 2, 3, 1, 4]]
        for method in (self._reward, self._terminated):
            by_row = in_batch = None
            with suppress(Exception):
                by_row = self._by_row(method, achieved, desired, self._info)
            with suppress(Exception):
                in_batch = self._in_batch(method, achieved, desired, self._info)
            agree = by_row is not None and in_batch is not None and np.allclose(in_batch, by_row)
            self._batched[method] = agree or by_row is None
        self._reward_and_done(achieved, desired)  # raises if neither form works

    def _take_info_from(self, env: gym.Env) -> None:
        """A replay keeps no infos. So the methods get one real step's, which is right only if
        what a change of goal does is the same with any."""
        observations, infos, terminated = zip(*_random_steps(env), strict=True)
        # Not an episode's last step, whose info may end any episode.
        self._info = _Info(infos[np.argmin(terminated)])
        rows = Packer(env.observation_space).pack(stack(observations))
        achieved, desired = rows[:, self.achieved], rows[:, self.desired]
        try:
            self._try_methods()
            reached = [self._call(self._reward, achieved, achieved, info) for info in infos]
            missed = [self._call(self._reward, achieved, desired, info) for info in infos]
        except Exception as error:
            raise _raised(error) from error
        gains = np.subtract(reached, missed, dtype=float)  # [infos, steps]
        if not (gains[0].any() and np.allclose(gains, gains[0], atol=1e-5)):
            raise InputError(
                "it needs a compute_reward that tells from the two goals whether one is reached. "
                "What it takes from `info` may only be added to that."
            )


class _Info(dict[str, Any]):
    """Notes whether a method looks into it."""

    was_read = False

    def __getitem__(self, key: str) -> Any:
        self.was_read = True
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self.was_read = True
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def _method(env: gym.Env, name: str) -> Method:
    if not env.has_wrapper_attr(name):
        raise InputError(f"it needs an env with {name}(achieved, desired, info).")
    return env.get_wrapper_attr(name)


def _reward_wrappers(env: gym.Env) -> list[gym.RewardWrapper]:
    """Those between `compute_reward` and the learner, innermost first."""
    outer = takewhile(lambda layer: not hasattr(layer, "compute_reward"), layers(env))
    wrappers = [layer for layer in outer if isinstance(layer, gym.RewardWrapper)]
    return [w for w in reversed(wrappers) if type(w).reward is not gym.RewardWrapper.reward]


def _termination(env: gym.Env) -> Method:
    """highway-env ends an episode at `_is_success` or a crash."""
    highway = type(env.unwrapped).__module__.startswith("highway_env.")
    if highway and not env.has_wrapper_attr("compute_terminated"):
        is_success = env.get_wrapper_attr("_is_success")
        return lambda achieved, desired, info: is_success(achieved, desired)
    return _method(env, "compute_terminated")


def _random_steps(env: gym.Env) -> Iterator[tuple[Any, dict[str, Any], bool]]:
    rules, generator = ActionRules(env.action_space), np.random.default_rng(0)
    seen, _ = env.reset(seed=0)
    for seed in range(1, INFO_STEPS):
        mask = seen[MASK_KEY] if is_masked(env.observation_space) else None
        seen, _, terminated, truncated, info = env.step(rules.random(generator, mask))
        yield copy.deepcopy(seen), dict(info), bool(terminated)
        if terminated or truncated:
            seen, _ = env.reset(seed=seed)


def _raised(error: Exception) -> InputError:
    return InputError(f"compute_reward or compute_terminated raised {error!r}{user_line(error)}.")
