"""The training episodes: the policy acts with noise, and its steps are kept in its own layout."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..base.alignment import align
from ..base.policy import Envs, Tasks
from ..base.spaces import Tree
from ..envs.pool import EnvPool
from ..rollout.adapter import PolicyWrapper
from ..rollout.instructing import instructed
from ..rollout.rollouts import roll_out, successes_in
from ..rollout.tasks import instruction_for
from .residual import Residual
from .transitions import Trajectory

RANDOM_LOGITS = 1e4  # outweighs any gap between logits, but no mask


class Explorer(PolicyWrapper):
    """For episodes that start together. Each has a level of noise, and each chunk one draw."""

    def __init__(self, policy: Residual, noise: float, generator: np.random.Generator) -> None:
        super().__init__(policy, policy.schema)
        self.noise, self.generator = noise, generator
        self.action_codec, self.best_actions = policy.action_codec, policy.best_actions

    def reset(self, envs: Envs = None, seeds: Sequence[int] | None = None) -> None:
        assert envs is None and seeds
        super().reset(envs, seeds)
        self.levels, self.steps = self.generator.uniform(0, self.noise, (len(seeds), 1)), 0

    def act(self, observations: Tree, envs: Envs = None, tasks: Tasks = None) -> Tree:
        return self.best_actions(self.action_outputs(observations, envs, tasks))

    def action_outputs(self, observations: Tree, envs: Envs, tasks: Tasks) -> Tensor:
        if self.steps % self.policy.actor.steps == 0:
            self.draws = self._draw()
        self.steps += 1
        return self.policy.action_outputs(observations, envs, tasks) + self.draws[envs]

    def _draw(self) -> Tensor:  # [episodes, size]
        unit, logits = self.policy.actor.unit, self.action_codec.logits
        noise = self.action_codec.noise(self.generator, len(self.levels))
        is_random = self.generator.random(self.levels.shape) < self.levels / 2
        noise[:, :logits] *= RANDOM_LOGITS * is_random
        noise[:, logits:] *= self.levels
        return unit * unit.new_tensor(noise)


class Attempt(NamedTuple):
    """One training episode."""

    trajectory: Trajectory
    successes: np.ndarray  # [T] bool
    ended: bool  # False if it was cut short


def explore(
    pool: EnvPool, explorer: Explorer, instructions: Sequence[str], seeds: list[int], longest: int
) -> list[Attempt]:
    """An episode for each seed, of at most `longest` steps."""
    policy, steps = explorer.policy, []
    rollout = roll_out(pool, instructed(pool, explorer, instructions), seeds)
    alignment = align(pool.schema, policy.schema, ("the env", "the policy"))
    sentences = [instruction_for(seed, instructions) or "" for seed in seeds]

    def pack(observations: Tree, episodes: list[int]) -> np.ndarray:
        tasks = [sentences[i] for i in episodes] if instructions else None
        return policy.pack(alignment.observations(observations), tasks)

    first = np.empty(0)
    for step in islice(rollout, longest):
        result = step.result
        first = first if steps else pack(step.observations, step.episodes)
        successes = successes_in(result.infos, pool.config.id, required=False)
        steps.append(
            (
                step.episodes,
                pack(result.observations, step.episodes),
                policy.action_codec.flatten(alignment.actions(step.actions)),
                result.rewards,
                successes or np.zeros(len(step.episodes), bool),
                result.terminated,
                result.ended,
            )
        )
    owners, *columns = map(np.concatenate, zip(*steps, strict=True))
    attempts = []
    for i in range(len(seeds)):
        rows, actions, rewards, successes, terminated, ended = (c[owners == i] for c in columns)
        observations = np.concatenate([first[i : i + 1], rows])
        trajectory = Trajectory(observations, actions, rewards, bool(terminated[-1]))
        attempts.append(Attempt(trajectory, successes, bool(ended[-1])))
    return attempts
