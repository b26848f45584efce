"""Turn the steps of a rollout into episodes, as students see them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..base.episode import Ending, Episode, stack_frames
from ..base.spaces import Tree, TreePath, build_tree, concatenate, is_image, leaf_at, leaves, take
from ..envs.making import frame_stack
from ..envs.pool import EnvPool
from .adapter import view
from .rollouts import RolloutStep, successes_in


class EpisodeCollector:
    """For one call of `roll_out`, with these seeds."""

    def __init__(self, pool: EnvPool, seeds: Sequence[int]) -> None:
        self.pool, self.seeds = pool, [int(seed) for seed in seeds]
        self.space = view(pool, pool.observation_space, pool.config.student_keys)
        # Of stacked images only the newest frame is kept, as whole stacks take gigabytes.
        self.depth = frame_stack(pool.config)
        self.stacked = {p for p, leaf in leaves(self.space) if is_image(leaf) and self.depth > 1}
        self.owners: list[int] = []  # each row's episode
        self.steps: list[Tree] = []
        self.last_observations: dict[int, Tree] = {}
        self.endings: dict[int, Ending] = {}
        self.infos: list[Mapping[str, Any]] = [{}] * len(seeds)

    def add(self, step: RolloutStep, extras: Mapping[str, np.ndarray]) -> None:
        result, frames = step.result, self._newest_frames(step.observations)
        self.owners += step.episodes
        self.steps.append((frames, step.actions, result.rewards, extras))
        for row in np.flatnonzero(result.ended).tolist():
            i = step.episodes[row]
            self.last_observations[i] = self._newest_frames(take(result.observations, [row]))
            self.endings[i] = "terminated" if result.terminated[row] else "truncated"
            self.infos[i] = result.infos[row]

    def episodes(self) -> list[Episode]:
        """Once all have ended. In the order of the seeds."""
        owners, columns, episodes = np.array(self.owners), concatenate(self.steps), []
        self.steps.clear()
        successes = successes_in(self.infos, self.pool.config.id, required=False)
        for i, seed in enumerate(self.seeds):
            frames, actions, rewards, extras = take(columns, owners == i)
            frames = concatenate([frames, self.last_observations[i]])
            stacks = self._change_stacks(frames, lambda frames: stack_frames(frames, self.depth))
            success = successes[i] if successes else None
            episodes.append(
                Episode(stacks, actions, rewards, self.endings[i], seed, extras, success=success)
            )
        return episodes

    def _newest_frames(self, observations: Tree) -> Tree:
        seen = view(self.pool, observations, self.pool.config.student_keys)
        return self._change_stacks(seen, lambda stacks: stacks[:, -1].copy())

    def _change_stacks(self, tree: Tree, change: Callable[[np.ndarray], np.ndarray]) -> Tree:
        def part(path: TreePath) -> np.ndarray:
            return change(leaf_at(tree, path)) if path in self.stacked else leaf_at(tree, path)

        return build_tree(self.space, part) if self.stacked else tree
