"""Pauses that the demonstrator ended with no cue in the observation.

One observation then has many labels that say "stay" and one that says "go", so a clone stays for
ever. A wait that ends when the observation changes is no such pause, and is learned. Nor are
the waits in a log of decisions, where doing nothing is the policy.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
from gymnasium.spaces import Box

from ..base.scales import is_noise, mean_and_scale
from .training_data import TrainingData

MIN_PAUSE = 2  # steps, at an episode's start
MIN_LATER_PAUSE = 8
MOTION = 10  # steps after a pause, in which the observation must go on changing
PIXEL_TOLERANCE = 40  # of 255: above a camera's noise and a codec's
Span = tuple[int, int, int]  # the steps at which a pause starts and ends, and its episode stops
Reader = Callable[[np.ndarray], np.ndarray]  # steps [N] -> values [N, C]


def leave_out_pauses(data: TrainingData, horizon: int, learnable: int) -> None:
    """Later than the start, only for chunks: a controller that holds a steady state means to.

    A wait of under `learnable` steps fits in the history or in a chunk, and is learned as it is.
    """
    steps = _find_pauses(data, max(MIN_LATER_PAUSE, learnable) if horizon > 1 else None)
    data.leave_out(steps, "they are pauses that no change in the observation ended")


def _find_pauses(data: TrainingData, min_later_pause: int | None) -> np.ndarray:
    """Their steps. Without `min_later_pause`, only those before an episode's first movement."""
    offsets, sample = data.table.step_offsets, data.sample()
    sample = sample[sample + 2 < offsets[data.episode_of[sample] + 1]]
    if not len(sample) or not data.action_codec.continuous.any():
        return sample[:0]
    actions = data.columns["actions"].reshape(offsets[-1], -1)
    vectors, labels = data.vectors(sample), actions[sample]
    seen_tolerance = _tolerance(data.vectors, sample, labels, floor=1e-2)
    noise = np.flatnonzero(is_noise(vectors, labels))
    with_noise, seen_tolerance[noise] = seen_tolerance[noise], np.inf
    for part in data.vector_packer.parts:
        if not isinstance(part.space, Box):
            seen_tolerance[part.columns] = 0
    tolerance = data.action_codec.continuous * _tolerance(
        actions.__getitem__, sample, vectors, 1e-5
    )

    # A depth has no fixed unit, so any change in one counts.
    pixel_tolerance = PIXEL_TOLERANCE if data.image_packer.dtype == np.uint8 else 0

    def first_change(start: int, stop: int) -> int:
        """The first step whose observation differs from that of `start`; or `stop`."""
        for first in range(start + 1, stop, 16):
            steps = np.r_[start, first : min(first + 16, stop)]
            changed = _differs(data.vectors(steps), seen_tolerance)
            changed |= _differs(data.images(steps).astype(np.float32), pixel_tolerance)
            if changed.any():
                return int(steps[changed.argmax()])
        return stop

    def spans(later: int | None) -> list[Span]:
        found = []
        for first, stop in pairwise(edges):
            moved = _differs(actions[first:stop], tolerance)
            first_move = first + int(moved.argmax())
            last = stop - MIN_PAUSE if later and moved.any() else first_move
            end = first
            for start in (first + np.flatnonzero(repeats[first : max(first, last)])).tolist():
                shortest = MIN_PAUSE if start < first_move else later or stop
                if start < end or _differs(actions[start : start + shortest], tolerance).any():
                    continue
                end = first_change(start, stop)
                still = np.flatnonzero(~_differs(actions[start:end], tolerance))[-1] + 1
                if shortest <= still and start + still < end < stop:
                    found.append((start, start + still, stop))
        return found

    def starts_motion(start: int, end: int, stop: int) -> bool:
        """A robot goes on moving, where an operator acts once and waits again."""
        step, limit = first_change(start, stop), min(stop, end + MOTION)
        for _ in range(2):
            step = first_change(step, limit)
        held = ~_differs(actions[np.r_[start, end : min(step, limit)]], tolerance)[1:]
        return step < limit and not held.any()

    def goes_on(first: int, stop: int) -> bool:
        """Whether an episode is all a pause, which a step limit cut off from the next episode."""
        still = not _differs(actions[first:stop], tolerance).any()
        return still and first_change(first, stop + 1) > stop

    repeats = np.asarray((np.abs(np.diff(actions, axis=0)) <= tolerance).all(1))  # at t + 1
    clocks = np.flatnonzero(_steady_rise(vectors, data.vectors(sample + 1)))
    with_clocks, seen_tolerance[clocks] = seen_tolerance[clocks], np.inf
    cuts = zip(pairwise(offsets[:-1].tolist()), data.table.endings, strict=False)
    edges = [0, *(s for (f, s), e in cuts if e == "terminated" or not goes_on(f, s)), len(actions)]
    if len(clocks) and _are_timed(data, spans(None), clocks):
        seen_tolerance[clocks] = with_clocks
    if (pauses := spans(min_later_pause)) and len(noise):
        # What looks like noise is a cue if it stands out where the waits end: by 4 standard errors.
        shift = (data.vectors(np.array(pauses)[:, 1]) - vectors.mean(0, np.float64)).mean(0)
        if (cues := (np.abs(shift) * len(pauses) ** 0.5 > 4 * vectors.std(0))[noise]).any():
            seen_tolerance[noise[cues]] = with_noise[cues]
            pauses = spans(min_later_pause)
    idle = [
        starts_motion(*pause) and not _is_rewarded(data.table.rewards, *pause) for pause in pauses
    ]
    if 2 * sum(idle) <= len(pauses):  # all or none, as a choice among them would bias the rest
        return sample[:0]
    return np.concatenate([np.arange(start, end) for start, end, _ in pauses])


def _is_rewarded(rewards: np.ndarray | None, start: int, end: int, stop: int) -> bool:
    """Whether the wait earns something, or costs less than what follows it."""
    if rewards is None or not rewards[start:end].any():
        return False
    return (
        rewards[start:end].max() > 0 or rewards[start:end].mean() > rewards[end:stop].mean() + 1e-9
    )


def _steady_rise(now: np.ndarray, following: np.ndarray) -> np.ndarray:  # [N, C] -> [C]
    """The columns that are clocks."""
    low, high = np.quantile(following - now, [0.05, 0.95], axis=0)
    return (low > 0) & (high < 3 * low)


def _are_timed(data: TrainingData, waits: list[Span], clocks: np.ndarray) -> bool:
    """Whether a clock tells when they end, by itself or with what else is observed."""
    if not waits:
        return True
    before, after = (data.vectors(s).astype(np.float64) for s in np.array(waits).T[:2])
    others = np.delete(before - before.mean(0), clocks, axis=1)
    errors = after[:, clocks] - after[:, clocks].mean(0)
    if len(waits) > 4 * others.shape[1]:
        errors -= others @ np.linalg.lstsq(others, errors, rcond=None)[0]
    return bool((errors.std(0) < 0.2 * (after - before)[:, clocks].mean(0)).any())


def _differs(rows: np.ndarray, tolerance: np.ndarray | int) -> np.ndarray:  # [N, C] -> [N]
    """From the first row."""
    return (np.abs(rows - rows[0]) > tolerance).any(1)


def _tolerance(read: Reader, steps: np.ndarray, targets: np.ndarray, floor: float) -> np.ndarray:
    """Eight deviations of each column's noise, and at least `floor` times its scale."""
    values, following, third = (read(steps + ahead) for ahead in range(3))
    _, scale = mean_and_scale(values, targets)
    # Smooth motion has hardly any second difference. Of noise, 5% are under 0.15 deviations.
    second = np.abs(values - 2.0 * following + third)
    noise = np.quantile(second, 0.05, axis=0) / 0.15
    tick = np.min(second, axis=0, where=second > floor * scale, initial=np.inf)  # of an encoder
    flicker = np.minimum(2.5 * tick, scale / 100)
    # Ticks may be added to values of any size. They show where a column jumps and comes right back.
    jumps = np.abs(following - values)
    back = (jumps > 1e-5 * scale) & (np.abs(third - values) < jumps / 100)
    for column in np.flatnonzero(back.mean(0) > 0.01):
        if (jump := np.median(jumps[back[:, column], column])) < scale[column] / 25:
            flicker[column] = max(flicker[column], 2.5 * jump)
    # A column that is drawn anew at each step looks like nothing but noise, and may yet be a cue.
    drawn_anew = jumps.mean(0) > scale
    noise = np.where(drawn_anew, 0, noise)
    return np.max([8 * noise, flicker, floor * scale], axis=0)
