"""Demos from the expert's own training episodes, which are played again from their seeds."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ..base.episode import Episode
from ..base.errors import InputError, StageError
from ..base.packing import Packer
from ..base.policy import Envs
from ..base.spaces import Tree
from ..base.state import Stateful
from ..envs.pool import EnvPool
from .demos import record_frames, with_stacks
from .workers import RolloutWorkers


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


class ReplayPlayer:
    """Plays a range of the episodes again, and checks that they go as they went.

    `played` has `seeds`, `lengths` and `returns` [E], and the packed `actions` of all their steps.
    """

    def __init__(self, played: Mapping[str, np.ndarray]) -> None:
        self.played = played
        self.offsets = np.concatenate([[0], np.cumsum(played["lengths"], dtype=np.int64)])

    def __call__(
        self, pool: EnvPool, numbers: range, progress: Callable[[int], None]
    ) -> list[Episode]:
        played, offsets = self.played, self.offsets
        script = Script(pool, [played["actions"][offsets[i] : offsets[i + 1]] for i in numbers])
        wave = record_frames(pool, script, played["seeds"][numbers].tolist(), progress=progress)
        for i, episode in zip(numbers, wave, strict=True):
            length, paid, now = played["lengths"][i], played["returns"][i], episode.total_reward
            if len(episode) != length or not np.isclose(now or 0.0, paid, rtol=1e-6, atol=1e-6):
                raise _did_not_repeat(
                    pool.config.id,
                    f"the one with seed {episode.seed} paid {paid:g} in {length:,} steps, and now "
                    f"pays {now:g} in {len(episode):,}",
                )
        return wave


class Replayer(Stateful):
    """Records in waves of episodes, as a Recorder does. With `steps`, only the first episodes."""

    saved = ("episodes",)

    def __init__(
        self, pool: EnvPool, played: Mapping[str, np.ndarray], steps: int | None, num_envs: int
    ) -> None:
        if not played:
            raise InputError(
                "demos.replay: the expert finished no episode while it trained. Raise "
                "expert.max_steps, or lower expert.num_envs."
            )
        self.pool, self.player, self.num_envs = pool, ReplayPlayer(played), num_envs
        self.count = int((self.player.offsets[:-1] < (steps or np.inf)).sum())
        self.total = int(self.player.offsets[self.count])
        self.episodes = 0

    @property
    def recorded(self) -> int:
        return int(self.player.offsets[self.episodes])

    def waves(
        self,
        workers: RolloutWorkers | None = None,
        progress: Callable[[int], None] = lambda steps: None,
    ) -> Iterator[list[Episode]]:
        workers, numbers = (
            workers or RolloutWorkers(self.pool, self.player),
            range(self.episodes, self.count),
        )
        waves = deque(numbers[i : i + self.num_envs] for i in range(0, len(numbers), self.num_envs))
        while waves:
            wave = waves.popleft()
            episodes = workers.play(wave, waves, len(waves), progress)
            self.episodes = wave.stop
            yield [with_stacks(self.pool, episode) for episode in episodes]


def _did_not_repeat(env_id: str, how: str) -> StageError:
    return StageError(
        f"demos.replay needs an env that repeats its episodes from their seeds and actions, and "
        f"'{env_id}' does not: {how}. Have it draw from self.np_random, or record a `mix` of "
        "checkpoints."
    )
