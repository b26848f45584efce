"""Scales of a dataset's columns, which neither an outlier nor a sensor's last digits can set.

On clean data these are the plain mean, standard deviation and range. Quantiles alone would not do:
they miss a gripper that is closed in 1% of the steps.
"""

import math
from collections.abc import Sequence

import numpy as np

from .errors import InputError

CLIP = 10.0  # standard deviations; keeps a state far from the data from swamping the network
MAX_ROUNDING = 0.015  # of a deviation, as when float32 has 20 values to each
MIN_ROWS = 50  # to tell an outlier, or noise, from the rest
# Up to this share of a column's values are outliers, if they lie beyond the rest by so many times
# its range, and by so much. The last spares a switch whose resting value has a little noise.
FENCES = ((0.001, 10, 0), (0.005, 1000, 1000))
# What loggers write for "no reading". Nines are also common as penalties, so rewards may be those.
INTEGER_LIMITS = (2**15 - 1, 2**15, 2**16 - 1, 2**31, 2**32)
SENTINELS = (*INTEGER_LIMITS, 999, 9999, 99999, 999999)


def mean_and_scale(values: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Standardise columns [N, C] as `(values - mean) / scale`, and clip the result to ±CLIP.

    Rows are in order of time, and `targets` [N, T] are what is to be predicted from them.
    """
    inliers = np.ma.masked_array(values, values != (clipped := clip_outliers(values)))
    mean, std = (np.ma.getdata(f(0, dtype=np.float64)) for f in (inliers.mean, inliers.std))
    # A column that is rarely active has a small deviation, but its values must not be clipped.
    peak = np.quantile(np.abs(clipped - mean), 0.9995, axis=0)
    constant = is_constant(clipped, targets)
    return mean, np.where(constant, np.maximum(np.abs(mean), 1), np.maximum(std, peak / CLIP))


def is_constant(values: np.ndarray, targets: np.ndarray) -> np.ndarray:  # [N, C], [N, T] -> [C]
    """But for its last digits. Size alone cannot tell those from a signal in a small unit."""
    size, std = np.abs(values.mean(0, dtype=np.float64)), values.std(0, dtype=np.float64)
    constant = std <= 1e-7 * size + 1e-12  # float32's rounding
    small = ~constant & (std < 1e-3 * np.maximum(size, 1))
    small[small] = is_noise(values[:, small], targets)
    return constant if (constant | small).all() else constant | small


def is_noise(values: np.ndarray, targets: np.ndarray) -> np.ndarray:  # [N, C], [N, T] -> [C]
    """Whether a column is correlated with neither its own last value nor any target."""
    if len(values) < MIN_ROWS or not values.size:
        return np.zeros(values.shape[1], bool)
    x, y = _standard(values), _standard(clip_outliers(targets))
    sums = [(x[1:] * x[:-1]).sum(0)]
    for ours in (x, _standard(np.abs(x))):  # magnitudes show a relation that is not monotonic
        sums += [np.abs(ours.T @ theirs).max(1, initial=0) for theirs in (y, _standard(np.abs(y)))]
    return np.max(sums, axis=0) < 4 * math.sqrt(len(x))  # four standard errors


def check_precision(values: np.ndarray, names: Sequence[str], targets: np.ndarray) -> None:
    """Refuse a column of [N, C] that lies so far from 0 that float32 rounds its changes away."""
    if np.can_cast(values.dtype, np.float32) or not values.size:
        return
    values = clip_outliers(values.astype(np.float64))
    mean, std = values.mean(0), values.std(0)
    lost = (values - values.astype(np.float32)).std(0) > MAX_ROUNDING * std
    # Nearer to 0, or in digits further down, such changes are a simulator's drift.
    lost &= (np.abs(mean) > 10) & (std > np.maximum(1e-6, 1e-12 * np.abs(mean)))
    lost[lost] = ~is_noise(values[:, lost], targets)
    if lost.any():
        column = lost.argmax()
        spacing = np.spacing(np.float32(abs(mean[column])))
        raise InputError(
            f"{names[column]} varies by {std[column]:.2g} around {mean[column]:.0f}, where "
            f"float32, which networks use, has steps of {spacing:.2g}. "
            f"Subtract an offset such as {mean[column]:.0f} from it, in the demos and wherever "
            "the policy acts, or leave it out."
        )


def clip_outliers(values: np.ndarray) -> np.ndarray:  # [N, C]
    """Each column, clipped to the range of its values that are no outliers."""
    fences = [(math.ceil(share * len(values)), *distance) for share, *distance in FENCES]
    limits = [_inlier_range(column, fences, SENTINELS) for column in values.T]
    return values.clip(*np.array(limits, values.dtype).reshape(-1, 2).T)


def clip_reward_outliers(rewards: np.ndarray, final: np.ndarray) -> np.ndarray:  # [N], [N] bool
    """Only an integer's limit. Any other rare, large reward may be what the task is about."""
    clipped = rewards.copy()
    for steps in (final, ~final):
        if steps.any():
            clipped[steps] = rewards[steps].clip(*_inlier_range(rewards[steps], [], INTEGER_LIMITS))
    return clipped


def _inlier_range(
    column: np.ndarray, fences: Sequence[tuple[int, ...]], sentinels: Sequence[int]
) -> tuple[float, float]:
    kept = np.sort(column).astype(np.float64)

    def within(low: float, high: float, margin: float) -> np.ndarray:
        return kept[(low - margin <= kept) & (kept <= high + margin)]

    coded = np.isin(np.abs(kept).astype(np.float32), sentinels)
    if 0 < coded.mean() < 0.5:
        low, high = kept[~coded][[0, -1]]
        # One that is frequent, in an otherwise constant column, is a switch at its full scale.
        if low < high or coded.sum() <= math.ceil(0.005 * len(kept)):
            kept = within(low, high, 10 * (high - low))
    for count, ranges, least in fences if len(kept) >= MIN_ROWS else ():
        low, high = kept[count], kept[-1 - count]
        if not (width := high - low):  # a sparse column: its few other values show its unit
            others = np.sort(np.abs(kept[kept != low] - low))
            width = others[(len(others) - 1) // 2] if len(others) > 1 else 1e3 * max(abs(low), 1)
        kept = within(low, high, max(ranges * width, least))
    return kept[0], kept[-1]


def _standard(values: np.ndarray) -> np.ndarray:
    centred = values - values.mean(0, dtype=np.float64)
    return centred / np.maximum(centred.std(0), 1e-30)
