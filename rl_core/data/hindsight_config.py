"""The settings of hindsight replay."""

from typing import Literal

from ..base.config import Config, Fraction


class Hindsight(Config):
    strategy: Literal["future", "final", "episode"] = "future"
    """The new goal is one achieved later in the episode, at its end, or anywhere in it."""
    fraction: Fraction = 0.8
    """The share of samples that get a new goal."""
