"""Record demonstrations, at the levels of quality that a mix asks for."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..base import seeds as reset_seeds
from ..base.actions import ActionRules
from ..base.episode import Episode
from ..base.errors import InputError, StageError
from ..base.packing import Packer
from ..base.policy import Envs, EpisodeGenerators, Policy, Tasks, masks_in
from ..base.schema import Schema
from ..base.spaces import Tree, stack, take
from ..base.state import Stateful
from ..envs.pool import EnvPool
from .adapter import PolicyWrapper
from .collecting import EpisodeCollector
from .demos_config import DemosConfig, Level
from .instructing import instructed
from .rollouts import roll_out
from .tasks import instruction_for

# With `successful`, recording stops after so many episodes if too few of them succeeded.
PATIENCE_EPISODES = 100
LEAST_SUCCESS_RATE = 0.02

Progress = Callable[[int], None]  # of the steps taken so far in a batch of episodes


def record(
    pool: EnvPool,
    policy: Policy,
    seeds: Sequence[int],
    extras: Callable[[Tree], dict[str, np.ndarray]] = lambda observations: {},
    progress: Progress = lambda steps: None,
) -> list[Episode]:
    """One episode for each seed, as students see it. `extras` gives a step's further columns."""
    collector, count = EpisodeCollector(pool, seeds), 0
    for step in roll_out(pool, policy, seeds):
        collector.add(step, extras(step.observations))
        count += len(step.episodes)
        progress(count)
    return collector.episodes()


class NoisyPolicy(PolicyWrapper):
    """Adds noise to a policy's actions, and remembers what the policy intended."""

    def __init__(self, policy: Policy, schema: Schema, noise: float) -> None:
        super().__init__(policy, schema)
        self.noise, self._generators = noise, EpisodeGenerators(stream=2)
        self._rules, self._packer = ActionRules(self.action_space), Packer(self.action_space)
        self._intended: Tree = np.empty(0)

    @property
    def intended_actions(self) -> np.ndarray:
        """Dict and Tuple actions are stored flat, as a further column is one array."""
        is_tree = isinstance(self._intended, dict | tuple)
        return self._packer.pack(self._intended) if is_tree else self._intended

    def reset(self, envs: Envs = None, seeds: Sequence[int] | None = None) -> None:
        self.policy.reset(envs, seeds)
        self._generators.reset(envs, seeds)

    def act(self, observations: Tree, envs: Envs = None, tasks: Tasks = None) -> Tree:
        self._intended = super().act(observations, envs, tasks)
        if not self.noise:
            return self._intended
        masks = masks_in(observations, self.observation_space)
        return stack(
            [
                self._rules.noisy(take(self._intended, row), self.noise, generator, masks[row])
                for row, generator in enumerate(self._generators.of(envs, len(masks)))
            ]
        )


class Recorder(Stateful):
    """Records a mix in batches of episodes. Between batches its state can be saved."""

    saved = ("generator", "steps", "episodes", "attempts", "reports_success")

    def __init__(
        self,
        pool: EnvPool,
        load_policy: Callable[[Level], Policy],
        config: DemosConfig,
        seed: int,
        source: str = "policy",
        instructions: Sequence[str] = (),  # for a policy that is told what to do
    ) -> None:
        self.instructions = instructions
        self.pool, self.load_policy, self.config, self.source = pool, load_policy, config, source
        self.generator = np.random.default_rng([seed, reset_seeds.DEMOS.start])
        # For each level: the steps and episodes that were kept, and all the episodes that were run.
        self.steps, self.episodes, self.attempts = ([0] * len(config.mix) for _ in range(3))
        self.reports_success = False

    @property
    def recorded(self) -> int:
        return sum(self.steps)

    @property
    def total(self) -> int:
        """In steps. With `episodes` it is an estimate, and 0 at first."""
        if self.config.episodes is None:
            return self.config.steps
        return self.recorded * self.config.episodes // max(1, sum(self.episodes))

    def batches(self, progress: Progress = lambda steps: None) -> Iterator[list[Episode]]:
        config, pool, keys = self.config, self.pool, self.pool.config.expert_observe
        counts = self.episodes if config.episodes else self.steps
        for i, (level, quota) in enumerate(zip(config.mix, config.quotas(), strict=True)):
            policy = instructed(pool, self.load_policy(level), self.instructions, keys)
            policy = NoisyPolicy(policy, pool.schema, level.noise)
            source = ", ".join([self.source, *level.changes()])
            while counts[i] < quota:
                size, kept = self._batch_size(quota - counts[i], counts[i], self.attempts[i]), []
                for episode in self._record(policy, size, progress):
                    self.attempts[i] += 1
                    if counts[i] < quota and (episode.success or not config.successful):
                        kept.append(replace(episode, source=source))
                        self.steps[i] += len(episode)
                        self.episodes[i] += 1
                if config.successful and counts[i] < quota:
                    self._check_success_rate(self.episodes[i], self.attempts[i], source)
                yield kept

    def _batch_size(self, missing: int, count: int, attempts: int) -> int:
        """As many episodes as should fill the quota, by what each has added to it so far."""
        if not attempts:  # the length of an episode is learned from one alone
            return min(missing, self.config.num_envs) if self.config.episodes else 1
        wanted = math.ceil(missing / (count / attempts)) if count else self.config.num_envs
        return min(wanted, self.config.num_envs)

    def _record(self, policy: NoisyPolicy, count: int, progress: Progress) -> list[Episode]:
        noisy = any(level.noise for level in self.config.mix)

        def extras(observations: Tree) -> dict[str, np.ndarray]:
            # Logits and values are small, and recording them always keeps the demos' cache key
            # free of which students there are.
            intended = {"intended_actions": policy.intended_actions} if noisy else {}
            return policy.teach(observations) | intended

        seeds = self._seeds(count)
        episodes = record(self.pool, policy, seeds, extras, progress)
        if self.instructions:
            sentences = (instruction_for(seed, self.instructions) for seed in seeds)
            episodes = [replace(e, task=task) for e, task in zip(episodes, sentences, strict=True)]
        self.reports_success |= episodes[0].success is not None
        if self.reports_success:  # some envs report it only when they succeed
            return [replace(episode, success=bool(episode.success)) for episode in episodes]
        return episodes

    def _seeds(self, count: int) -> list[int]:
        """Random ones, moved so that the episodes that are kept take the instructions in turn."""
        wordings, allowed = len(self.instructions) or 1, reset_seeds.DEMOS
        seeds = self.generator.integers(allowed.start, allowed.stop + 1 - wordings, count)
        turns = sum(self.episodes) + np.arange(count)
        return (seeds + (turns - seeds) % wordings).tolist()

    def _check_success_rate(self, successes: int, attempts: int, source: str) -> None:
        if attempts >= PATIENCE_EPISODES // 5 and not self.reports_success:
            raise InputError(
                f"successful = true needs info['is_success'] or info['success'] at an episode's "
                f"end, and '{self.pool.config.id}' gave neither in {attempts} episodes."
            )
        if attempts >= PATIENCE_EPISODES and successes < LEAST_SUCCESS_RATE * attempts:
            raise StageError(
                f"Only {successes} of {attempts} episodes succeeded ({source}). Record from a "
                "better policy or with less noise, or leave out successful = true."
            )


def nearest_snapshot(returns: Sequence[float], best_return: float, checkpoint: float) -> int:
    """Which of the snapshots with these validation returns a level's `checkpoint` means."""
    wanted = min(returns) + checkpoint * (best_return - min(returns))
    return int(np.abs(np.asarray(returns) - wanted).argmin())
