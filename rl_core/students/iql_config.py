"""IQL's settings."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, model_validator

from ..base.config import Fraction, NonNegative, Positive
from .supervised_config import MLPConfig


class IQLConfig(MLPConfig):
    imitates: ClassVar[bool] = False
    needs: ClassVar[tuple[str, ...]] = (
        "rewards",
        "next_observations",
        "terminated",
        "played_actions",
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

    def assumed_ending(self) -> Literal["terminated", "truncated"] | None:
        return self.unknown_endings

    @model_validator(mode="after")
    def _learns_from_what_was_played(self) -> "IQLConfig":
        if self.labels != "played":
            raise ValueError("labels must be 'played', as only those actions earned the rewards")
        return self
