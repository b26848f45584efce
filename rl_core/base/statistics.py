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


def mean_interval(
    scores: ArrayLike, confidence: float = 0.95, tasks: Sequence[str] | None = None
) -> Interval | None:
    """For the mean of [episodes], or over the seeds of [training seeds, the same episodes].

    `tasks` names each episode's. They are fixed strata of one size, so the differences between them
    add no variance. None where the scores are too few to show their variance.
    """
    table = np.atleast_2d(scores)
    if outcomes := binary_outcomes(table):
        failure, success = outcomes
        low, high = _rate_interval(table == success, confidence, tasks)
        return failure + low * (success - failure), failure + high * (success - failure)
    if np.ptp(table) == 0 and table.shape[1] < EPISODES_FOR_NO_VARIANCE:
        return None
    if len(table) > 1 or tasks is None:
        return t_interval((table.mean(1) if len(table) > 1 else table[0]).tolist(), confidence)
    unit, mean = unit_of(table), float(table.mean())
    half = half_width(stratum_variances(table[0] / unit, tasks), confidence) * unit
    return (mean - half, mean + half) if half or table.size >= EPISODES_FOR_NO_VARIANCE else None


def by_task(values: ArrayLike, tasks: Sequence[str]) -> dict[str, np.ndarray]:
    """Splits the last axis, which is the episodes'."""
    values, names = np.asarray(values), np.array(tasks)
    return {task: values[..., names == task] for task in dict.fromkeys(tasks)}


def stratum_variances(values: np.ndarray, tasks: Sequence[str] | None) -> list[tuple[float, int]]:
    """The samples whose means add up to that of [episodes], as `half_width` takes them."""
    strata = list(by_task(values, tasks).values()) if tasks else [values]
    if min(map(len, strata)) < 2:  # the variance between tasks then stands in, and is no smaller
        strata = [values]
    return [(s.var(ddof=1) * (len(s) / len(values)) ** 2, len(s)) for s in strata if len(s) > 1]


def half_width(samples: Sequence[tuple[float, int]], confidence: float) -> float:
    """Of a sum of means, each given by its sample's variance and size (Welch–Satterthwaite)."""
    variances = [variance / size for variance, size in samples]
    if not (total := sum(variances)):
        return 0.0
    shares = zip(variances, samples, strict=True)
    freedom = 1 / sum((variance / total) ** 2 / (size - 1) for variance, (_, size) in shares)
    return t_critical(freedom, confidence) * math.sqrt(total)


def _rate_interval(
    successes: np.ndarray,  # [seeds, episodes] bool
    confidence: float,
    tasks: Sequence[str] | None,
) -> Interval:
    """By the effective number of episodes (Korn and Graubard, 1998).

    Tasks whose rates differ raise it, and seeds that disagree lower it.
    """
    (seeds, trials), rate = successes.shape, float(successes.mean())
    if tasks:
        strata = by_task(successes.mean(0), tasks).values()
        # Half a success and half a failure more, as a few episodes cannot show a variance of 0.
        rates = np.array([(stratum.sum() + 0.5) / (len(stratum) + 1) for stratum in strata])
        trials *= max(1, rate * (1 - rate) / float(np.mean(rates * (1 - rates))))
    if error := standard_error(successes.mean(1).tolist()):
        few_seeds = t_critical(math.inf, confidence) / t_critical(seeds - 1, confidence)
        trials = min(trials, rate * (1 - rate) * (few_seeds / error) ** 2)
    return binomial_interval(rate * trials, trials, confidence)
