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
from ..nets.codec import make_codec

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
    """0.5 to 1.5 times `fraction` of the distinct steps, where the episodes allow that."""
    if not fraction:
        return []
    actions = make_codec(table.action_space).flatten(table.actions)
    episodes = [Span(e, 0, steps) for e, steps in enumerate(np.diff(table.step_offsets).tolist())]
    digests = _digests(table, actions, episodes)
    copies = Counter(digests)
    recurring = [e for e, d in zip(episodes, digests, strict=True) if copies[d] > MAX_COPIES]
    independent = sum(episode.steps for episode in recurring) > len(actions) / 10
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
    together = max(1, 2**22 // packer.size)
    for first in range(0, len(spans), together):
        episodes, starts, stops = np.array(spans[first : first + together]).T
        rows, steps = table.observation_offsets[episodes], table.step_offsets[episodes]
        ends = (packer.pack_rows(table.observations, rows + step) for step in (starts, stops - 1))
        for seen, start, stop in zip(
            np.hstack([*ends]), steps + starts, steps + stops, strict=True
        ):
            digests.append(sha256(seen.tobytes() + actions[start:stop].tobytes()).digest())
    return digests
