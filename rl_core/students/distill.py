"""Distillation: match the teacher's logits and value, which say more than its action does."""

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from ..data.learner import Batch
from ..data.training_data import TrainingData
from ..nets.actor_critic import ActorCritic
from .distill_config import DistillConfig
from .supervised import Supervised


class Distill(Supervised):
    def __init__(self, config: DistillConfig, data: TrainingData) -> None:
        self.config = config
        self.network = ActorCritic(
            data.observation_space,
            data.action_space,
            config.hidden,
            config.head_hidden,
            "relu",
            **config.encoding,
        )
        # Large values would otherwise drown the logits' share of the loss.
        self.network.value_scale.fill_(max(1.0, float(np.abs(data.column("values")).mean())))
        super().__init__(config, data, self.network)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        logits, values = self.network.actor_and_value(batch["observations"])
        logit_loss = F.smooth_l1_loss(logits, batch["logits"])
        value_loss = F.mse_loss(values, batch["values"] / self.network.value_scale)
        return {
            "loss": logit_loss + self.config.value_weight * value_loss,
            "logit_loss": logit_loss,
            "value_loss": value_loss,
            "accuracy": (logits.argmax(1) == batch["logits"].argmax(1)).float().mean(),
        }
