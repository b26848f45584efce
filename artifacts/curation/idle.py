"""Stretches in which neither the state nor the action moves: at the ends, and in between."""

from collections.abc import Iterator

import numpy as np
from scipy.ndimage import maximum_filter1d, minimum_filter1d

from .signals import Finding, Signals, longest_runs


def idle_steps(signals: Signals) -> np.ndarray:  # [E, 2]
    """At each episode's start and end. One that never moves is all start."""
    columns = ~_clocks(signals)
    # A joint may sag or settle while its target stands still.
    tolerance = (signals.tolerance * np.where(signals.targets >= 0, 5, 1))[columns]
    idle = []
    for track, scale in zip(signals.tracks, signals.scales, strict=True):
        values = track.values[:, columns] / scale
        start = _rest(values, tolerance)
        if start == len(values) - 1:
            idle.append((track.steps, 0))
        else:
            idle.append((start, min(_rest(values[::-1], tolerance), track.steps - start - 1)))
    return _without_holds(signals, np.array(idle))


def find_idle(signals: Signals) -> Iterator[Finding]:
    idle = idle_steps(signals)
    # Where every demonstrator waits, a long wait is still flagged, but other faults come first.
    severities = idle / np.maximum(signals.min_steps, 2 * signals.usual(idle))
    flagged = (severities >= 1) | (idle >= 2 * signals.min_steps)
    for index, side in np.argwhere(flagged).tolist():
        steps, flag = idle[index, side], ("idle start", "idle end")[side]
        if steps == signals.tracks[index].steps:
            yield Finding(index, max(10, severities[index, side]), flag, "nothing ever moves")
        else:
            yield Finding(index, severities[index, side], flag, f"{steps} steps")
    yield from _pauses(signals)


def window_ranges(values: np.ndarray, size: int) -> np.ndarray:  # [T, C] -> [T, C]
    return maximum_filter1d(values, size, axis=0) - minimum_filter1d(values, size, axis=0)


def _pauses(signals: Signals) -> Iterator[Finding]:
    """People stop to think, so only a pause that is far longer than the others' counts."""
    size, columns, found = signals.min_steps, ~_clocks(signals), []
    for track, scale in zip(signals.tracks, signals.scales, strict=True):
        moved = window_ranges(track.values / scale, size) > signals.tolerance / 2
        still = np.count_nonzero(moved[:, columns], axis=1) == 0
        between = np.maximum.accumulate(~still) & np.maximum.accumulate(~still[::-1])[::-1]
        (windows,), (end,) = longest_runs((still & between)[:, None])
        found.append((windows and windows + size - 1, max(0, end - windows - size // 2)))
    lengths = np.array(found)[:, 0]
    severities = lengths / np.maximum(2 * size, 2 * signals.usual(lengths))
    for index in np.flatnonzero(severities >= 1).tolist():
        yield Finding(
            index, severities[index], "pause", "{} steps from step {}".format(*found[index])
        )


def _rest(values: np.ndarray, tolerance: np.ndarray) -> int:
    """The last row before the first movement."""
    distances = (np.abs(values - values[0]) / np.maximum(tolerance, 1e-20)).max(1, initial=0)
    if distances.max() <= 1:
        return len(values) - 1
    row = int((distances > 1).argmax()) - 1
    while row and distances[row] > distances[row - 1] + 0.02:  # a movement starts slowly
        row -= 1
    return row


def _clocks(signals: Signals) -> np.ndarray:  # [columns] bool
    """The columns that rise by the same amount at every step, whatever the robot does."""
    changes = np.concatenate([np.diff(track.values[:200], axis=0) for track in signals.tracks])
    if not len(changes):
        return np.zeros(len(signals.names), bool)
    low, high = np.quantile(changes, [0.02, 0.98], axis=0)
    return (low > 0) & (high < 1.1 * low) & ~signals.is_action


def _without_holds(signals: Signals, idle: np.ndarray) -> np.ndarray:
    """Where most episodes end at rest, for more reward than before, to hold still is the task."""
    holds = np.zeros(len(idle))
    for index, (track, (_, end)) in enumerate(zip(signals.tracks, idle, strict=True)):
        if track.rewards is not None and end >= signals.min_steps:
            holds[index] = track.rewards[-end:].mean() > track.rewards[:-end].mean() + 1e-9
    is_task = (signals.usual(holds) if signals.groups else holds) > 0
    never_moves = idle[:, 0] == [track.steps for track in signals.tracks]  # it starts at its goal
    return np.where(np.stack([is_task & never_moves, is_task], axis=1), 0, idle)
