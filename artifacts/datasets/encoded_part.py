"""The arrays that hold one part's encoded packets. The layout is in docs/formats.md."""

import hashlib
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from ...rl_core.base.schema import Part
from .attributes import ENCODED
from .clip import Clip, Encoding
from .column import Column
from .frames import Frames

RAW = -1  # in place of an encoding, for an episode whose rows are in the part's own array


class EncodedPartWriter:
    """Each episode refers to a range of the packets.

    Where one starts with the packets that the last one ended with, the two share them. So a video
    is not stored again from its last keyframe for each episode that is cut from it.
    """

    def __init__(self, array: str, column: Callable[[str, np.ndarray], Column]) -> None:
        self._group, self._column = f"{ENCODED}/{array}", column
        self.encodings: list[Encoding] = []
        self._tail: list[tuple] = []  # what tells each of the last packets from any other

    def add(self, frames: Frames) -> None:
        clip, packets = frames.clip.cut(frames.packets)
        if clip.encoding not in self.encodings:
            self.encodings.append(clip.encoding)
        encoding = self.encodings.index(clip.encoding)
        marks = [
            (int(time), bool(is_key), hashlib.sha256(packet).digest())
            for time, is_key, packet in zip(clip.times, clip.is_key, clip.packets(), strict=True)
        ]
        start = self._tail.index(marks[0]) if marks[0] in self._tail else len(self._tail)
        if (shared := self._tail[start:])[: len(marks)] != marks[: len(shared)]:
            shared = []
        new = marks[len(shared) :]
        first = self._append("packets", np.zeros((0, 4), np.int64)) - len(shared)
        for packet, (time, is_key, _) in zip(clip.packets(len(shared)), new, strict=True):
            stop = self._append("bytes", np.frombuffer(packet, np.uint8))
            self._append("packets", np.array([[stop - len(packet), stop, time, is_key]], np.int64))
        self._tail = shared + new
        self._append("frames", packets.astype(np.int64))
        self._append("episodes", np.array([[encoding, first, first + len(clip)]], np.int64))

    def add_raw(self, episodes: int, rows: int) -> None:
        self._append("frames", np.zeros(rows, np.int64))
        self._append("episodes", np.tile(np.array([RAW, 0, 0], np.int64), (episodes, 1)))

    def _append(self, name: str, values: np.ndarray) -> int:
        """Gives the array's new length."""
        column = self._column(f"{self._group}/{name}", values)
        column.append(values)
        return column.length


class EncodedPart:
    def __init__(
        self,
        about: Mapping[str, Any],
        part: Part,
        name: str,  # in a message
        offsets: np.ndarray,  # of the episodes' observations
        read: Callable[[str, slice], np.ndarray],
    ) -> None:
        self._group = f"{ENCODED}/{about['array']}"
        self._part, self._name, self._offsets = part, name, offsets
        self._encodings = [Encoding.from_json(encoding) for encoding in about["encodings"]]
        self._read, self._episodes = read, read(f"{self._group}/episodes", slice(None))
        self._raw_offsets = np.cumsum([0, *np.diff(offsets) * (self._episodes[:, 0] == RAW)])

    def stored(self, episode: int) -> Frames | slice:
        """For an episode that is not encoded, its rows in the part's own array."""
        encoding, first, stop = self._episodes[episode]
        if encoding == RAW:
            return slice(*self._raw_offsets[episode : episode + 2])
        starts, stops, times, is_key = self._read(f"{self._group}/packets", slice(first, stop)).T

        def read(start: int, end: int) -> list[bytes]:
            data = self._read(f"{self._group}/bytes", slice(starts[start], stops[end - 1]))
            edges = [0, *stops[start:end] - starts[start]]
            return [data[left:right].tobytes() for left, right in pairwise(edges)]

        clip = Clip(self._encodings[encoding], times, is_key > 0, read, episode, self._name)
        rows = slice(*self._offsets[episode : episode + 2])
        packets = self._read(f"{self._group}/frames", rows)
        return Frames(clip, packets, self._part.shape, self._part.dtype)
