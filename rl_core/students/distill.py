"""Policy distillation (Rusu et al., 2016): match the teacher's outputs, not just its action.

Unlike the paper, the loss is smooth L1 on the logits, in place of a KL divergence, and the
teacher's value is learned beside them.
"""

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from ..data.init import MAX_SPREAD
from ..data.learner import Batch
from ..data.training_data import TrainingData
from ..nets.actor_critic import ActorCritic
from .distill_config import DistillConfig
from .supervised import Supervised


class Distill(Supervised[DistillConfig, ActorCritic]):
    def __init__(self, config: DistillConfig, data: TrainingData) -> None:
        spaces, layers = (data.observation_space, data.action_space), config.hidden
        policy = data.init or ActorCritic(
            *spaces, layers, config.head_hidden, "relu", **config.encoding
        )
        # Large values would otherwise drown the logits' share of the loss.
        scale = max(1.0, float(np.abs(data.column("values")).mean()))
        if not data.init or scale > MAX_SPREAD * policy.value_scale:
            policy.value_scale.fill_(scale)
        data.fit(policy, config.normalize)
        super().__init__(config, policy)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        logits, values = self.policy.actor_and_value(batch["observations"])
        teacher = self.policy.apply_mask(batch["logits"], batch["observations"])
        logit_loss = F.smooth_l1_loss(logits, teacher)
        value_loss = F.mse_loss(values, batch["values"] / self.policy.value_scale)
        return {
            "loss": logit_loss + self.config.value_weight * value_loss,
            "logit_loss": logit_loss,
            "value_loss": value_loss,
            "accuracy": (logits.argmax(1) == teacher.argmax(1)).float().mean(),
        }
