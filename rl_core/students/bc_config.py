"""Behaviour cloning's settings."""

from typing import Annotated

from pydantic import Field

from ..base.config import Fraction
from .supervised_config import MLPConfig, ParallelConfig


class BCConfig(MLPConfig, ParallelConfig):
    algo: str = "bc"
    top_fraction: Annotated[Fraction, Field(gt=0)] = 1.0
    """Clone only this share of the episodes, those with the highest returns."""
