"""Behaviour cloning: predict the demonstrated action from the observation."""

from torch import Tensor

from ..data.learner import Batch
from ..data.training_data import TrainingData
from ..nets.mlp_policy import MLPPolicy
from .supervised import Supervised, imitation_metrics
from .supervised_config import MLPConfig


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
