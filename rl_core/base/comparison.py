"""Statistics that compare policies.

Every interval is Student's. A bootstrap over three or five seeds is far too narrow.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

Interval = tuple[float, float]


def interquartile_mean(
    values: ArrayLike, confidence: float = 0.95
) -> tuple[float, Interval | None]:
    """The mean of the middle half, with Tukey and McLaughlin's interval if there is a spread."""
    ordered = np.sort(np.asarray(values, np.float64))
    cut = len(ordered) // 4
    middle = ordered[cut : len(ordered) - cut]
    mean, kept = float(middle.mean()), len(middle)
    if kept < 2:
        return mean, None
    squares = len(ordered) * ordered.clip(middle[0], middle[-1]).var()  # of the winsorised values
    error = math.sqrt(squares / (kept * (kept - 1)))
    half = t_critical(kept - 1, confidence) * error
    return mean, (mean - half, mean + half)


def difference(
    first: np.ndarray,  # [training seeds, episodes]
    second: np.ndarray,  # [training seeds, the same episodes]
    confidence: float = 0.95,
) -> tuple[float, Interval | None]:
    """How far the first's mean return is above the second's.

    The luck of each side's training seeds and the luck of the episodes add up. With one model on
    each side this is the paired t-interval, and with no luck in the episodes it is Welch's.
    """
    by_episode = first.mean(0) - second.mean(0)
    mean = float(by_episode.mean())
    samples = [s for s in (first.mean(1), second.mean(1), by_episode) if len(s) > 1]
    if not samples:
        return mean, None
    variances = np.array([sample.var(ddof=1) / len(sample) for sample in samples])
    if not variances.any():
        return mean, (mean, mean)
    shares = variances / variances.sum()
    freedom = 1 / sum(share**2 / (len(s) - 1) for share, s in zip(shares, samples, strict=True))
    half = t_critical(freedom, confidence) * math.sqrt(variances.sum())
    return mean, (mean - half, mean + half)


def probability_of_improvement(first: ArrayLike, second: ArrayLike) -> float:
    """The chance that a draw from the first is above a draw from the second. Ties count half."""
    first, second = np.asarray(first), np.sort(second)
    below, up_to = (np.searchsorted(second, first, side) for side in ("left", "right"))
    return float((below + up_to).mean() / (2 * len(second)))


def normalized(score: float, random: float | None, expert: float | None) -> float | None:
    """0 at the random policy's score and 1 at the expert's, if the expert's is the higher."""
    if random is None or expert is None or expert <= random:
        return None
    return (score - random) / (expert - random)


def t_critical(freedom: float, confidence: float) -> float:
    from scipy.special import stdtrit  # slow to import, and a cached run needs no interval

    return float(stdtrit(freedom, (1 + confidence) / 2))
