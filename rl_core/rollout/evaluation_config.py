"""The `[evaluation]` table."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, model_validator

from ..base import seeds
from ..base.config import _NUMBER, Config, Episodes, Number, Score, Seed


class Protocol(Config):
    env_kwargs: Mapping[str, Any] = {}
    """Changes to `env.kwargs`."""
    episodes: Episodes | None = None
    """Default: `evaluation.episodes`."""


class Reference(Config):
    random: Number
    """The score that is normalised to 0."""
    expert: Number
    """The score that is normalised to 1."""

    @model_validator(mode="after")
    def _expert_is_higher(self) -> "Reference":
        if self.expert <= self.random:
            raise ValueError("expert must be above random")
        return self


class EvaluationConfig(Config):
    score: Score = "return"
    """What policies are validated, ranked and promoted by: `return`, `success`, `max_reward`, or
    `info.KEY` at an episode's end. Higher is better."""
    reference: Reference | None = None
    """Fixed anchors of the normalised score. Default: the random policy's and the expert's."""
    episodes: Episodes = 100
    """Episodes for each policy."""
    seed: Seed = 1_000_000
    """Episode i resets with `seed + i`. Training and validation use seeds from 2³⁰ up."""
    num_envs: Annotated[int, Field(ge=1, le=4096), _NUMBER] = 100
    """Episodes run side by side. Changes returns by rounding error at most."""
    protocols: Mapping[Annotated[str, Field(pattern=r"^\w[\w-]{0,59}$")], Protocol] = {}
    """Further evaluations by name, such as `protocols.sticky.env_kwargs = {…}`."""

    @model_validator(mode="after")
    def _seeds_are_unseen(self) -> "EvaluationConfig":
        if "default" in self.protocols:
            raise ValueError("the protocol 'default' is the evaluation itself; use another name")
        most = max([self.episodes, *(other.episodes or 0 for other in self.protocols.values())])
        if self.seed + most > seeds.EVALUATION.stop:
            raise ValueError(
                f"seed + episodes must be at most {seeds.EVALUATION.stop:,}; "
                "higher seeds are kept for training"
            )
        return self
