"""Record demonstrations, at the levels of quality that a mix asks for."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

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
from .demos_config import DemosConfig, Level
from .rollouts import play
from .views import expert_in, student_view, teaching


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
    space, depth = student_view(pool, pool.observation_space), frame_stack(pool.config)
    stacked = {path: depth > 1 and is_image(leaf) for path, leaf in leaves(space)}

    def kept(observations: Tree) -> dict[TreePath, np.ndarray]:
        """Of stacked images, only the newest frame: a wave of whole stacks takes gigabytes."""
        seen = {path: leaf_at(student_view(pool, observations), path) for path in stacked}
        return {path: v[:, -1].copy() if stacked[path] else v for path, v in seen.items()}

    rows, steps, terminated, last = [], [], {}, {}
    for moment in play(pool, policy, seeds):
        rows.append(moment.episodes)
        result, seen = moment.result, moment.observations
        steps.append((kept(seen), moment.actions, result.rewards, extras(seen)))
        for row in np.flatnonzero(result.ended):
            terminated[moment.episodes[row]] = result.terminated[row]
            last[moment.episodes[row]] = kept(take(result.observations, [row]))
    owner, columns = np.concatenate(rows), concatenate(steps)
    steps.clear()

    def episode(i: int) -> Episode:
        seen, actions, rewards, extra = take(columns, owner == i)
        seen = concatenate([seen, last[i]])
        observations = build_tree(
            space, lambda path: stack_frames(seen[path], depth) if stacked[path] else seen[path]
        )
        ending = "terminated" if terminated[i] else "truncated"
        return Episode(observations, actions, rewards, ending, int(seeds[i]), extra)

    return [episode(i) for i in range(len(seeds))]


class Recorder(Stateful):
    """Records a mix in waves of episodes. Between waves its state can be saved."""

    saved = ("generator", "steps", "episodes")

    def __init__(
        self, pool: EnvPool, teacher: Callable[[Level], Policy], config: DemosConfig, seed: int
    ) -> None:
        self.pool, self.teacher, self.config = pool, teacher, config
        self.generator = np.random.default_rng([seed, reset_seeds.DEMOS.start])
        self.steps = [0] * len(config.mix)
        self.episodes = [0] * len(config.mix)

    @property
    def total(self) -> int:
        return self.config.steps

    @property
    def recorded(self) -> int:
        return sum(self.steps)

    def waves(self) -> Iterator[list[Episode]]:
        shares = sum(level.share for level in self.config.mix)
        for i, level in enumerate(self.config.mix):
            quota = math.ceil(self.config.steps * level.share / shares)
            policy = NoisyPolicy(expert_in(self.pool, self.teacher(level)), level.noise)
            while self.steps[i] < quota:
                wave = []
                for episode in self._record(policy, self._wave_size(i, quota)):
                    if self.steps[i] < quota:
                        wave.append(episode)
                        self.steps[i] += len(episode)
                        self.episodes[i] += 1
                yield wave

    def _wave_size(self, level: int, quota: int) -> int:
        if not self.episodes[level]:
            return 1  # to learn how long episodes are
        mean_length = self.steps[level] / self.episodes[level]
        return min(self.config.num_envs, math.ceil((quota - self.steps[level]) / mean_length))

    def _record(self, policy: NoisyPolicy, count: int) -> list[Episode]:
        noisy = any(level.noise for level in self.config.mix)

        def extras(observations: Tree) -> dict[str, np.ndarray]:
            # Logits and values are small, and recording them always keeps the demos' cache key
            # free of which students there are.
            intended = {"intended_actions": policy.intended_column} if noisy else {}
            return teaching(policy.teacher, observations) | intended

        seeds = self.generator.integers(reset_seeds.DEMOS.start, reset_seeds.DEMOS.stop, count)
        return record(self.pool, policy, seeds.tolist(), extras)


def nearest_snapshot(returns: Sequence[float], best_return: float, checkpoint: float) -> int:
    """Which of the snapshots with these validation returns a level's `checkpoint` means."""
    wanted = min(returns) + checkpoint * (best_return - min(returns))
    return int(np.abs(np.asarray(returns) - wanted).argmin())
