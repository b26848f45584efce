"""Which steps are held out.

A hash of an episode's content decides. So copies fall on one side, and an episode keeps its side
when the demos are reordered or grow.
"""

from collections import Counter
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from ..base.episode import EpisodeTable
from ..base.packing import Packer
from ..base.shrinking import is_large_image
from ..nets.codec import make_codec
from .instructions import episodes_by_task

# Where a tenth of the steps have more copies, the task is small and deterministic. Copies are
# then independent draws, and to hold out all of an episode's would hide a common case.
MAX_COPIES = 4
# An episode with over this share of the steps is split into blocks, if it has so many steps. A
# lone one needs more, as it may be the only demonstration, with nothing to spare.
LARGE_SHARE, MIN_SPLIT_STEPS, MIN_SPLIT_STEPS_ALONE = 0.2, 200, 1000
MAX_BLOCK_STEPS = 100


class Span(NamedTuple):
    """An episode's steps `start:stop`."""

    episode: int
    start: int
    stop: int

    @property
    def steps(self) -> int:
        return self.stop - self.start


def held_out_spans(table: EpisodeTable, fraction: float) -> list[Span]:
    """0.5 to 1.5 times `fraction` of the distinct steps, where the episodes allow that.

    Each task gives its own share. Those with few episodes give one together, and keep most steps.
    """
    if not fraction:
        return []
    actions = make_codec(table.action_space).flatten(table.actions)
    lengths = np.diff(table.step_offsets)
    tasks = episodes_by_task(table, np.arange(len(lengths)))
    groups = [task for task in tasks if len(task) * fraction >= 1]
    if rare := [task for task in tasks if len(task) * fraction < 1]:
        groups.append(np.concatenate(rare))
    spans, held = [], np.zeros_like(lengths)
    for group in groups:
        episodes = [Span(e, 0, int(lengths[e])) for e in group.tolist()]
        spans += _held_out_of(episodes, table, actions, fraction)
    for span in spans:
        held[span.episode] += span.steps
    for task in rare if len(tasks) > 1 else ():
        if 2 * held[task].sum() > lengths[task].sum():
            held[task] = 0
    return sorted(span for span in spans if held[span.episode])


def _held_out_of(
    episodes: list[Span], table: EpisodeTable, actions: np.ndarray, fraction: float
) -> list[Span]:
    digests = _digests(table, actions, episodes)
    copies = Counter(digests)
    recurring = [e for e, d in zip(episodes, digests, strict=True) if copies[d] > MAX_COPIES]
    independent = sum(episode.steps for episode in recurring) > sum(e.steps for e in episodes) / 10
    distinct = dict(zip(_draws(digests, independent), episodes, strict=True))
    total = sum(episode.steps for episode in distinct.values())
    least, most = total * fraction / 2, total * min(1.5 * fraction, (1 + fraction) / 2)
    shortest = MIN_SPLIT_STEPS if len(distinct) > 1 else MIN_SPLIT_STEPS_ALONE
    large = max(most, LARGE_SHARE * total, shortest - 1)
    spans = [span for e in episodes for span in (_blocks(e) if e.steps > large else [e])]

    draws = _draws(digests if spans == episodes else _digests(table, actions, spans), independent)
    sizes = {draw: span.steps for draw, span in zip(draws, spans, strict=True)}
    chosen, held = set(), 0
    for draw in sorted(sizes):
        if (draw < fraction or held < least) and held + sizes[draw] <= most:
            chosen.add(draw)
            held += sizes[draw]
    if not chosen and min(sizes.values()) <= total / 2:  # a few, short episodes
        chosen.add(min(sorted(sizes), key=sizes.__getitem__))
    return [span for draw, span in zip(draws, spans, strict=True) if draw in chosen]


def _blocks(episode: Span) -> list[Span]:
    """All but the first and the last, as only those show how it starts and ends."""
    size = min(MAX_BLOCK_STEPS, episode.steps // 20)
    starts = range(size, episode.steps - size, size)
    return [Span(episode.episode, start, start + size) for start in starts]


def _draws(digests: list[bytes], independent: bool) -> list[float]:
    """A uniform number in [0, 1) for each. Copies get the same, unless they are `independent`."""
    seen, draws = Counter(), []
    for digest in digests:
        seen[digest] += independent
        draws.append(int.from_bytes(sha256(digest + b"%d" % seen[digest]).digest()[:6]) / 2**48)
    return draws


def _digests(table: EpisodeTable, actions: np.ndarray, spans: list[Span]) -> list[bytes]:
    """Of each span's actions and its first and last observations, so that few images are read."""
    packer, digests = Packer(table.observation_space), []
    # A large image would have to be decoded, and the actions tell such episodes apart.
    packer.parts = [part for part in packer.parts if not is_large_image(part.shape)]
    together = max(1, 2**22 // max(1, sum(part.size for part in packer.parts)))
    for first in range(0, len(spans), together):
        episodes, starts, stops = np.array(spans[first : first + together]).T
        rows, steps = table.observation_offsets[episodes], table.step_offsets[episodes]
        ends = (packer.pack_rows(table.observations, rows + step) for step in (starts, stops - 1))
        for seen, start, stop in zip(
            np.hstack([*ends]), steps + starts, steps + stops, strict=True
        ):
            digests.append(sha256(seen.tobytes() + actions[start:stop].tobytes()).digest())
    return digests
