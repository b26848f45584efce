"""The settings of the students that learn values from rewards."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, model_validator

from ..base.config import Fraction
from .supervised_config import MLPConfig


class ValueConfig(MLPConfig):
    imitates: ClassVar[bool] = False
    needs: ClassVar[tuple[str, ...]] = (
        "rewards",
        "next_observations",
        "terminated",
        "played_actions",
    )

    gamma: Annotated[Fraction, Field(lt=1)] = 0.99
    """The discount."""
    tau: Fraction = 0.02
    """How far each update moves the target networks towards the trained ones."""
    unknown_endings: Literal["terminated", "truncated"] | None = None
    """How to read episodes whose ending was not recorded. Without it, demos in which that is over
    half of the episodes are refused; in others, those episodes' last steps are left out."""

    @property
    def critic_kind(self) -> str:
        """Critics go on from an init's only if this is the same."""
        return f"{self.algo} {list(self.hidden)}"

    def assumed_ending(self) -> Literal["terminated", "truncated"] | None:
        return self.unknown_endings

    @model_validator(mode="after")
    def _learns_from_the_actions_taken(self) -> "ValueConfig":
        if self.labels != "played":
            raise ValueError("labels must be 'played', as only those actions earned the rewards")
        return self
