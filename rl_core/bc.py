"""Behaviour cloning: predict the demonstrated action from the observation."""

from collections.abc import Sequence
from typing import Any

from gymnasium import Space
from torch import Tensor

from .learner import Batch
from .network_policy import NetworkPolicy
from .networks import MLP
from .student_configs import MLPConfig
from .supervised import Supervised, imitation_metrics
from .training_data import TrainingData


class MLPPolicy(NetworkPolicy):
    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        hidden: Sequence[int] = (128, 128),
        activation: str = "relu",
        squash: bool = False,
        **encoding: Any,
    ) -> None:
        shape = {"hidden": hidden, "activation": activation, "squash": squash}
        super().__init__(observation_space, action_space, **shape, **encoding)
        self.network = MLP(self.encoder.size, hidden, self.action_size, activation)
        self.squash = squash and not self.discrete

    def forward(self, rows: Tensor) -> Tensor:
        outputs = self.network(self.encoder(rows))
        return outputs.tanh() if self.squash else outputs


class BC(Supervised):
    def __init__(self, config: MLPConfig, data: TrainingData) -> None:
        self.config = config
        policy = MLPPolicy(
            data.observation_space,
            data.action_space,
            config.hidden,
            config.activation,
            config.squash,
            **config.encoding,
        )
        super().__init__(config, data, policy)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        outputs = self.policy(batch["observations"])
        return imitation_metrics(self.policy, outputs, batch, self.config.loss)
