"""The base of the students that train one network on one loss."""

from typing import Generic, TypeVar

import torch
from torch import Tensor

from ..base.state import Stateful
from ..data.learner import Batch, Metrics
from ..nets.codec import FORBIDDEN, Regression
from ..nets.network_policy import NetworkPolicy
from ..nets.optimizer import Optimizer, lr_multiplier, weight_matrices
from .supervised_config import SupervisedConfig

C = TypeVar("C", bound=SupervisedConfig)
P = TypeVar("P", bound=NetworkPolicy)
BETAS = (0.9, 0.999)  # Adam's


def imitation_metrics(
    policy: NetworkPolicy, outputs: Tensor, batch: Batch, regression: Regression = "l1"
) -> dict[str, Tensor]:
    """The loss; and when no gradient is wanted, how well the actions agree."""
    codec, actions = policy.action_codec, policy.from_env(batch["actions"])
    if "logits" in batch:  # the expert's probabilities say which mistakes matter
        teacher = batch["logits"]
        if policy.mask_part:
            teacher = teacher.masked_fill(outputs <= FORBIDDEN / 2, FORBIDDEN)
        losses = -(teacher.softmax(-1) * outputs.log_softmax(-1)).sum(-1)
    else:
        losses = codec.loss(outputs, actions, regression)
    metrics = {"loss": losses}
    if not torch.is_grad_enabled():
        metrics |= codec.agreement(outputs, actions, policy.action_scale)
    return {name: (values * batch["weights"]).sum() for name, values in metrics.items()}


def cloning_metrics(
    policy: NetworkPolicy, batch: Batch, regression: Regression
) -> dict[str, Tensor]:
    """Of a policy that acts on one packed row."""
    outputs = policy.apply_mask(policy(batch["observations"]), batch["observations"])
    return imitation_metrics(policy, outputs, batch, regression)


class Supervised(Stateful, Generic[C, P]):
    """Subclasses give `losses`: metrics of a batch, among them the "loss" to minimise.

    The policy's normalisers should be fitted already.
    """

    saved = ("policy", "optimizer")

    def __init__(self, config: C, policy: P, *, betas: tuple[float, float] = BETAS) -> None:
        self.config, self.policy = config, policy
        ours = type(policy).__module__.startswith("demoflow.") and not config.code_references()
        # Only our own networks are known to do the same at every update, and episodes differ.
        self.taped = ours and not policy.settings.get("recurrent")
        self.optimizer = self.policy_optimizer(betas=betas)

    def policy_optimizer(self, *more: Tensor, betas: tuple[float, float] = BETAS) -> Optimizer:
        """Of the policy's parameters, and of `more`."""
        config = self.config
        return Optimizer(
            [*self.policy.parameters(), *more],
            config.lr,
            max_grad_norm=config.max_grad_norm,
            betas=betas,
            weight_decay=config.weight_decay,
            decayed=weight_matrices(self.policy),
            sgd=config.optimizer == "sgd",
            taped=self.taped,
        )

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        raise NotImplementedError

    @property
    def updates_done(self) -> int:
        return self.optimizer.steps

    @property
    def lr(self) -> float:
        config = self.config
        return config.lr * lr_multiplier(
            self.updates_done, config.updates, config.warmup_updates, config.schedule == "cosine"
        )

    def update(self, batch: Batch) -> Metrics:
        self.optimizer.lr = self.lr
        return self.optimizer.minimize(self.losses, batch)

    def validate(self, batch: Batch) -> Metrics:
        return self.losses(batch)
