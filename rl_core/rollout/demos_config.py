"""The `[demos]` table."""

import math
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Annotated, Any

from pydantic import Field, model_validator

from ..base.config import _NUMBER, Config, Count, Fraction, Positive, StageConfig, Texts


class Level(Config):
    """One level of quality in a mix of demos."""

    share: Positive = 1.0
    """This level's weight in the split of `steps` or `episodes`."""
    checkpoint: Fraction = 1.0
    """The expert's checkpoint nearest this far from its worst validation score to its best."""
    noise: Fraction = 0.0
    """Discrete actions: the chance of a random one. Box: Gaussian deviation, in half ranges."""
    sample: bool | None = None
    """Default: `demos.sample`."""
    temperature: Positive | None = None
    """Sample, with logits divided by this, or a deviation multiplied. Unlike `noise`, it varies
    the actions most where that costs least. For a DQN's action values, try 0.05."""

    @model_validator(mode="after")
    def _temperature_samples(self) -> "Level":
        if self.temperature and self.sample is False:
            raise ValueError("a temperature is for sampling, so leave out sample = false")
        return self

    def samples(self, default: bool) -> bool:
        return bool(self.temperature) or (default if self.sample is None else self.sample)

    def changes(self) -> list[str]:
        """How it differs from the policy at its best, as in `noise = 0.5`."""
        changed = self.model_dump(exclude_defaults=True, exclude={"share"})
        return [f"{name} = {str(value).lower()}" for name, value in changed.items()]


class DemosConfig(StageConfig):
    source: Texts = ()
    """Take the demos from this file or folder, or this list of them, in place of an expert."""
    replay: bool = False
    """Take the expert's own training episodes, as D4RL's medium-replay does. All of them, up to
    its last 2,000,000 steps, or with `steps` or `episodes` the first."""
    steps: Count = 10_000
    """Record whole episodes until there are at least this many steps."""
    episodes: Count | None = None
    """Record this many episodes, in place of `steps`."""
    successful: bool = False
    """Keep only the episodes that succeed. Only those count towards `steps` or `episodes`."""
    sample: bool = False
    """Sample the policy's actions, in place of taking its best."""
    mix: Annotated[tuple[Level, ...], Field(min_length=1, max_length=100)] = (Level(),)
    """Levels of quality, such as `[{}, {checkpoint = 0.3}, {noise = 0.5, share = 2}]`."""
    num_envs: Annotated[int, Field(ge=1, le=4096), _NUMBER] = 16
    """Episodes recorded side by side."""
    processes: Annotated[int, Field(ge=1, le=256), _NUMBER] | None = None
    """Step the envs in this many processes. Default: `env.subprocesses`, or for a long recording
    in a slow simulator, one for each core. Not part of the cache key."""
    env_kwargs: Mapping[str, Any] = {}
    """Changes to `env.kwargs` while recording."""

    @model_validator(mode="after")
    def _a_replay_is_whole(self) -> "DemosConfig":
        if self.replay and self.successful:
            raise ValueError("a replay keeps every episode, so leave out successful = true")
        return self

    def quotas(self) -> list[int]:
        """Each level's steps, or with `episodes` its episodes, which add up exactly."""
        shares = [level.share for level in self.mix]
        if self.episodes is None:
            return [math.ceil(self.steps * share / sum(shares)) for share in shares]
        ends = [round(self.episodes * end / sum(shares)) for end in accumulate(shares, initial=0)]
        return [end - start for start, end in pairwise(ends)]
