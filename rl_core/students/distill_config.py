"""Distillation's settings."""

from typing import ClassVar

from ..base.config import Layers, NonNegative
from .supervised_config import SupervisedConfig


class DistillConfig(SupervisedConfig):
    continuous: ClassVar[bool] = False
    composite: ClassVar[bool] = False
    needs: ClassVar[tuple[str, ...]] = ("logits", "values")
    starts_from: ClassVar[tuple[str, ...]] = ("actor-critic",)

    algo: str = "distill"
    hidden: Layers = (128, 128)
    """Widths of the shared hidden layers."""
    head_hidden: Layers = ()
    """Further hidden layers in each head."""
    value_weight: NonNegative = 1.0
    """The value's share of the loss."""
