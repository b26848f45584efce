"""What DQN and SAC share: warm up, then a round of updates every so many steps."""

import math
from typing import Any, Generic, TypeVar

import numpy as np

from ..base.spaces import is_image
from ..base.state import Stateful
from ..data.frame_replay import FrameReplay
from ..data.hindsight import HindsightReplay
from ..data.learner import Metrics, Task
from ..data.replay import Replay, ReplayBatch, Transitions
from ..envs.goals import Goals
from ..nets.moments import Moments
from .replay_config import ReplayConfig

MAX_WARMUP_STEPS = 5_000
FITTED_VALUES = 2**18  # observed numbers, at each `normalize_every`
C = TypeVar("C", bound=ReplayConfig)


def make_replay(config: ReplayConfig, task: Task) -> Replay:
    shared = min(config.replay_size, config.max_steps + config.num_envs), config.num_envs
    if config.her:
        assert task.env
        return HindsightReplay(*shared, config.gamma, config.her, Goals(task.env))
    if task.frame_stack > 1 and is_image(task.observation_space):
        return FrameReplay(*shared, config.gamma, config.n_step, task.frame_stack)
    return Replay(*shared, config.gamma, config.n_step)


class ReplayLearner(Stateful, Generic[C]):
    saved = ("replay", "generator", "held", "held_for", "next_round", "episodes", "updates")

    def __init__(self, config: C, task: Task, networks: list[Any]) -> None:
        """`networks` start with the policy. Each has an `encoder`, and may have a `value_scale`."""
        self.config, self.device, self.networks = config, task.device, networks
        self.replay = make_replay(config, task)
        self.replay.reward_offset = config.reward_offset
        self.generator = np.random.default_rng(task.seed)
        self.held, self.held_for = np.zeros(()), np.zeros(config.num_envs, np.int64)
        warmup = config.warmup_steps
        if warmup is None:
            warmup = min(config.max_steps // 10, MAX_WARMUP_STEPS)
        self.next_round = max(warmup, config.batch_size)
        self.episodes = 0  # those that no round has been run for yet
        self.updates = 0

    @property
    def lr(self) -> float:
        config = self.config
        done = max(0, self.replay.added - config.num_envs) / config.max_steps
        return config.lr * max(0, 1 - done) if config.anneal else config.lr

    def hold(self, random: np.ndarray, longest: int, envs: np.ndarray | bool = True) -> np.ndarray:
        """Actions [N, ...] for those `envs` [N]. Each takes from `random` as its last expires."""
        expired = (self.held_for == 0) & envs
        # Log-uniform, as the env's time scale is unknown.
        lengths = (longest + 1) ** self.generator.random(len(random))
        self.held_for = np.where(expired, lengths.astype(np.int64), self.held_for) - envs
        self.held = np.where(expired, random.T, self.held.T).T.astype(random.dtype, order="C")
        return self.held

    def update(self, batch: ReplayBatch) -> Metrics:
        raise NotImplementedError

    def learn(self, transitions: Transitions) -> Metrics:
        config, metrics = self.config, {}
        self.replay.store(transitions)
        every = config.normalize_every
        if every and self.updates and self.replay.added % every < config.num_envs:
            self._refit_encoders()
        for _ in range(self._rounds_due(transitions)):
            if self.updates == 0 and config.normalize:
                self._fit_encoders(self.replay.draw(self.generator, 1000))
            if self.updates == 0 and config.scale_values:
                self.fit_value_scale()
            for batch in self.replay.sample(
                self.generator, config.updates_per_round, config.batch_size, self.device
            ):
                self.updates += 1
                metrics = self.update(batch)
        return metrics

    def _rounds_due(self, transitions: Transitions) -> int:
        config, overdue = self.config, self.replay.added - self.next_round
        if overdue < 0:
            return 0
        if config.episodes_per_round:  # `next_round` stays at the warm-up's end
            ended = self.episodes + int(transitions.ended.sum())
            rounds, self.episodes = divmod(ended, config.episodes_per_round)
            return rounds
        rounds = overdue // config.steps_per_round + 1
        self.next_round += rounds * config.steps_per_round
        return rounds

    def _refit_encoders(self) -> None:
        """On many rows, as the values that are learned follow only a slow change of scale."""
        replay = self.replay
        count = max(1000, FITTED_VALUES // self.networks[0].packer.size)
        rows = np.arange(replay.added - len(replay), replay.added)
        self._fit_encoders(rows[:: max(1, len(rows) // count)])

    def _fit_encoders(self, rows: np.ndarray) -> None:
        moments = Moments().add(self.replay.gather(rows, self.generator)[0])
        for network in self.networks:
            network.encoder.fit(moments, prefer_bounds=True)

    def fit_value_scale(self) -> float:
        rewards = self.replay.columns["rewards"][: len(self.replay)].astype(np.float64)
        rewards += self.config.reward_offset
        scale = math.sqrt(np.square(rewards).mean() / max(1 - self.config.gamma, 0.001))
        if np.count_nonzero(rewards) < len(rewards) / 2:  # it may have missed the real prize
            scale = max(scale, 1.0)
        for network in self.networks:
            if hasattr(network, "value_scale"):
                network.value_scale.fill_(scale)
        return scale
