"""Summaries of returns."""

import math
from collections.abc import Sequence

import numpy as np


def standard_error(values: Sequence[float]) -> float:
    """Of the mean. A single value shows no spread, so it gives 0."""
    return float(np.std(values, ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else 0.0


def t_interval(values: Sequence[float], confidence: float = 0.95) -> tuple[float, float] | None:
    """Student's interval for the mean, or None if there are fewer than two values."""
    from scipy.special import stdtrit  # slow to import, and most callers need no interval

    if len(values) < 2:
        return None
    half = float(stdtrit(len(values) - 1, (1 + confidence) / 2)) * standard_error(values)
    mean = float(np.mean(values))
    return mean - half, mean + half
