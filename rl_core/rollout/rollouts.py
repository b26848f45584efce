"""Roll out a policy for whole episodes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..base.errors import StageError
from ..base.policy import Policy
from ..base.spaces import Tree, leaf_at, leaves, take
from ..envs.pool import EnvPool, Step
from .adapter import adapt
from .measures import final_values, successes_in


@dataclass(frozen=True)
class RolloutStep:
    """One step of the episodes that are still running."""

    episodes: list[int]  # each row's position in `seeds`
    observations: Tree
    actions: Tree
    result: Step


def roll_out(pool: EnvPool, policy: Policy, seeds: Sequence[int]) -> Iterator[RolloutStep]:
    """Run one episode for each seed, side by side, each to its end."""
    running, policy = list(range(len(seeds))), adapt(pool, policy)
    floats = [path for path, leaf in leaves(pool.action_space) if np.dtype(leaf.dtype).kind == "f"]
    observations = pool.reset(running, seeds)
    policy.reset(None, seeds)
    while running:
        actions = policy.act(observations, running)
        if not all(np.isfinite(leaf_at(actions, path)).all() for path in floats):
            raise StageError("The policy chose a NaN action. If it was training, it diverged.")
        result = pool.step(running, actions)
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
        scores = final_values(last_infos, seeds, env_id, score.removeprefix("info."))
    return Outcomes(returns.tolist(), lengths.tolist(), successes, list(map(float, scores)))
