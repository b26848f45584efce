"""Record demonstrations, at the levels of quality that a mix asks for."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from ..base import seeds as reset_seeds
from ..base.actions import ActionRules
from ..base.episode import Episode, stack_frames
from ..base.packing import Packer
from ..base.policy import Envs, EpisodeGenerators, Policy, masks_in
from ..base.spaces import (
    Tree,
    TreePath,
    build_tree,
    concatenate,
    is_image,
    leaf_at,
    leaves,
    stack,
    take,
)
from ..base.state import Stateful
from ..envs.making import frame_stack
from ..envs.pool import EnvPool
from .adapter import adapt, expert_outputs, view
from .demos_config import DemosConfig, Level
from .rollouts import play
from .workers import RolloutWorkers


class NoisyPolicy:
    """Plays a teacher's actions with noise, and remembers what the teacher intended."""

    def __init__(self, teacher: Policy, noise: float) -> None:
        self.teacher, self.noise = teacher, noise
        self.observation_space, self.action_space = teacher.observation_space, teacher.action_space
        self.intended: Tree = np.empty(0)
        self._generators = EpisodeGenerators(stream=2)
        self._rules, self._packer = ActionRules(self.action_space), Packer(self.action_space)

    @property
    def intended_column(self) -> np.ndarray:
        """Dict and Tuple actions are stored flat, as a further column is one array."""
        is_tree = isinstance(self.intended, dict | tuple)
        return self._packer.pack(self.intended) if is_tree else self.intended

    def reset(self, envs: Envs = None, seeds: Sequence[int] | None = None) -> None:
        self.teacher.reset(envs, seeds)
        self._generators.reset(envs, seeds)

    def act(self, observations: Tree, envs: Envs = None) -> Tree:
        self.intended = self.teacher.act(observations, envs)
        if not self.noise:
            return self.intended
        masks = masks_in(observations, self.observation_space)
        return stack(
            [
                self._rules.noisy(take(self.intended, row), self.noise, generator, masks[row])
                for row, generator in enumerate(self._generators.of(envs, len(masks)))
            ]
        )

    def observe(self, actions: Tree, rewards: np.ndarray, envs: Envs = None) -> None:
        self.teacher.observe(actions, rewards, envs)


def record(
    pool: EnvPool,
    policy: Policy,
    seeds: Sequence[int],
    extras: Callable[[Tree], dict[str, np.ndarray]] = lambda observations: {},
) -> list[Episode]:
    """One episode for each seed. `extras` gives further columns for the step just taken."""
    return [with_stacks(pool, e) for e in record_frames(pool, policy, seeds, extras)]


def record_frames(
    pool: EnvPool,
    policy: Policy,
    seeds: Sequence[int],
    extras: Callable[[Tree], dict[str, np.ndarray]] = lambda observations: {},
    progress: Callable[[int], None] = lambda steps: None,
) -> list[Episode]:
    """Of stacked images, it keeps only the newest frame: a wave of whole stacks takes gigabytes."""
    space, stacked = _stacked_parts(pool)

    def kept(observations: Tree) -> Tree:
        seen = view(pool, observations, pool.config.student_keys)
        return build_tree(
            space, lambda p: leaf_at(seen, p)[:, -1].copy() if p in stacked else leaf_at(seen, p)
        )

    rows, steps, terminated, last, count = [], [], {}, {}, 0
    for step in play(pool, policy, seeds):
        rows.append(step.episodes)
        result, seen = step.result, step.observations
        steps.append((kept(seen), step.actions, result.rewards, extras(seen)))
        for row in np.flatnonzero(result.ended):
            terminated[step.episodes[row]] = result.terminated[row]
            last[step.episodes[row]] = kept(take(result.observations, [row]))
        progress(count := count + len(step.episodes))
    owner, columns = np.concatenate(rows), concatenate(steps)
    steps.clear()

    def episode(i: int) -> Episode:
        seen, actions, rewards, extra = take(columns, owner == i)
        ending = "terminated" if terminated[i] else "truncated"
        return Episode(concatenate([seen, last[i]]), actions, rewards, ending, int(seeds[i]), extra)

    return [episode(i) for i in range(len(seeds))]


def with_stacks(pool: EnvPool, episode: Episode) -> Episode:
    """An episode of `record_frames`, as the env showed it."""
    (space, stacked), depth = _stacked_parts(pool), frame_stack(pool.config)

    def part(path: TreePath) -> np.ndarray:
        frames = leaf_at(episode.observations, path)
        return stack_frames(frames, depth) if path in stacked else frames

    return replace(episode, observations=build_tree(space, part)) if stacked else episode


def _stacked_parts(pool: EnvPool) -> tuple[Space, set[TreePath]]:
    """What demos record, and the stacked images in it."""
    space = view(pool, pool.observation_space, pool.config.student_keys)
    images = {path for path, leaf in leaves(space) if is_image(leaf)}
    return space, images if images and frame_stack(pool.config) > 1 else set()


class EpisodeBatch(NamedTuple):
    level: int
    seeds: list[int]


class LevelPlayer:
    """Plays a wave with its level's teacher."""

    def __init__(self, teacher: Callable[[Level], Policy], mix: Sequence[Level]) -> None:
        self.teacher, self.mix = teacher, mix
        self._loaded: dict[int, NoisyPolicy] = {}  # the latest level's

    def __reduce__(self) -> tuple[Any, ...]:
        return LevelPlayer, (self.teacher, self.mix)

    def __call__(
        self, pool: EnvPool, wave: EpisodeBatch, progress: Callable[[int], None]
    ) -> list[Episode]:
        if wave.level not in self._loaded:
            level = self.mix[wave.level]
            teacher = adapt(pool, self.teacher(level), pool.config.expert_observe)
            self._loaded = {wave.level: NoisyPolicy(teacher, level.noise)}
        policy, noisy = self._loaded[wave.level], any(level.noise for level in self.mix)

        def extras(observations: Tree) -> dict[str, np.ndarray]:
            # Logits and values are small, and recording them always keeps the demos' cache key
            # free of which students there are.
            intended = {"intended_actions": policy.intended_column} if noisy else {}
            return expert_outputs(policy.teacher, observations) | intended

        return record_frames(pool, policy, wave.seeds, extras, progress)


class Recorder(Stateful):
    """Records a mix in waves of episodes. Between waves its state can be saved."""

    saved = ("generator", "steps", "episodes")

    def __init__(
        self, pool: EnvPool, teacher: Callable[[Level], Policy], config: DemosConfig, seed: int
    ) -> None:
        self.pool, self.config, self.player = pool, config, LevelPlayer(teacher, config.mix)
        self.generator = np.random.default_rng([seed, reset_seeds.DEMOS.start])
        self.steps = [0] * len(config.mix)
        self.episodes = [0] * len(config.mix)

    @property
    def total(self) -> int:
        return self.config.steps

    @property
    def recorded(self) -> int:
        return sum(self.steps)

    def waves(
        self,
        workers: RolloutWorkers | None = None,
        progress: Callable[[int], None] = lambda steps: None,
    ) -> Iterator[list[Episode]]:
        """`progress` is told the steps of the wave that is being played."""
        workers = workers or RolloutWorkers(self.pool, self.player)
        shares, most = sum(level.share for level in self.config.mix), self.config.num_envs
        for i, level in enumerate(self.config.mix):
            quota = math.ceil(self.config.steps * level.share / shares)
            while (missing := quota - self.steps[i]) > 0:
                # The first episode is played alone, to learn how long they are.
                mean_length = self.steps[i] / self.episodes[i] if self.episodes[i] else missing
                wanted = math.ceil(missing / mean_length)
                wave = _draw(self.generator, i, min(most, wanted))
                left, generator = max(0, wanted // most - 1), copy.deepcopy(self.generator)
                coming = (_draw(generator, i, most) for _ in range(left))
                kept = []
                for episode in workers.play(
                    wave, coming, left, lambda n: progress(min(n, missing))
                ):
                    if self.steps[i] < quota:
                        kept.append(with_stacks(self.pool, episode))
                        self.steps[i] += len(episode)
                        self.episodes[i] += 1
                yield kept


def _draw(generator: np.random.Generator, level: int, count: int) -> EpisodeBatch:
    seeds = generator.integers(reset_seeds.DEMOS.start, reset_seeds.DEMOS.stop, count)
    return EpisodeBatch(level, seeds.tolist())


def nearest_snapshot(returns: Sequence[float], best_return: float, checkpoint: float) -> int:
    """Which of the snapshots with these validation returns a level's `checkpoint` means."""
    wanted = min(returns) + checkpoint * (best_return - min(returns))
    return int(np.abs(np.asarray(returns) - wanted).argmin())
