"""Roll out a policy for whole episodes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base.errors import InputError, StageError, suggest
from ..base.monitor import warn
from ..base.policy import Policy
from ..base.spaces import Tree, leaf_at, leaves, take
from ..envs.groups import SUCCESS_KEYS
from ..envs.pool import EnvPool, Step
from .adapter import adapt


@dataclass(frozen=True)
class RolloutStep:
    """One step of the episodes that are still running."""

    episodes: list[int]  # each row's position in `seeds`
    observations: Tree
    actions: Tree
    result: Step


RollOut = Callable[[EnvPool, Policy, Sequence[int]], Iterator[RolloutStep]]


def roll_out(
    pool: EnvPool,
    policy: Policy,
    seeds: Sequence[int],
    on_state: Callable[[list[int]], None] = lambda envs: None,
) -> Iterator[RolloutStep]:
    """Run one episode for each seed, side by side, each to its end. Env i runs seed i.

    `on_state` is given the envs that have just been reset or stepped.
    """
    running, policy = list(range(len(seeds))), adapt(pool, policy)
    floats = [path for path, leaf in leaves(pool.action_space) if np.dtype(leaf.dtype).kind == "f"]
    observations = pool.reset(running, seeds)
    on_state(running)
    policy.reset(None, seeds)
    while running:
        actions = policy.act(observations, running)
        if not all(np.isfinite(leaf_at(actions, path)).all() for path in floats):
            raise StageError("The policy chose a NaN action. If it was training, it diverged.")
        result = pool.step(running, actions)
        on_state(running)
        policy.observe(actions, result.rewards, running)
        yield RolloutStep(running, observations, actions, result)
        observations = result.observations
        if result.ended.any():
            observations = take(observations, ~result.ended)
            running = [i for i, ended in zip(running, result.ended, strict=True) if not ended]


@dataclass(frozen=True)
class Outcomes:
    returns: list[float]
    lengths: list[int]
    successes: list[bool]  # empty if the env reports none
    scores: list[float]  # by `evaluation.score`

    @property
    def success_rate(self) -> float | None:
        return sum(self.successes) / len(self.returns) if self.successes else None


def evaluate(
    pool: EnvPool,
    policy: Policy,
    seeds: Sequence[int],
    num_envs: int = 100,
    progress: Callable[[int], None] = lambda episodes_done: None,
    score: str = "return",
    roll_out: RollOut = roll_out,
) -> Outcomes:
    """Results come in the order of `seeds`, whichever episodes finish first."""
    returns, lengths = np.zeros(len(seeds)), np.zeros(len(seeds), int)
    best_rewards, last_infos = np.full(len(seeds), -np.inf), [{}] * len(seeds)
    done = 0
    for first in range(0, len(seeds), num_envs):
        for step in roll_out(pool, policy, seeds[first : first + num_envs]):
            rows = first + np.array(step.episodes)
            returns[rows] += step.result.rewards
            lengths[rows] += 1
            if score == "max_reward":
                best_rewards[rows] = np.maximum(best_rewards[rows], step.result.rewards)
            for row in step.result.ended.nonzero()[0].tolist():
                done += 1
                last_infos[rows[row]] = step.result.infos[row]
            progress(done)
    env_id = pool.config.id
    successes = successes_in(last_infos, env_id, required=score == "success")
    scores = {"return": returns, "max_reward": best_rewards, "success": successes}.get(score)
    if scores is None:
        key = score.removeprefix("info.")
        scores = [_info_score(*end, env_id, key) for end in zip(last_infos, seeds, strict=True)]
    return Outcomes(returns.tolist(), lengths.tolist(), successes, list(map(float, scores)))


def successes_in(infos: Sequence[Mapping[str, Any]], env_id: str, required: bool) -> list[bool]:
    """From each episode's last info. Empty if the env reports none."""
    key = next((key for key in SUCCESS_KEYS if any(key in info for info in infos)), None)
    if key is None:
        if required and infos:
            raise InputError(
                f"evaluation.score: 'success' needs info['is_success'] or info['success'] at each "
                f"episode's end, and '{env_id}' gives neither."
            )
        return []
    values = [info.get(key) or 0 for info in infos]  # some report only when they succeed
    if wrong := [value for value in values if value not in (0, 1)]:
        problem = f"Env '{env_id}': info['{key}'] should be true or false, and is"
        if required:
            raise InputError(f"{problem} {wrong[0]}.")
        warn(f"{problem} something else. So there is no success rate.")
        return []
    return [value == 1 for value in values]


def _info_score(info: Mapping[str, Any], seed: int, env_id: str, key: str) -> float:
    where = f"evaluation.score: at the end of the episode with seed {seed}, '{env_id}' gives"
    if key not in info:
        raise InputError(f"{where} no info['{key}']. {suggest(key, info)}".strip())
    if not isinstance(info[key], float | bool):
        raise InputError(f"{where} info['{key}'] = {info[key]}, which is not a finite number.")
    return info[key]
