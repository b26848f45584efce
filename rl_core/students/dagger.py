"""DAgger (Ross et al., 2011): cloning whose data grows by the states that the student gets into.

Unlike the paper, one network goes on training through the rounds, in place of a new one for each;
and after the first demos only the student acts, with no mixing in of the expert's actions.
"""

import copy

import numpy as np
import torch
from torch import Tensor

from ..data.learner import Batch, Metrics
from ..data.replay import Ring
from ..data.resident import send
from ..data.training_data import TrainingData
from ..nets.encoders import Encoder
from ..nets.mlp_policy import MLPPolicy
from .dagger_config import DAggerConfig
from .supervised import Supervised, cloning_metrics


class DAgger(Supervised[DAggerConfig, MLPPolicy]):
    saved = (*Supervised.saved, "corrections", "generator")

    def __init__(self, config: DAggerConfig, data: TrainingData) -> None:
        spaces = data.observation_space, data.action_space
        policy = data.init or MLPPolicy(*spaces, **config.network)
        data.fit(policy, config.normalize)
        super().__init__(config, policy)
        self.data = data
        self.corrections = Ring(config.rounds * config.labels_per_round)
        self.generator = np.random.default_rng([data.seed, 2])

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return cloning_metrics(self.policy, batch, self.config.loss)

    def update(self, batch: Batch) -> Metrics:
        config = self.config
        due = self.optimizer.steps * (config.rounds + 1) // config.updates
        if len(self.corrections) < due * config.labels_per_round:
            self._collect_corrections()
        return super().update(self._mixed(batch) if len(self.corrections) else batch)

    def summary(self) -> dict[str, int]:
        return {"labels": len(self.data.training_steps) + len(self.corrections)}

    def _collect_corrections(self) -> None:
        assert self.data.labeler
        rows, labels = self.data.labeler.correct(
            self.policy, self.config.labels_per_round, self.config.num_envs, self.generator
        )
        self.corrections.add(observations=rows, actions=self.policy.action_codec.flatten(labels))
        # A few demos may span far less than the student meets. Later rounds leave the scale alone.
        early = 2 * len(self.corrections) <= self.corrections.capacity
        refits = self.config.normalize and not self.data.init
        if early and refits and isinstance(self.policy.encoder, Encoder):
            met = self.corrections.get("observations", np.arange(len(self.corrections)))
            met = met[:, : self.policy.packer.size]  # without an instruction's codes
            self.policy.encoder.fit(copy.copy(self.data.observation_moments).add(met))

    def _mixed(self, demos: Batch) -> Batch:
        """A batch in which every label so far is equally likely."""
        share = len(self.corrections) / (len(self.corrections) + len(self.data.training_steps))
        rows = self.corrections.draw(
            self.generator, self.generator.binomial(len(demos["weights"]), share)
        )
        batch = dict(demos)
        for name in ("observations", "actions"):
            corrected = send(self.corrections.get(name, rows), self.data.device).to(demos[name])
            batch[name] = torch.cat([corrected, demos[name][len(rows) :]])
        return batch
