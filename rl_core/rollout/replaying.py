"""Demos from the expert's own training episodes, which are replayed from their seeds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..base.episode import Episode
from ..base.errors import InputError, StageError
from ..base.packing import Packer
from ..base.policy import Envs, Tasks
from ..base.spaces import Tree
from ..base.state import Stateful
from ..envs.pool import EnvPool
from .demos import Progress, record


class OpenLoopPolicy:
    """Takes given actions: `episodes[i]` is env i's, packed."""

    def __init__(self, pool: EnvPool, episodes: Sequence[np.ndarray]) -> None:
        self.observation_space, self.action_space = pool.observation_space, pool.action_space
        self._episodes, self._step = episodes, 0
        self._packer = Packer(pool.action_space)

    def reset(self, envs: Envs = None, seeds: Sequence[int] | None = None) -> None:
        self._step = 0

    def act(self, observations: Tree, envs: Envs = None, tasks: Tasks = None) -> Tree:
        episodes = [self._episodes[env] for env in envs or ()]
        # An episode that goes on too long gets its last action again, and is refused at its end.
        rows = np.stack([episode[min(self._step, len(episode) - 1)] for episode in episodes])
        self._step += 1
        return self._packer.unpack(rows, typed=True)

    def observe(self, actions: Tree, rewards: np.ndarray, envs: Envs = None) -> None:
        pass


class Replayer(Stateful):
    """Records in batches, as a Recorder does. With `steps` or `episodes`, only the first episodes.

    `history` has `seeds`, `lengths` and `returns` [E], and the packed `actions` of all their steps.
    """

    saved = ("episodes",)

    def __init__(
        self,
        pool: EnvPool,
        history: Mapping[str, np.ndarray],
        num_envs: int,
        steps: int | None = None,
        episodes: int | None = None,
        source: str | None = None,
    ) -> None:
        if not history:
            raise InputError(
                "demos.replay: the expert finished no episode while it trained. Raise "
                "expert.max_steps, or lower expert.num_envs."
            )
        self.pool, self.history, self.num_envs, self.source = pool, history, num_envs, source
        self.offsets = np.concatenate([[0], np.cumsum(history["lengths"], dtype=np.int64)])
        starts = self.offsets[:-1]
        self.count = len(starts[:episodes] if episodes else starts[starts < (steps or np.inf)])
        self.total = int(self.offsets[self.count])
        self.episodes = 0

    @property
    def recorded(self) -> int:
        return int(self.offsets[self.episodes])

    def batches(self, progress: Progress = lambda steps: None) -> Iterator[list[Episode]]:
        history, offsets = self.history, self.offsets
        while numbers := range(self.episodes, min(self.episodes + self.num_envs, self.count)):
            actions = [history["actions"][offsets[i] : offsets[i + 1]] for i in numbers]
            policy, seeds = OpenLoopPolicy(self.pool, actions), history["seeds"][numbers].tolist()
            episodes = record(self.pool, policy, seeds, progress=progress)
            for i, episode in zip(numbers, episodes, strict=True):
                self._check(episode, history["lengths"][i], history["returns"][i])
            self.episodes = numbers.stop
            yield [replace(episode, source=self.source) for episode in episodes]

    def _check(self, episode: Episode, length: int, old_return: float) -> None:
        new_return = episode.total_reward or 0.0
        if len(episode) != length or not np.isclose(new_return, old_return, rtol=1e-6, atol=1e-6):
            raise StageError(
                "demos.replay needs an env that repeats its episodes from their seeds and actions. "
                f"In '{self.pool.config.id}', the one with seed {episode.seed} had a return of "
                f"{old_return:g} in {length:,} steps, and now has {new_return:g} in "
                f"{len(episode):,}. Draw from self.np_random, or record a `mix` of checkpoints."
            )
