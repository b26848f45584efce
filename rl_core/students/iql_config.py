"""IQL's settings."""

from typing import Annotated

from pydantic import Field

from ..base.config import Fraction, NonNegative, Positive
from .value_config import ValueConfig


class IQLConfig(ValueConfig):
    algo: str = "iql"
    gamma: Annotated[Fraction, Field(lt=1)] = 0.98
    expectile: Annotated[Fraction, Field(gt=0, lt=1)] = 0.8
    """How far a state's value leans towards its best demonstrated actions; 0.5 is their mean."""
    beta: NonNegative = 3.0
    """Actions are cloned with weight exp(beta × advantage), in standard deviations of advantage."""
    max_weight: Positive = 100.0
    """The largest such weight."""
