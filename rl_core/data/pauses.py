"""Pauses that the demonstrator ended with no cue in the observation.

One observation then has many labels that say "stay" and one that says "go", so a clone stays for
ever. A wait that ends when the observation changes is no such pause, and is learned.
"""

from collections.abc import Callable

import numpy as np
from gymnasium.spaces import Box

from ..base.scales import is_noise, mean_and_scale
from .normalisers import fitted_steps
from .training_data import TrainingData

MIN_PAUSE = 2  # steps, at an episode's start
PIXEL_TOLERANCE = 40  # of 255: above a camera's noise and a codec's
Reader = Callable[[np.ndarray], np.ndarray]  # steps [N] -> values [N, C]


def find_pauses(data: TrainingData, min_later_pause: int | None) -> np.ndarray:
    """Their steps. Without `min_later_pause`, only those before an episode's first movement."""
    offsets, sample = data.table.step_offsets, fitted_steps(data)
    sample = sample[sample + 2 < offsets[data.episode_of[sample] + 1]]
    if not len(sample):
        return sample
    actions = data.columns["actions"].reshape(offsets[-1], -1)
    vectors, labels = data.vectors(sample), actions[sample]
    seen_tolerance = _tolerance(data.vectors, sample, labels, floor=1e-2)
    seen_tolerance[is_noise(vectors, labels)] = np.inf
    for part in data.vector_packer.parts:
        if not isinstance(part.space, Box):
            seen_tolerance[part.columns] = 0
    tolerance = data.action_codec.continuous * _tolerance(
        actions.__getitem__, sample, vectors, 1e-5
    )

    def first_change(start: int, stop: int) -> int:
        """The first step whose observation differs from that of `start`; or `stop`."""
        for first in range(start + 1, stop, 16):
            steps = np.r_[start, first : min(first + 16, stop)]
            changed = _differs(data.vectors(steps), seen_tolerance)
            changed |= _differs(data.pictures(steps).astype(np.int16), PIXEL_TOLERANCE)
            if changed.any():
                return int(steps[changed.argmax()])
        return stop

    repeats = np.asarray((np.abs(np.diff(actions, axis=0)) <= tolerance).all(1))  # at t + 1
    pauses = [sample[:0]]
    for first, stop in zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True):
        moved = _differs(actions[first:stop], tolerance)
        first_move = first + int(moved.argmax())
        last = stop - MIN_PAUSE if min_later_pause and moved.any() else first_move
        end = first
        for start in (first + np.flatnonzero(repeats[first : max(first, last)])).tolist():
            shortest = MIN_PAUSE if start < first_move else min_later_pause or stop
            if start < end or _differs(actions[start : start + shortest], tolerance).any():
                continue
            end = first_change(start, stop)
            still = np.flatnonzero(~_differs(actions[start:end], tolerance))[-1] + 1
            if shortest <= still and start + still < end < stop:
                pauses.append(np.arange(start, start + still))
    return np.concatenate(pauses)


def _differs(rows: np.ndarray, tolerance: np.ndarray | int) -> np.ndarray:  # [N, C] -> [N]
    """From the first row."""
    return (np.abs(rows - rows[0]) > tolerance).any(1)


def _tolerance(read: Reader, steps: np.ndarray, targets: np.ndarray, floor: float) -> np.ndarray:
    """Eight deviations of each column's noise, and at least `floor` times its scale."""
    values, following = read(steps), read(steps + 1)
    _, scale = mean_and_scale(values, targets)
    # Smooth motion has hardly any second difference. Of noise, 5% are under 0.15 deviations.
    second = np.abs(values - 2.0 * following + read(steps + 2))
    noise = np.quantile(second, 0.05, axis=0) / 0.15
    tick = np.min(second, axis=0, where=second > floor * scale, initial=np.inf)  # of an encoder
    flicker = np.minimum(2.5 * tick, scale / 100)
    # A column that is drawn anew at each step looks like nothing but noise, and may yet be a cue.
    drawn_anew = np.abs(following - values).mean(0) > scale
    noise = np.where(drawn_anew, 0, noise)
    return np.max([8 * noise, flicker, floor * scale], axis=0)
