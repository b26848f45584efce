"""CQL's settings."""

from typing import ClassVar

from ..base.config import NonNegative, Positive, Size
from .value_config import ValueConfig


class CQLConfig(ValueConfig):
    composite: ClassVar[bool] = False

    algo: str = "cql"
    squash: bool = True
    alpha: NonNegative = 1.0
    """The weight of the penalty on values of actions that the demos lack, with rewards scaled to a
    root mean square of 1. More keeps nearer to the demos."""
    draws: Size = 4
    """Continuous actions: how many the penalty draws from each of its three sources."""
    actor_lr: Positive = 1e-3
    """Continuous actions: the actor's peak learning rate. `lr` is the critics'."""
