"""The `[promotion]` table."""

from typing import Annotated

from pydantic import Field

from ...rl_core.base.config import Config, Episodes, NonNegative, Number, Texts


class PromotionConfig(Config):
    policies: Annotated[Texts, Field(min_length=1)] | None = None
    """Whose models may become champions: students' names, or `expert`. Default: every student,
    or the expert if there is none."""
    episodes: Annotated[Episodes, Field(ge=2)] = 100
    """Fresh episodes on which the candidate and the champion are compared. With tasks it is the
    number for each, and by default they share the 100, with at least 10 each."""
    margin: NonNegative | None = None
    """The least gain in mean score. Default: 1% of the size of the champion's mean score."""
    confidence: Annotated[Number, Field(ge=0.5, lt=1)] = 0.95
    """Of the one-sided paired test that the gain is above 0."""
    task_margin: NonNegative = 0.1
    """A significant fall on one task stops a promotion if it is over this share of the size of the
    champion's score there."""
    waive_tasks: Texts = ()
    """Tasks of the champion's that a candidate may lack, or do worse."""
    on_estimates: bool = False
    """With no env, let a run replace the champion on an estimate from the logs. Otherwise a
    version that is estimated to be better gets the alias `challenger`."""
