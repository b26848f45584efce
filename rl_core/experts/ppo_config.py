"""PPO's settings."""

from typing import ClassVar

from pydantic import model_validator

from ..base.config import (
    Activation,
    Channels,
    Count,
    Fraction,
    Layers,
    NonNegative,
    Positive,
    Size,
    mlp_products,
)
from ..base.expert_config import ExpertConfig


class BasePPOConfig(ExpertConfig):
    """What both kinds of PPO share."""

    composite: ClassVar[bool] = True

    hidden: Layers = (64, 64)
    """Widths of the hidden layers."""
    channels: Channels = (32, 64, 64)
    """Of the three convolutions that encode an image."""
    shared: bool = False
    """Actor and critic share the `hidden` layers."""
    head_hidden: Layers = ()
    """Further hidden layers for each of actor and critic."""
    activation: Activation = "tanh"
    """Between hidden layers."""
    lr: Positive = 1e-3
    """Adam's learning rate."""
    anneal: bool = True
    """Lower the learning rate linearly to 0 at `max_steps`."""
    gamma: Fraction = 0.98
    """The discount."""
    gae_lambda: Fraction = 0.95
    """λ of generalised advantage estimation."""
    steps_per_round: Count = 1024
    """Env steps between rounds of updates."""
    batch_size: Size = 256
    """Samples in an update."""
    clip: Positive = 0.2
    """How far the probability ratio may leave 1."""
    value_weight: NonNegative = 0.5
    """The critic's share of the loss."""
    entropy_weight: NonNegative = 0.0
    """The entropy bonus."""
    max_grad_norm: NonNegative = 0.5
    """Gradient clipping; 0 is none."""
    normalize: bool = True
    """Standardise observations."""
    normalize_advantages: bool = True
    """Standardise advantages, so that one rate suits any env's rewards."""

    def products_per_update(self) -> int:
        return self.batch_size * mlp_products(self.hidden, self.head_hidden)

    @model_validator(mode="after")
    def _a_round_fits(self) -> "BasePPOConfig":
        if (steps := self.max_steps - self.discarded_steps) < self.steps_per_round:
            less = ", less the other starts' steps" if self.trials > 1 else ""
            raise ValueError(
                f"max_steps{less} ({steps}) must be at least steps_per_round "
                f"({self.steps_per_round}), or there would be no update"
            )
        return self


class PPOConfig(BasePPOConfig):
    defaults_by_env: ClassVar = {
        "large": {"gamma": 0.995, "gae_lambda": 0.97, "num_envs": 16, "steps_per_round": 2048}
    }

    algo: str = "ppo"
    epochs: Size = 10
    """Passes over each round's steps."""
