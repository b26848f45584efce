"""Demos from the expert's own training episodes, which are played again from their seeds."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..base.episode import Episode
from ..base.errors import InputError, StageError
from ..base.packing import Packer
from ..base.policy import Envs
from ..base.spaces import Tree
from ..base.state import Stateful
from ..envs.pool import EnvPool
from .demos import record


class Script:
    """A policy that plays given actions: `episodes[i]` is env i's, packed."""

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
    """Records in waves of episodes, as a Recorder does. With `steps`, only the first episodes.

    `played` has `seeds`, `lengths` and `returns` [E], and the packed `actions` of all their steps.
    """

    saved = ("episodes",)

    def __init__(
        self, pool: EnvPool, played: Mapping[str, np.ndarray], steps: int | None, num_envs: int
    ) -> None:
        self.pool, self.played, self.num_envs = pool, played, num_envs
        self.offsets = np.concatenate([[0], np.cumsum(played["lengths"], dtype=np.int64)])
        if len(self.offsets) == 1:
            raise InputError("demos.replay: the expert finished no episode while it trained.")
        self.count = int((self.offsets[:-1] < (steps or np.inf)).sum())
        self.total = int(self.offsets[self.count])
        self.episodes = 0

    @property
    def recorded(self) -> int:
        return int(self.offsets[self.episodes])

    def waves(self) -> Iterator[list[Episode]]:
        played, offsets = self.played, self.offsets
        while numbers := range(self.episodes, min(self.episodes + self.num_envs, self.count)):
            script = Script(
                self.pool, [played["actions"][slice(*offsets[i : i + 2])] for i in numbers]
            )
            wave = record(self.pool, script, played["seeds"][numbers].tolist())
            for i, episode in zip(numbers, wave, strict=True):
                self._check(episode, played["lengths"][i], played["returns"][i])
            self.episodes = numbers.stop
            yield wave

    def _check(self, episode: Episode, length: int, paid: float) -> None:
        now = episode.total_reward or 0.0
        if len(episode) != length or not np.isclose(now, paid, rtol=1e-6, atol=1e-6):
            raise _did_not_repeat(
                self.pool.config.id,
                f"the one with seed {episode.seed} paid {paid:g} in {length:,} steps, and now "
                f"pays {now:g} in {len(episode):,}",
            )


def _did_not_repeat(env_id: str, how: str) -> StageError:
    return StageError(
        f"demos.replay needs an env that repeats its episodes from their seeds and actions, and "
        f"'{env_id}' does not: {how}. Have it draw from self.np_random, or record a `mix` of "
        "checkpoints."
    )
