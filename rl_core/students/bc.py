"""Behaviour cloning (Pomerleau, 1988): predict the demonstrated action from the observation.

With `horizon`, it predicts a chunk of actions, as ACT does (Zhao et al., 2023); unlike there, the
network is an MLP, and chunks are executed one after another without being blended. The default loss
for continuous actions is L1, which follows the median action where the mean may be no good one.
"""

from typing import Any

from gymnasium import Space
from torch import Tensor

from ..data.angles import with_found_angles
from ..data.learner import Batch
from ..data.pauses import leave_out_pauses
from ..data.training_data import TrainingData
from ..nets.chunks import ChunkPolicy
from ..nets.features import text_columns
from ..nets.mlp_policy import MLPPolicy
from ..nets.networks import make_mlp
from .bc_config import BCConfig
from .supervised import Supervised, cloning_metrics, imitation_metrics


class ChunkedMLP(ChunkPolicy):
    def __init__(self, observation_space: Space, action_space: Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        outputs = self.horizon * self.action_size
        self.network = make_mlp(self.feature_size, outputs, settings, text_columns(self.encoder))
        self.squash = settings["squash"] and not self.action_codec.logits

    def generate(self, features: Tensor, noise: Tensor | None) -> Tensor:
        return self.network(features).unflatten(1, (self.horizon, self.action_size))

    def plan(self, features: Tensor, vectors: Tensor, noise: Tensor | None = None) -> Tensor:
        outputs = super().plan(features, vectors)
        return outputs.where(self.is_angle, outputs.tanh()) if self.squash else outputs


class BC(Supervised[BCConfig, MLPPolicy | ChunkedMLP]):
    def __init__(self, config: BCConfig, data: TrainingData) -> None:
        spaces = data.observation_space, data.action_space
        if not config.recurrent:  # which can count a pause's steps
            leave_out_pauses(data, config.horizon, max(config.history, config.executed))
        if data.init:
            policy = data.init
        elif data.windows:
            policy = ChunkedMLP(
                *spaces, **config.network | with_found_angles(config.chunking, data)
            )
        else:
            policy = MLPPolicy(*spaces, **config.network)
        data.fit(policy, config.normalize)
        if config.recurrent:
            data.use_sequences()
        super().__init__(config, policy)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        policy, vectors = self.policy, batch["observations"]
        if not isinstance(policy, ChunkedMLP):
            return cloning_metrics(policy, batch, self.config.loss)
        features = policy.features(vectors, batch["pictures"], batch.get("positions"))
        outputs = policy.plan(features, vectors)  # [B, horizon, action_size]
        batch = {**batch, "actions": policy.unwrap_angles(batch["actions"], vectors)}
        return imitation_metrics(policy, outputs, batch, self.config.loss)
