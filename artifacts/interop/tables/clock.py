"""What one unit's times say of its rows: their order, and the gaps between them."""

import numpy as np

# In usual steps. Where a logger keeps time, one lost row is a gap.
STEADY_GAP, UNSTEADY_GAP = 1.75, 20
STEADY = 0.8  # the share of steps that are near the usual one, on a steady clock


def usual_step(steps: np.ndarray) -> float:
    forward = steps[steps > 0]
    return float(np.quantile(forward, 0.5, method="lower")) if len(forward) else np.inf


def steadiness(steps: np.ndarray) -> float:
    """The share of forward steps that are near the usual one, leaving long gaps aside."""
    ratios = steps[steps > 0] / usual_step(steps)
    return float(np.mean(np.abs(ratios[ratios < UNSTEADY_GAP] - 1) < 0.25)) if len(ratios) else 0


def largest_step(steps: np.ndarray) -> float:
    """Anything longer is a gap."""
    return usual_step(steps) * (STEADY_GAP if steadiness(steps) > STEADY else UNSTEADY_GAP)


def direction(steps: np.ndarray) -> int:
    """1 if rows with these steps in time are oldest first, -1 if newest first, 0 if shuffled."""
    steps = steps[np.abs(steps) > 0]
    for sign in (1, -1):
        forward = np.mean(steps * sign > 0) if len(steps) else 1
        # A counter that starts again in each short episode often goes back, and is steady.
        if forward >= 0.75 or (len(steps) >= 20 and forward * steadiness(steps * sign) > 0.6):
            return sign
    return 0


def true_order(time: np.ndarray, shard: np.ndarray, one_unit: bool) -> np.ndarray:
    """The order of rows that come as their files hold them.

    Sorting repairs rows that were written late, or dealt out among files. But where the clock was
    put back or a stamp is wrong, it would make steps that never happened, and the rows stay as
    they are. With `one_unit`, all the files are known to be of one series.
    """
    known = np.flatnonzero(~np.isnan(time))
    if len(known) < len(time):  # a row with no time stays behind the row before it
        rank = np.full(len(time) + 1, -1)
        rank[known[true_order(time[known], shard[known], one_unit)]] = np.arange(len(known))
        before = np.maximum.accumulate(np.where(np.isnan(time), -1, np.arange(len(time))))
        return np.argsort(rank[before], kind="stable")
    rows = np.arange(len(time))
    if (np.diff(time) >= 0).all():
        return rows
    # Files may be named in any order.
    files = sorted(np.split(rows, np.flatnonzero(np.diff(shard)) + 1), key=lambda f: time[f[0]])
    if (np.diff(time[[row for file in files for row in (file[0], file[-1])]])[1::2] > 0).all():
        rows = np.concatenate(files)
    return rows[_mended(time[rows], shard[rows], one_unit)]


def _mended(time: np.ndarray, shard: np.ndarray, one_unit: bool) -> np.ndarray:
    rows, order = np.arange(len(time)), np.argsort(time, kind="stable")
    logged, steps = np.diff(time)[np.diff(shard) == 0], np.diff(time[order])
    if len(logged) >= 20 and direction(logged) < 1:
        return order
    moved = np.diff(order)  # 1 where two rows were neighbours already
    repeats, steady = (steps[moved != 1] == 0).any(), steadiness(steps) > STEADY
    if (logged >= 0).all():  # each file is in order
        better = steadiness(steps) - steadiness(logged)
        dealt = (steady and better > 0.2) or (one_unit and not repeats and better > -0.2)
        return order if dealt else rows
    ratios = steps / usual_step(logged)
    squeezed = (moved != 1) & (ratios < 0.75)  # rows of two stretches now alternate
    holes = (moved > 1) & (np.abs(ratios - moved) < 0.25)  # rows were taken from where they fit
    # A clock that was put back may run up to just where it began.
    inner = np.pad(moved == 1, 2)
    wraps = (moved < 0) & (ratios < STEADY_GAP) & inner[:-4] & inner[1:-3] & inner[3:-1] & inner[4:]
    return order if steady and not (repeats or (squeezed | holes | wraps).any()) else rows


def parallel_files(time: np.ndarray, shard: np.ndarray) -> np.ndarray:
    """The last rows of files that end with the file before: the next could go on from either."""
    last = np.flatnonzero(np.diff(shard))
    together = np.abs(np.diff(time[last])) < 0.75 * usual_step(np.diff(time))
    return last[1:][together]
