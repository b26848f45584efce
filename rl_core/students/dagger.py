"""DAgger: behaviour cloning whose data grows by the states that the student itself gets into."""

import copy

import numpy as np
import torch

from ..data.learner import Batch, Metrics
from ..data.replay import Ring
from ..data.training_data import TrainingData
from .bc import BC
from .dagger_config import DAggerConfig


class DAgger(BC):
    saved = (*BC.saved, "corrections", "generator")

    def __init__(self, config: DAggerConfig, data: TrainingData) -> None:
        super().__init__(config, data)
        self.rounds, self.data = config, data
        self.corrections = Ring(config.rounds * config.labels_per_round)
        self.generator = np.random.default_rng([data.seed, 2])

    def update(self, batch: Batch) -> Metrics:
        config = self.rounds
        due = self.optimizer.steps * (config.rounds + 1) // config.updates
        if len(self.corrections) < due * config.labels_per_round:
            self._play_a_round()
        return super().update(self._mixed(batch) if len(self.corrections) else batch)

    def summary(self) -> dict[str, int]:
        demos = len(self.data.training_steps) + len(self.data.held_out_steps)
        return {"labels": demos + len(self.corrections)}

    def _play_a_round(self) -> None:
        assert self.data.coach
        rows, labels = self.data.coach.correct(
            self.policy, self.rounds.labels_per_round, self.rounds.num_envs, self.generator
        )
        discrete = self.policy.discrete
        labels = labels.astype(np.int64) if discrete else labels.reshape(len(labels), -1)
        self.corrections.add(observations=rows, actions=labels)
        # A few demos may span far less than the student meets. Later rounds leave the scale alone.
        if self.rounds.normalize and 2 * len(self.corrections) <= self.corrections.capacity:
            met = self.corrections.get("observations", np.arange(len(self.corrections)))
            self.policy.encoder.fit(copy.copy(self.data.observation_moments).add(met))

    def _mixed(self, demos: Batch) -> Batch:
        """A batch in which every label so far is equally likely."""
        share = len(self.corrections) / (len(self.corrections) + len(self.data.training_steps))
        rows = self.corrections.draw(
            self.generator, self.generator.binomial(len(demos["weights"]), share)
        )
        batch = dict(demos)
        for name in ("observations", "actions"):
            corrected = torch.from_numpy(self.corrections.get(name, rows)).to(demos[name])
            batch[name] = torch.cat([corrected, demos[name][len(rows) :]])
        return batch
