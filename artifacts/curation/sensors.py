"""Faults of the recording: frozen cameras, gaps in time, other units, jumps and stuck joints."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from ..datasets.wording import listed
from .idle import window_ranges
from .signals import Finding, Signals, Track, longest_runs
from .thumbnails import Thumbnails

CODEC_NOISE = 3  # of 255, in a thumbnail: a frozen image changes at a key frame
MOVEMENT = 0.1  # of a column's range


def find_frozen_cameras(signals: Signals) -> Iterator[Finding]:
    """The image stays the same while the robot moves. It may also have left the camera's view,
    so a stretch counts if the other episodes have none like it."""
    for name in signals.tracks[0].cameras:
        changes = [np.abs(np.diff(t.cameras[name].images, axis=0)).max(1) for t in signals.tracks]
        usual_change = np.quantile(every, 0.75) if len(every := np.concatenate(changes)) else 0
        noise = np.clip(CODEC_NOISE, usual_change / 20, usual_change / 4) + 1e-6
        spans = np.array([_frozen_span(signals, t, t.cameras[name], noise) for t in signals.tracks])
        lengths = spans[:, 1] - spans[:, 0]
        severities = lengths / np.maximum(signals.min_steps, 3 * signals.usual(lengths, 0.5))
        for index, track in enumerate(signals.tracks):
            if lengths[index] == np.ptp(track.cameras[name].rows) >= signals.min_steps:
                yield Finding(index, 10, "frozen camera", f"{name}, throughout")
            elif severities[index] >= 1:
                where = "{}, steps {} to {}".format(name, *spans[index])
                yield Finding(index, 1 + severities[index], "frozen camera", where)


def find_gaps(signals: Signals) -> Iterator[Finding]:
    ticks = {i: np.diff(t.times) for i, t in enumerate(signals.tracks) if t.times is not None}
    every = np.concatenate([[], *ticks.values()])
    if not len(every) or (tick := np.median(every)) <= 0:
        return
    for index, own in ticks.items():
        if len(steps := np.flatnonzero((own > 1.75 * tick) | (own <= 0))):
            lost = np.abs(own[steps] / tick - 1)
            worst = steps[lost.argmax()]
            more = f", and {len(steps) - 1} more" if len(steps) > 1 else ""
            detail = f"{own[worst]:.3g} s after step {worst}{more}"
            yield Finding(index, np.sqrt(lost.sum()), "gap in time", detail)


def find_other_units(signals: Signals) -> Iterator[Finding]:
    for index in np.flatnonzero(np.abs(np.log(signals.scales)) > np.log(25)).tolist():
        detail = f"it moves {signals.scales[index]:.2g} times as far as the others"
        yield Finding(index, 3, "other units", detail)


def find_jumps(signals: Signals) -> Iterator[Finding]:
    """A change that is unlike those on both sides of it, and far larger than that column's
    usual. So a gripper may snap shut, and a foot may hit the ground."""
    changes = [_changes(track.values) for track in signals.tracks]
    spikes = [_spikes(change) for change in changes]
    largest = np.array([spike.max(0, initial=0) for spike in spikes])  # [E, columns]
    # A column that seldom changes, as a switch does, is judged by the times that it does.
    moves = np.abs(np.concatenate([change[:1000] for change in changes]))
    usual = np.array([np.quantile(c[c > 0], 0.98) if c.any() else 0 for c in moves.T])
    if signals.groups:
        is_switch = np.count_nonzero(moves, axis=0) < 0.2 * len(moves)
        usual = np.maximum(signals.usual(largest), usual * is_switch)
    # An unused joint has hardly any range.
    ranges = np.maximum(signals.ranges, 0.05 * np.quantile(signals.ranges, 0.75))
    severities = largest / np.maximum(3 * signals.margin * usual, MOVEMENT * ranges)
    severities *= signals.is_continuous & ~signals.is_visual
    for index, column in enumerate(severities.argmax(1).tolist()):
        if (severity := severities[index, column]) >= 1:
            step = spikes[index][:, column].argmax()
            detail = (
                f"{signals.names[column]} by {changes[index][step, column]:.3g} after step {step}"
            )
            yield Finding(index, severity, "jump", detail)
        else:
            yield Finding(index, severity)


def find_stuck_joints(signals: Signals) -> Iterator[Finding]:
    """A number of the state stands still for far longer than in the other episodes, or while the
    action tells it to move. A gripper that is left open does neither."""
    joints = np.flatnonzero(signals.joints)
    if not len(joints):
        return
    repeats = np.array([_repeats(track.values, joints) for track in signals.tracks])  # [E, joints]
    ignores = np.array([_ignores(signals, track, joints) for track in signals.tracks])
    severities = ignores / np.maximum(signals.min_steps, 3 * signals.usual(ignores))
    if signals.groups:
        usual = signals.usual(repeats)
        restless = usual < 0.1 * signals.usual(np.array([t.steps for t in signals.tracks]))[:, None]
        limits = np.maximum(1.5 * signals.min_steps, 4 * usual)
        severities = np.maximum(severities, restless * repeats / limits)
    for index in np.flatnonzero(severities.max(1) >= 1).tolist():
        stuck = severities[index] >= 1
        names = listed([signals.names[joint] for joint in joints[stuck]])
        steps = np.maximum(repeats, ignores)[index, stuck].max()
        yield Finding(index, 1 + severities[index].max(), "stuck joint", f"{names}, {steps} steps")


def _frozen_span(signals: Signals, track: Track, camera: Thumbnails, noise: float) -> list[int]:
    """The first and last row of the longest one in which the robot moves."""
    starts = [0]  # each image is compared with its stretch's first, as slow changes add up
    for place, image in enumerate(camera.images):
        if np.abs(image - camera.images[starts[-1]]).max() > noise:
            starts.append(place)
    edges = [(a, b - 1) for a, b in pairwise([*starts, len(camera.rows)]) if b - a > 1]
    enough = np.maximum(MOVEMENT * signals.ranges, signals.tolerance)
    # An action that the state does not follow moves nothing that a camera could see.
    states = ~signals.is_action & ~signals.is_visual
    columns = states if states.any() else signals.is_action
    spans = [
        [first, last]
        for first, last in (camera.rows[list(edge)].tolist() for edge in edges)
        if (np.ptp(track.values[first : last + 1], axis=0) > enough)[columns].any()
    ]
    return max(spans, key=lambda span: span[1] - span[0], default=[0, 0])


def _changes(values: np.ndarray) -> np.ndarray:  # [T, C] -> [T - 1, C]
    """An angle that wraps round, in radians or degrees, does not jump."""
    changes, ranges = np.diff(values, axis=0), np.ptp(values, axis=0)
    for turn in (2 * np.pi, 360):
        wraps = (np.abs(changes) > 0.85 * turn) & (ranges <= 1.001 * turn)
        changes = changes - wraps * np.sign(changes) * turn
    return changes


def _spikes(changes: np.ndarray) -> np.ndarray:  # [T, C] -> [T, C]
    """How far each change lies beyond its neighbours. To start or stop at once is no spike."""
    if len(changes) < 3:
        return np.zeros_like(changes)
    padded = np.pad(changes, np.array([(1, 1), (0, 0)]), mode="reflect")
    before, after = padded[:-2], padded[2:]
    beyond = changes - changes.clip(np.minimum(before, after), np.maximum(before, after))
    return np.minimum(np.abs(beyond), np.abs(changes))


def _repeats(values: np.ndarray, joints: np.ndarray) -> np.ndarray:  # [joints]
    """The longest run of one value, over the steps at which anything else changes."""
    same = np.diff(values, axis=0) == 0
    return longest_runs(same[~same.all(1)][:, joints])[0]


def _ignores(signals: Signals, track: Track, joints: np.ndarray) -> np.ndarray:  # [joints]
    """The steps around which a joint's target moves, and the joint does not. Friction stops a
    small movement now and then, and an object stops a gripper, so it must miss a good share."""
    moved, targets = window_ranges(track.values, 2 * signals.min_steps), signals.targets[joints]
    told = (moved > np.maximum(MOVEMENT * signals.ranges, 2 * signals.tolerance))[:, targets]
    still = moved <= signals.tolerance / 2
    ignored = (still[:, joints] & told & (targets >= 0)).sum(0)
    return np.where(ignored >= (0.1 if signals.groups else 0.5) * told.sum(0), ignored, 0)
