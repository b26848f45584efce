"""The `[demos]` table."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import (
    Field,
    model_validator,
)

from ..base.config import (
    _NUMBER,
    Config,
    Count,
    Fraction,
    Positive,
    StageConfig,
    Texts,
)


class Level(Config):
    """One level of quality in a mix of demos."""

    share: Positive = 1.0
    """This level's weight in the split of `steps`."""
    checkpoint: Fraction = 1.0
    """The expert's checkpoint nearest this far from its worst validation score to its best."""
    noise: Fraction = 0.0
    """Choices: the chance of random ones. Box: Gaussian deviation, in half ranges."""
    sample: bool | None = None
    """Default: `demos.sample`."""
    temperature: Positive | None = None
    """Sample, with logits divided by this, or a deviation multiplied. Unlike `noise`, it strays
    most where that costs least, as a student does. For a DQN's action values, try 0.05."""

    @model_validator(mode="after")
    def _temperature_samples(self) -> "Level":
        if self.temperature and self.sample is False:
            raise ValueError("a temperature is for sampling, so leave out sample = false")
        return self

    def samples(self, default: bool) -> bool:
        return bool(self.temperature) or (default if self.sample is None else self.sample)


class DemosConfig(StageConfig):
    source: Texts = ()
    """Take the demos from this file or folder, or this list of them, in place of an expert."""
    replay: bool = False
    """Take the episodes that the expert played while it trained, as D4RL's medium-replay does.
    All of them, up to its last 2,000,000 steps, or with `steps` the first."""
    steps: Count = 10_000
    """Record whole episodes until there are at least this many steps."""
    sample: bool = False
    """Sample the expert's actions, in place of taking its best."""
    mix: Annotated[tuple[Level, ...], Field(min_length=1, max_length=100)] = (Level(),)
    """Levels of quality, such as `[{}, {checkpoint = 0.3}, {noise = 0.5, share = 2}]`."""
    num_envs: Annotated[int, Field(ge=1, le=4096), _NUMBER] = 16
    """Episodes recorded side by side."""
    processes: Annotated[int, Field(ge=1, le=256), _NUMBER] | None = None
    """Record in this many processes. Default: one, or for a long recording one for each core. Not
    part of the cache key."""
    env_kwargs: Mapping[str, Any] = {}
    """Changes to `env.kwargs` while recording."""
