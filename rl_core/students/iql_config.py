"""IQL's settings."""

import math
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field

from ..base.config import Count, Fraction, NonNegative, Positive, Size
from .value_config import ValueConfig

if TYPE_CHECKING:
    from ..base.schema import Schema


class IQLConfig(ValueConfig):
    algo: str = "iql"
    updates: Count | None = None  # pyright: ignore[reportIncompatibleVariableOverride]
    """The budget, in gradient steps. Default: 100 × √steps of its datasets, from 10,000 to
    100,000."""
    batch_size: Size = 256
    expectile: Annotated[Fraction, Field(gt=0, lt=1)] | None = None
    """How far a state's value leans towards its best demonstrated actions; 0.5 is their mean.
    Default: 0.55 + 0.35 / (numbers in an action), and at most 0.8 for discrete actions."""
    beta: NonNegative | None = None
    """Actions are cloned with weight exp(beta × advantage), in standard deviations of advantage.
    Default: 2.5 / √(numbers in an action), as the critics rank wider actions less surely."""
    max_weight: Positive = 100.0
    """The largest such weight."""

    def for_steps(self, steps: int) -> Self:
        updates = min(max(1000 * round(math.sqrt(steps) / 10), 10_000), 100_000)
        return self.with_values(updates=self.updates or updates)

    def for_schema(self, schema: "Schema", reordered: bool = False) -> Self:
        from ..base.actions import option_counts  # Gymnasium is slow to import

        numbers = sum(math.prod(part.shape) for part in schema.actions)
        beta = 2.5 / math.sqrt(numbers) if self.beta is None else self.beta
        highest = 0.8 if option_counts(schema.action_space) else 1
        expectile = self.expectile or min(0.55 + 0.35 / numbers, highest)
        return super().for_schema(schema, reordered).with_values(beta=beta, expectile=expectile)
