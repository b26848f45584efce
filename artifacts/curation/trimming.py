"""Which steps of an episode an edit takes, and what is still true of them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...rl_core.base.episode import Episode
from ...rl_core.base.errors import InputError
from ...rl_core.base.spaces import take
from .edits_config import Edits
from .selecting import indices_of
from .sources import Sources

SUCCESS = "success"  # the extra column of some imports: a success at any step counts
MIN_IDLE = 5  # steps. Fewer are how a movement starts


class Segment(NamedTuple):
    episode: int
    start: int
    stop: int
    reaches_outcome: bool  # nothing happens after it


def plan_segments(indices: list[int], sources: Sources, edits: Edits) -> Iterator[Segment]:
    """By `segments`, `trim_start` and `trim_end`, which all count the source's steps."""
    named = _named_spans(sources, edits)
    for index in named.keys() - set(indices):
        raise InputError(f"segments: episode {index} is left out by the other edits.")
    for index in indices:
        length = int(sources.lengths[index])
        for start, stop in sorted(named.get(index, [(0, length)])):
            first, end = max(start, edits.trim_start), min(stop, length - edits.trim_end)
            if first >= end:
                raise InputError(
                    f"Trimming leaves nothing of episode {index}, steps {start} to {stop - 1}. "
                    "Trim less, or drop it."
                )
            yield Segment(index, first, end, end == length)


def without_idle(segment: Segment, episode: Episode, idle: np.ndarray) -> Segment:
    """It may come back empty. A sparse reward, or the first flag of success, is not cut off."""
    start, end = np.where(idle >= MIN_IDLE, idle, 0).tolist()
    rest = stop = len(episode) - end
    for outcome in (episode.rewards, episode.extras.get(SUCCESS)):
        if outcome is not None and len(changes := np.nonzero(outcome != outcome[0])[0]):
            stop = max(stop, int(changes[0]) + 1)
    reaches_outcome = segment.reaches_outcome or segment.stop >= rest
    return Segment(
        segment.episode, max(segment.start, start), min(segment.stop, stop), reaches_outcome
    )


def cut(episode: Episode, segment: Segment) -> Episode:
    """A cut end is a time-out, whose last observation is known. A cut start is no reset."""
    _, start, stop, reaches_outcome = segment
    if (start, stop) == (0, len(episode)):
        return episode
    steps, success = slice(start, stop), episode.success if reaches_outcome else None
    if SUCCESS in episode.extras and episode.extras[SUCCESS].any() == episode.success:
        success = bool(episode.extras[SUCCESS][steps].any())
    return replace(
        episode,
        observations=take(episode.observations, slice(start, stop + 1)),
        actions=take(episode.actions, steps),
        rewards=None if episode.rewards is None else episode.rewards[steps],
        extras=take(dict(episode.extras), steps),
        ending=episode.ending if stop == len(episode) else "truncated",
        seed=None if start else episode.seed,
        success=success,
    )


def with_success(episode: Episode, success: bool) -> Episode:
    """Its flags follow the label, as an export writes those."""
    extras = dict(episode.extras)
    if SUCCESS in extras and extras[SUCCESS].any() != success:
        extras[SUCCESS] = np.zeros_like(extras[SUCCESS])
        extras[SUCCESS][-1] = success
    return replace(episode, success=success, extras=extras)


def _named_spans(sources: Sources, edits: Edits) -> dict[int, list[tuple[int, int]]]:
    spans = defaultdict(list)
    for segment in edits.segments:
        name, _, steps = segment.partition(":")
        first, _, last = steps.partition("-")
        for index in indices_of([name], sources, "segments"):
            length = int(sources.lengths[index])
            start, stop = int(first or 0), int(last or length - 1) + 1
            if start >= length or stop > length:
                raise InputError(
                    f"segments: {segment} goes past the end. Its steps are 0 to {length - 1}."
                )
            if any(start < end and begin < stop for begin, end in spans[index]):
                raise InputError(f"segments: {segment} overlaps another segment of its episode.")
            spans[index].append((start, stop))
    return spans
