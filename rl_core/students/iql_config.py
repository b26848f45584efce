"""IQL's settings."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from ..base.config import Fraction, NonNegative, Positive
from .supervised_config import MLPConfig


class IQLConfig(MLPConfig):
    needs: ClassVar[tuple[str, ...]] = (
        *("rewards", "next_observations", "terminated", "played_actions"),
    )

    algo: str = "iql"
    gamma: Annotated[Fraction, Field(lt=1)] = 0.98
    """The discount."""
    expectile: Annotated[Fraction, Field(gt=0, lt=1)] = 0.8
    """How far a state's value leans towards its best demonstrated actions; 0.5 is their mean."""
    beta: NonNegative = 3.0
    """Actions are cloned with weight exp(beta × advantage), in standard deviations of advantage."""
    max_weight: Positive = 100.0
    """The largest such weight."""
    tau: Fraction = 0.02
    """How far each update moves the target critics towards the critics."""
    unknown_endings: Literal["terminated", "truncated"] | None = None
    """How to read episodes whose ending was not recorded. Default: leave their last step out."""
