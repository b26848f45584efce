"""Demos from the expert's own training episodes, which are replayed from their seeds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..base.episode import Episode
from ..base.errors import InputError, StageError
from ..base.packing import Packer
from ..base.policy import Envs
from ..base.spaces import Tree
from ..base.state import Stateful
from ..envs.pool import EnvPool
from .demos import Progress, record


class OpenLoopPolicy:
    """Takes given actions: `episodes[i]` is env i's, packed."""

    def __init__(self, pool: EnvPool, episodes: Sequence[np.ndarray]) -> None:
        self.observation_space, self.action_space = pool.observation_space, pool.action_space
        self._env_id, self._episodes, self._step = pool.config.id, episodes, 0
        self._packer = Packer(pool.action_space)

    def reset(self, envs: Envs = None, seeds: Sequence[int] | None = None) -> None:
        self._step = 0

    def act(self, observations: Tree, envs: Envs = None) -> Tree:
        episodes = [self._episodes[env] for env in envs or ()]
        if any(len(episode) <= self._step for episode in episodes):
            raise _did_not_repeat(self._env_id, f"one goes on after its {self._step:,} steps")
        rows = np.stack([episode[self._step] for episode in episodes])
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
            raise _did_not_repeat(
                self.pool.config.id,
                f"the one with seed {episode.seed} had a return of {old_return:g} in {length:,} "
                f"steps, and now has {new_return:g} in {len(episode):,}",
            )


def _did_not_repeat(env_id: str, how: str) -> StageError:
    return StageError(
        f"demos.replay needs an env that repeats its episodes from their seeds and actions, and "
        f"'{env_id}' does not: {how}. Have it draw from self.np_random, or record a `mix` of "
        "checkpoints."
    )
