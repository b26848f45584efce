"""Means of scores, and their intervals."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

Interval = tuple[float, float]

# With 95% confidence, an outcome that so many episodes never showed is rarer than 1 in 20.
EPISODES_FOR_NO_VARIANCE = 59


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


def t_interval(values: Sequence[float], confidence: float = 0.95) -> Interval | None:
    """Student's interval for the mean, or None if there are fewer than two values."""
    if len(values) < 2:
        return None
    half = t_critical(len(values) - 1, confidence) * standard_error(values)
    mean = float(np.mean(values))
    return mean - half, mean + half


def binary_outcomes(scores: ArrayLike) -> Interval | None:
    """The scores of a failure and a success, if the mean is a rate: 0 or 1, 0 or c, or ±c."""
    values = np.unique(scores).tolist()
    if set(values) <= {0, 1}:
        return 0.0, 1.0
    all_or_nothing = len(values) == 2 and (0 in values or sum(values) == 0)
    return (values[0], values[1]) if all_or_nothing and np.size(scores) > 2 else None


def binomial_interval(successes: float, trials: float, confidence: float) -> Interval:
    """Clopper and Pearson's exact interval for a rate. The counts need not be whole."""
    from scipy.special import betaincinv

    failures, tail = trials - successes, (1 - confidence) / 2
    low = betaincinv(successes, failures + 1, tail) if successes > 0 else 0
    high = betaincinv(successes + 1, failures, 1 - tail) if failures > 0 else 1
    return float(low), float(high)


def mean_interval(scores: ArrayLike, confidence: float = 0.95) -> Interval | None:
    """For the mean of [episodes], or over the seeds of [training seeds, the same episodes].

    None where the scores are too few to show their variance.
    """
    table = np.atleast_2d(scores)
    if outcomes := binary_outcomes(table):
        failure, success = outcomes
        low, high = _rate_interval(table == success, confidence)
        return failure + low * (success - failure), failure + high * (success - failure)
    if np.ptp(table) == 0 and table.shape[1] < EPISODES_FOR_NO_VARIANCE:
        return None
    return t_interval((table.mean(1) if len(table) > 1 else table[0]).tolist(), confidence)


def _rate_interval(successes: np.ndarray, confidence: float) -> Interval:  # [seeds, episodes] bool
    """Seeds that disagree lower the effective number of episodes (Korn and Graubard, 1998)."""
    (seeds, trials), rate = successes.shape, float(successes.mean())
    if error := standard_error(successes.mean(1).tolist()):
        few_seeds = t_critical(math.inf, confidence) / t_critical(seeds - 1, confidence)
        trials = min(trials, rate * (1 - rate) * (few_seeds / error) ** 2)
    return binomial_interval(rate * trials, trials, confidence)
