"""Behaviour cloning (Pomerleau, 1988): predict the demonstrated action from the observation.

With `horizon`, it predicts a chunk of actions, as ACT does (Zhao et al., 2023); unlike there, the
network is an MLP, and chunks are played one after another without being blended. The default loss
for continuous actions is L1, which follows the median action where the mean may be no good one.
"""

from collections.abc import Sequence
from typing import Any

from gymnasium import Space
from torch import Tensor

from ..data.learner import Batch
from ..data.training_data import TrainingData
from ..nets.chunks import ChunkPolicy
from ..nets.mlp_policy import MLPPolicy
from ..nets.networks import MLP
from .bc_config import BCConfig
from .bc_fitting import chunking, fit_chunk_policy, leave_out_pauses
from .supervised import Supervised, imitation_metrics


class ChunkedMLP(ChunkPolicy):
    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        hidden: Sequence[int],
        activation: str,
        squash: bool,
        **chunking: Any,
    ) -> None:
        shape = {"hidden": hidden, "activation": activation, "squash": squash}
        super().__init__(observation_space, action_space, **shape, **chunking)
        self.network = MLP(self.encoder.size, hidden, self.horizon * self.action_size, activation)
        self.squash = squash and not self.action_codec.logits

    def generate(self, features: Tensor, noise: Tensor | None) -> Tensor:
        return self.network(features).unflatten(1, (self.horizon, self.action_size))

    def plan(self, vectors: Tensor, pictures: Tensor, noise: Tensor | None = None) -> Tensor:
        outputs = super().plan(vectors, pictures)
        return outputs.where(self.is_angle, outputs.tanh()) if self.squash else outputs


class BC(Supervised[BCConfig, MLPPolicy | ChunkedMLP]):
    def __init__(self, config: BCConfig, data: TrainingData) -> None:
        spaces = data.observation_space, data.action_space
        leave_out_pauses(config, data)
        if data.windows:
            policy = ChunkedMLP(*spaces, **config.network | chunking(config, data))
            fit_chunk_policy(policy, data, config.normalize)
        else:
            policy = MLPPolicy(*spaces, **config.network)
            data.fit(policy, config.normalize)
        super().__init__(config, policy, taped=config.tapeable)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        policy, observations = self.policy, batch["observations"]
        if isinstance(policy, ChunkedMLP):
            outputs = policy.plan(observations, batch["pictures"])  # [B, horizon, action_size]
            batch = {**batch, "actions": policy.unwrapped(batch["actions"], observations)}
        else:
            outputs = policy.apply_mask(policy(observations), observations)  # [B, action_size]
        return imitation_metrics(policy, outputs, batch, self.config.loss)
