"""The `[estimate]` table, and an estimate as it is stored. Imports no torch."""

from typing import Annotated, Literal, TypedDict

from pydantic import Field

from ..base.config import Config, Count, Layers, Size

MAX_STRAYING = 0.5  # beyond it, an estimate rests on the critics' guesses and decides nothing


class EstimateConfig(Config):
    enabled: bool = True
    """With rewards and no `[env]`, estimate each student's return by fitted Q evaluation."""
    horizon: Annotated[Count, Field(le=100_000)] | None = None
    """The steps whose rewards are added up. Default: an episode's, but at most 500."""
    members: Annotated[Size, Field(ge=3, le=50)] = 5
    """Critics, each fitted on the episodes weighted anew. Their spread gives the interval."""
    hidden: Annotated[Layers, Field(min_length=1)] = (64, 64)
    """Widths of a critic's hidden layers."""
    updates: Annotated[Size, Field(le=1000)] = 12
    """Gradient steps, of 256 samples, for each step of the horizon."""
    max_steps: Annotated[Count, Field(ge=200)] = 200_000
    """The most logged steps that are used. Of more, a random part is taken."""
    unknown_endings: Literal["terminated", "truncated"] = "truncated"
    """How to read episodes whose ending was not recorded."""


class Estimate(TypedDict):
    """Returns are over `horizon` steps, undiscounted, from the logs' own first states."""

    value: float
    low: float  # 95%
    high: float
    members: list[float]  # each critic's value. Member i has the same weights for every policy
    straying: float  # the share of logged states in which it acts as the logs never do
    logged: float  # what the logs themselves earned
    logged_members: list[float]  # under each member's weights
    horizon: int
