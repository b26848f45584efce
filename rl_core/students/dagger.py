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
from ..data.sequences import Sequences
from ..data.training_data import TrainingData
from ..nets.encoders import Encoder
from ..nets.mlp_policy import MLPPolicy
from .bc import ChunkedMLP
from .chunk_config import ChunkConfig
from .dagger_config import DAggerConfig
from .supervised import Supervised, cloning_metrics, imitation_metrics


class DAgger(Supervised[DAggerConfig, MLPPolicy | ChunkedMLP]):
    saved = (*Supervised.saved, "corrections", "generator")

    def __init__(self, config: DAggerConfig, data: TrainingData) -> None:
        spaces = data.observation_space, data.action_space
        if data.init:
            policy = data.init
        elif config.recurrent:
            single_steps = ChunkConfig(algo="bc").chunking
            policy = ChunkedMLP(*spaces, **single_steps | config.network | config.recurrence)
        else:
            policy = MLPPolicy(*spaces, **config.network)
        data.fit(policy, config.normalize)
        if config.recurrent:
            data.use_sequences()
        super().__init__(config, policy)
        self.data = data
        self.corrections = Ring(config.rounds * config.labels_per_round)
        self.generator = np.random.default_rng([data.seed, 2])

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        if self.config.recurrent:
            outputs = self.policy(batch["observations"], batch["positions"])
            return imitation_metrics(self.policy, outputs, batch, self.config.loss)
        return cloning_metrics(self.policy, batch, self.config.loss)

    def update(self, batch: Batch) -> Metrics:
        config = self.config
        due = self.optimizer.steps * (config.rounds + 1) // config.updates
        if len(self.corrections) < due * config.labels_per_round:
            self._collect_corrections()
        if count := len(self.corrections):  # every label so far counts the same
            share = count / (count + len(self.data.training_steps))
            batch = (self._with_episodes if config.recurrent else self._with_steps)(batch, share)
        return super().update(batch)

    def summary(self) -> dict[str, int]:
        return {"labels": len(self.data.training_steps) + len(self.corrections)}

    def _collect_corrections(self) -> None:
        assert self.data.labeler
        rows, labels, episodes = self.data.labeler.correct(
            self.policy, self.config.labels_per_round, self.config.num_envs, self.generator
        )
        actions = self.policy.action_codec.flatten(labels)
        if self.config.recurrent:  # one episode after another
            order = episodes.argsort(kind="stable")
            starts = np.diff(episodes[order], prepend=-1) > 0
            self.corrections.add(observations=rows[order], actions=actions[order], starts=starts)
        else:
            self.corrections.add(observations=rows, actions=actions)
        # A few demos may span far less than the student meets. Later rounds leave the scale alone.
        early = 2 * len(self.corrections) <= self.corrections.capacity
        refits = self.config.normalize and not self.data.init
        if early and refits and isinstance(self.policy.encoder, Encoder):
            met = self.corrections.get("observations", np.arange(len(self.corrections)))
            met = met[:, : self.policy.packer.size]  # without an instruction's codes
            self.policy.encoder.fit(copy.copy(self.data.observation_moments).add(met))

    def _with_steps(self, demos: Batch, share: float) -> Batch:
        """The batch, with corrections in place of that share of its steps."""
        rows = self.corrections.draw(
            self.generator, self.generator.binomial(len(demos["weights"]), share)
        )
        batch = dict(demos)
        for name in ("observations", "actions"):
            corrected = send(self.corrections.get(name, rows), self.data.device).to(demos[name])
            batch[name] = torch.cat([corrected, demos[name][len(rows) :]])
        return batch

    def _with_episodes(self, demos: Batch, share: float) -> Batch:
        """The batch, followed by corrected episodes, which have that share of its weight."""
        assert self.data.sequences
        starts = self.corrections.get("starts", np.arange(len(self.corrections)))
        lengths = np.diff(np.flatnonzero(starts), append=len(starts))
        sequences = Sequences(lengths, self.data.sequences.longest)
        count = max(1, round(self.config.batch_size / sequences.lengths.mean()))
        rows = sequences.steps_of(self.generator.integers(len(sequences.lengths), size=count))
        corrected = {name: self.corrections.get(name, rows) for name in ("observations", "actions")}
        corrected["positions"] = sequences.positions[rows]
        corrected["weights"] = np.full(len(rows), share / len(rows))
        demos = {**demos, "weights": demos["weights"] * (1 - share)}
        return {
            name: torch.cat([demos[name], send(values, self.data.device).to(demos[name])])
            for name, values in corrected.items()
        }
