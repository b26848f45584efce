"""What BC, distillation and the Decision Transformer share: one network descending one loss."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..base.state import Stateful
from ..data.learner import Batch, Metrics
from ..data.training_data import TrainingData
from ..nets.network_policy import NetworkPolicy
from ..nets.optimizer import Optimizer, scheduled, weight_matrices
from .supervised_config import SupervisedConfig


def action_losses(outputs: Tensor, actions: Tensor, loss: str) -> Tensor:  # [...]
    """Cross-entropy for indices [...], or L1 or MSE for scaled actions [..., A]."""
    if not actions.is_floating_point():
        losses = F.cross_entropy(outputs.flatten(0, -2), actions.flatten(), reduction="none")
        return losses.view_as(actions)
    errors = outputs - actions
    return (errors.abs() if loss == "l1" else errors.square()).mean(-1)


def imitation_metrics(
    policy: NetworkPolicy, outputs: Tensor, batch: Batch, loss: str
) -> dict[str, Tensor]:
    """The loss; and when no gradient is wanted, how well the actions agree."""
    actions, weights = policy.from_env(batch["actions"]), batch["weights"]
    if "logits" in batch:  # the expert's probabilities say which mistakes matter
        losses = -(batch["logits"].softmax(-1) * outputs.log_softmax(-1)).sum(-1)
    else:
        losses = action_losses(outputs, actions, loss)
    metrics = {"loss": (losses * weights).sum()}
    if not torch.is_grad_enabled():
        if policy.discrete:
            metrics["accuracy"] = ((outputs.argmax(-1) == actions) * weights).sum()
        else:  # mean absolute error, in the env's units
            errors = ((outputs - actions) * policy.action_scale).abs().mean(-1)
            metrics["action_error"] = (errors * weights).sum()
    return metrics


class Supervised(Stateful):
    """Subclasses give `losses`: metrics of a batch, among them the "loss" to minimise."""

    saved = ("policy", "optimizer")

    def __init__(
        self,
        config: SupervisedConfig,
        data: TrainingData,
        policy: NetworkPolicy,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:
        self.schedule, self.policy = config, policy
        data.fit(policy, config.normalize)
        self.optimizer = Optimizer(
            policy.parameters(),
            config.lr,
            max_grad_norm=config.max_grad_norm,
            betas=betas,
            weight_decay=config.weight_decay,
            decayed=weight_matrices(policy),
            sgd=config.optimizer == "sgd",
            taped=config.encoder is None,
        )

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        raise NotImplementedError

    @property
    def lr(self) -> float:
        config = self.schedule
        return config.lr * scheduled(
            self.optimizer.steps, config.updates, config.warmup_updates, config.schedule == "cosine"
        )

    def update(self, batch: Batch) -> Metrics:
        self.optimizer.lr = self.lr
        return self.optimizer.minimize(self.losses, batch)

    def validate(self, batch: Batch) -> Metrics:
        return self.losses(batch)
