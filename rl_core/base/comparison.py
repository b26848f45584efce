"""Statistics that compare policies.

Intervals are Student's, or exact for a rate. A bootstrap over a few seeds is far too narrow.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from .statistics import (
    Interval,
    binary_outcomes,
    binomial_interval,
    half_width,
    stratum_variances,
    t_critical,
    unit_of,
)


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
    winsorised, unit = ordered.clip(middle[0], middle[-1]), unit_of(middle)
    error = unit * math.sqrt(len(ordered) * (winsorised / unit).var() / (kept * (kept - 1)))
    half = t_critical(kept - 1, confidence) * error
    return mean, (mean - half, mean + half)


def difference(
    first: np.ndarray,  # [training seeds, episodes]
    second: np.ndarray,  # [training seeds, the same episodes]
    confidence: float = 0.95,
    tasks: Sequence[str] | None = None,  # each episode's; they are fixed strata of one size
) -> tuple[float, Interval | None]:
    """How far the first's mean return is above the second's.

    The variances over each side's training seeds and over episodes add up. With one model on each
    side this is the paired t-interval, and with no variance over episodes it is Welch's.
    """
    unit = unit_of(first, second)
    first, second = first / unit, second / unit
    by_episode = first.mean(0) - second.mean(0)
    mean = float(by_episode.mean()) * unit
    samples = [(s.var(ddof=1), len(s)) for s in (first.mean(1), second.mean(1)) if len(s) > 1]
    samples += stratum_variances(by_episode, tasks)
    if not samples:
        return mean, None
    half = half_width(samples, confidence) * unit
    return mean, (mean - half, mean + half)


def score_difference(
    first: np.ndarray,  # [training seeds, episodes]
    second: np.ndarray,  # [training seeds, the same episodes]
    confidence: float = 0.95,
    tasks: Sequence[str] | None = None,
) -> tuple[float, Interval | None]:
    """As `difference`, but exact where each episode is only won, lost or tied."""
    mean, student = difference(first, second, confidence, tasks)
    if (exact := sign_interval(first, second, confidence)) is None:
        return mean, student
    if student is None or len(first) == len(second) == 1:
        return mean, exact
    low, high = min(student[0], exact[0]), max(student[1], exact[1])  # the seeds vary too
    if outcomes := binary_outcomes(np.vstack([first, second])):
        low, high = max(low, outcomes[0] - outcomes[1]), min(high, outcomes[1] - outcomes[0])
    return mean, (low, high)


def sign_interval(first: np.ndarray, second: np.ndarray, confidence: float) -> Interval | None:
    """For the mean difference, if all differences that are not 0 have one size; else None.

    That is so for rates, and where there is no variance. It is above 0 just where the exact sign
    test passes, which for rates is McNemar's.
    """
    by_episode = first.mean(0) - second.mean(0)
    if outcomes := binary_outcomes(np.vstack([first, second])):
        size = outcomes[1] - outcomes[0]
    else:
        size = float(np.abs(by_episode).max())
        seeds_agree = not (np.ptp(first, axis=0).any() or np.ptp(second, axis=0).any())
        if not (size and seeds_agree and np.allclose(np.abs(by_episode[by_episode != 0]), size)):
            return None
    wins, losses = (float((side * by_episode / size).clip(0).sum()) for side in (1, -1))
    # The difference is the share of episodes that are not tied, times their mean sign.
    untied = binomial_interval(wins + losses, len(by_episode), confidence)
    won = binomial_interval(wins, wins + losses, confidence)
    corners = [size * share * (2 * rate - 1) for share in untied for rate in won]
    return min(corners), max(corners)


def seeds_to_decide(
    first: np.ndarray,
    second: np.ndarray,
    confidence: float,
    most: int,
    tasks: Sequence[str] | None = None,
) -> int | None:
    """How many more seeds would lift `difference`'s interval above 0, were all else to stay.

    Each side of several seeds gets that many. None if `most` would not do.
    """
    unit = unit_of(first, second)
    sides = [side / unit for side in (first, second)]
    by_episode = sides[0].mean(0) - sides[1].mean(0)
    growing, episodes = [side for side in sides if len(side) > 1], len(by_episode)
    # The variance over episodes has a part that averages out over seeds, and a part that stays.
    noises = [(_residual_variance(side), len(side)) for side in growing if episodes > 1]
    residual = sum(noise / seeds for noise, seeds in noises)
    variance = episodes * sum(part / size for part, size in stratum_variances(by_episode, tasks))
    for more in range(1, most + 1) if growing else ():
        parts = [(side.mean(1).var(ddof=1), len(side) + more) for side in growing]
        left = sum(noise / (seeds + more) for noise, seeds in noises)
        if episodes > 1:
            parts.append((max(variance - residual, 0) + left, episodes))
        if half_width(parts, confidence) < by_episode.mean():
            return more
    return None


def _residual_variance(table: np.ndarray) -> float:
    """Of what neither the seed nor the episode explains."""
    residuals = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
    return float((residuals**2).sum() / ((table.shape[0] - 1) * (table.shape[1] - 1)))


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
