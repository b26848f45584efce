"""Summaries of returns."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike


def unit_of(*samples: ArrayLike) -> float:
    """A power of two near their largest size. Divided by it, their squares are all finite."""
    largest = max(float(np.max(np.abs(sample), initial=0)) for sample in samples)
    return math.ldexp(1, math.frexp(largest)[1] - 1)


def standard_error(values: Sequence[float]) -> float:
    """Of the mean. A single value shows no spread, so it gives 0."""
    if len(values) < 2:
        return 0.0
    unit = unit_of(values)
    return float(np.std(np.divide(values, unit), ddof=1)) / math.sqrt(len(values)) * unit


def t_critical(freedom: float, confidence: float) -> float:
    from scipy.special import stdtrit  # slow to import, and most callers need no interval

    return float(stdtrit(freedom, (1 + confidence) / 2))


def t_interval(values: Sequence[float], confidence: float = 0.95) -> tuple[float, float] | None:
    """Student's interval for the mean, or None if there are fewer than two values."""
    if len(values) < 2:
        return None
    half = t_critical(len(values) - 1, confidence) * standard_error(values)
    mean = float(np.mean(values))
    return mean - half, mean + half
