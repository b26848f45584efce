"""The `[estimate]` table, and an estimate as it is stored. Imports no torch."""

from typing import Annotated, Literal, NotRequired, TypedDict

from pydantic import Field

from ..base.config import Config, Count, Layers, Size

MAX_OOD_SHARE = 0.25  # beyond it there is no interval; docs/results.md has the cases behind it
UPDATES_PER_ROUND = 250


class EstimateConfig(Config):
    enabled: bool = True
    """With rewards and no `[env]`, estimate each student's return in a model of the logs."""
    dataset: str | None = None
    """The logs that every estimate is made on. Default: the last of a student's `datasets`."""
    horizon: Annotated[Count, Field(le=100_000)] | None = None
    """The most steps whose rewards are added up. Default: whole episodes, or 500 of a series."""
    members: Annotated[Size, Field(ge=3, le=50)] = 8
    """Models, each fitted on its own split of the episodes. Their spread gives the interval."""
    hidden: Annotated[Layers, Field(min_length=1)] = (64, 64)
    """Widths of a model's hidden layers."""
    updates: Annotated[Size, Field(le=1000)] = 12
    """Rounds of 250 gradient steps that fit the models. The OOD classifier gets at most 4."""
    max_steps: Annotated[Count, Field(ge=200)] = 200_000
    """The most logged steps that are used. Of more, a random part is taken."""
    unknown_endings: Literal["terminated", "truncated"] | None = None
    """How to read episodes whose ending was not recorded. Needed where their lengths differ."""


class Estimate(TypedDict):
    """Returns are over `horizon` steps, undiscounted, from the logs' own first states."""

    value: float
    low: float | None  # 95%; None beyond MAX_OOD_SHARE
    high: float | None
    members: list[float]  # each model's value. Member i is the same model for every policy
    straying: float  # the share of its steps that are out of the logs' distribution
    bias: NotRequired[list[float]]  # how far down and up those could move it. Old ones lack it
    logged: float  # the mean return in the logs
    logged_members: list[float]  # in each member's episodes
    horizon: int
    left_out: NotRequired[str]  # the logged steps that were not used, in words
