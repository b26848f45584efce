"""The rhythm that DQN and SAC share: warm up, then a round of updates every so many steps."""

import numpy as np
from torch import Tensor

from .algorithms import ReplayConfig
from .encoders import Encoder
from .learner import Metrics, Task
from .moments import Moments
from .replay import Replay, ReplayBatch, Transitions
from .state import Stateful


class HeldActions(Stateful):
    """Cuts each env's time into stretches, and gives some of them over to one random action."""

    saved = ("remaining", "active", "actions")

    def __init__(self, num_envs: int, longest: int) -> None:
        self.longest = longest
        self.remaining = np.zeros(num_envs, np.int64)
        self.active = np.zeros(num_envs, bool)
        self.actions = np.zeros((), np.int64)

    def mix(
        self, chosen: np.ndarray, random: np.ndarray, share: float, generator: np.random.Generator
    ) -> np.ndarray:
        """`chosen` [N, ...], but for `share` of the steps, what `random` was as a stretch began."""
        starting = self.remaining == 0
        coin, length = generator.random((2, len(starting)))
        # Log-uniform, as the env's time scale is unknown.
        lengths = ((self.longest + 1) ** length).astype(np.int64)
        self.remaining = np.where(starting, lengths, self.remaining) - 1
        self.active = np.where(starting, coin < share, self.active)
        by_env = (-1, *[1] * (random.ndim - 1))
        self.actions = np.where(starting.reshape(by_env), random, self.actions).astype(random.dtype)
        return np.where(self.active.reshape(by_env), self.actions, chosen)


class ReplayLearner(Stateful):
    saved = ("replay", "generator", "held", "next_round", "updates")

    def __init__(self, config: ReplayConfig, task: Task, encoders: list[Encoder]) -> None:
        self.rhythm, self.device, self.encoders = config, task.device, encoders
        capacity = min(config.replay_size, config.max_steps + config.num_envs)
        self.replay = Replay(capacity, config.num_envs, config.gamma, config.n_step)
        self.generator = np.random.default_rng(task.seed)
        self.held = HeldActions(config.num_envs, config.hold_steps)
        self.next_round = max(config.warmup_steps, config.batch_size)
        self.updates = 0

    @property
    def lr(self) -> float:
        config = self.rhythm
        done = max(0, self.replay.added - config.num_envs) / config.max_steps
        return config.lr * max(0, 1 - done) if config.anneal else config.lr

    def update(self, batch: ReplayBatch) -> dict[str, Tensor]:
        raise NotImplementedError

    def learn(self, transitions: Transitions) -> Metrics:
        config, metrics = self.rhythm, {}
        self.replay.store(transitions)
        while self.replay.added >= self.next_round:
            self.next_round += config.steps_per_round
            if self.updates == 0 and config.normalize:
                self._fit_encoders()
            for batch in self.replay.sample(
                self.generator, config.updates_per_round, config.batch_size, self.device
            ):
                self.updates += 1
                metrics = self.update(batch)
        return metrics

    def _fit_encoders(self) -> None:
        """Once only: values already learned would not survive a change of scale."""
        rows = self.replay.draw(self.generator, 1000)
        moments = Moments().add(self.replay.gather(rows, self.generator)[0])
        for encoder in self.encoders:
            encoder.fit(moments, prefer_bounds=True)
