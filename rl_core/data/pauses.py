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
    sample = data.normalizer_steps()
    sample = sample[sample + 2 < data.table.step_offsets[data.episode_of[sample] + 1]]
    if not (len(sample) and data.action_codec.continuous.any()):
        return
    finder = PauseFinder(data, sample)
    pauses = finder.find(max(MIN_LATER_PAUSE, learnable) if horizon > 1 else None)
    if data.corrections:  # a policy that stalled until a takeover says nothing of the demos' waits
        stalls = [p for p in pauses if data.corrections.mistakes[p[0] : p[1]].any()]
        pauses = sorted(set(pauses) - set(stalls))
        steps = [step for start, end, _ in stalls for step in range(start, end)]
        data.leave_out(np.array(steps, int), "the policy had stalled")
    idle = [finder.starts_motion(*p) and not _is_rewarded(data.table.rewards, *p) for p in pauses]
    if 2 * sum(idle) > len(pauses):  # all or none, as a choice among them would bias the rest
        steps = np.concatenate([np.arange(start, end) for start, end, _ in pauses])
        data.leave_out(steps, "they are pauses that no change in the observation ended")


class PauseFinder:
    """The `sample` of steps, each with two more in its episode, shows what is only noise."""

    def __init__(self, data: TrainingData, sample: np.ndarray) -> None:
        self.data, self.vectors = data, data.vectors(sample)
        self.actions = data.columns["actions"].reshape(len(data.episode_of), -1)
        tolerance = _tolerance(self.actions.__getitem__, sample, self.vectors, floor=1e-5)
        self.action_tolerance = data.action_codec.continuous * tolerance
        self.tolerance = _tolerance(data.vectors, sample, self.actions[sample], floor=1e-2)
        # A depth has no fixed unit, so any change in one counts.
        self.pixel_tolerance = PIXEL_TOLERANCE if data.image_packer.dtype == np.uint8 else 0
        # These columns always change, so they are ignored unless they prove to be cues.
        self.noise = is_noise(self.vectors, self.actions[sample])
        self.clocks = _steady_rise(self.vectors, data.vectors(sample + 1))
        for part in data.vector_packer.parts:
            if not isinstance(part.space, Box):
                self.tolerance[part.columns], self.noise[part.columns] = 0, False
        self.ignored = self.noise | self.clocks
        # An episode that is all a pause, and that a step limit cut off, joins the next one.
        episodes = zip(pairwise(data.table.step_offsets[:-1]), data.table.endings, strict=False)
        stops = [e[1] for e, ending in episodes if ending == "terminated" or not self._goes_on(*e)]
        self.episodes = list(pairwise([0, *stops, len(self.actions)]))

    def find(self, min_later_pause: int | None) -> list[Span]:
        """Without `min_later_pause`, only those before an episode's first movement."""
        clocks = np.flatnonzero(self.clocks)
        if len(clocks) and _are_timed(self.data, self._spans(None), clocks):
            self.ignored = self.noise
        if not (pauses := self._spans(min_later_pause)):
            return []
        # What looks like noise is a cue if it stands out where the waits end: by 4 standard errors.
        at_ends = self.data.vectors(np.array(pauses)[:, 1])
        shift = (at_ends - self.vectors.mean(0, np.float64)).mean(0)
        cues = self.noise & (np.abs(shift) * len(pauses) ** 0.5 > 4 * self.vectors.std(0))
        self.ignored = self.ignored & ~cues
        return self._spans(min_later_pause) if cues.any() else pauses

    def starts_motion(self, start: int, end: int, stop: int) -> bool:
        """A robot goes on moving, where an operator acts once and waits again."""
        step, limit = self._first_change(start, stop), min(stop, end + MOTION)
        for _ in range(2):
            step = self._first_change(step, limit)
        return step < limit and bool(self._moved(np.r_[start, end:step])[1:].all())

    def _spans(self, min_later_pause: int | None) -> list[Span]:
        repeats = np.all(np.abs(np.diff(self.actions, axis=0)) <= self.action_tolerance, axis=1)
        found = []
        for first, stop in self.episodes:
            moved = self._moved(slice(first, stop))
            first_move, end = first + int(moved.argmax()), first
            last = stop - MIN_PAUSE if min_later_pause and moved.any() else first_move
            for start in (first + np.flatnonzero(repeats[first : max(first, last)])).tolist():
                shortest = MIN_PAUSE if start < first_move else min_later_pause or stop
                if start < end or self._moved(slice(start, start + shortest)).any():
                    continue
                end = self._first_change(start, stop)
                still = np.flatnonzero(~self._moved(slice(start, end)))[-1] + 1
                if shortest <= still and start + still < end < stop:
                    found.append((start, start + still, stop))
        return found

    def _moved(self, steps: slice | np.ndarray) -> np.ndarray:
        """Whether each one's action differs from the first one's."""
        return _differs(self.actions[steps], self.action_tolerance)

    def _first_change(self, start: int, stop: int) -> int:
        """The first step whose observation differs from that of `start`; or `stop`."""
        tolerance = np.where(self.ignored, np.inf, self.tolerance)
        for first in range(start + 1, stop, 16):
            steps = np.r_[start, first : min(first + 16, stop)]
            changed = _differs(self.data.vectors(steps), tolerance)
            changed |= _differs(self.data.images(steps).astype(np.float32), self.pixel_tolerance)
            changed |= _differs(self.data.instructions.codes(self.data.rows(steps)), 0)
            if changed.any():
                return int(steps[changed.argmax()])
        return stop

    def _goes_on(self, first: int, stop: int) -> bool:
        still = not self._moved(slice(first, stop)).any()
        return still and self._first_change(first, stop + 1) > stop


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
