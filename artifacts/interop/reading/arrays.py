"""Read an array on disk as a Stream, and cut flat columns into episodes.

`ends` are the rows at which episodes end: cumulative and exclusive.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ....rl_core.base.episode import tree_leaves
from ....rl_core.base.errors import DamagedError
from ....rl_core.base.spaces import Tree, map_tree
from ...datasets.frames import Frames
from ...datasets.stream import Stream
from ...datasets.wording import damage, part_label
from .limits import MAX_EPISODE_BYTES, check_limit, check_shape

BLOCK_BYTES = 4 * 2**20


def row_bytes(array: Any) -> int:
    return math.prod(array.shape[1:]) * array.dtype.itemsize


def stream(name: str, array: Any, chunks: tuple[int, ...] | None = None) -> Stream:
    """Of an array that can be sliced. A block is whole chunks, so that none is decoded twice."""
    if not array.shape:
        raise DamagedError(f"{name} is one number, not an array.")
    check_shape(name, array.shape)
    chunks = chunks or (1, *array.shape[1:])
    band = chunks[0] * math.prod(map(max, array.shape[1:], chunks[1:])) * array.dtype.itemsize
    check_limit(f"A chunk of {name}", band, MAX_EPISODE_BYTES, "bytes")
    size = chunks[0] * max(1, BLOCK_BYTES // max(1, band))

    def blocks() -> Iterator[np.ndarray]:
        for start in range(0, max(1, array.shape[0]), size):
            try:
                yield array[start : start + size]
            except Exception as error:  # each codec has errors of its own
                raise DamagedError(f"{name} is damaged from row {start:,} on: {error}.") from error

    return Stream(array.shape, array.dtype, blocks)


def load(name: str, arrays: Tree) -> Any:
    """Read a Stream whole, or a tree of them. Frames stay encoded."""
    size = sum(array.nbytes for _, array in tree_leaves(arrays) if not isinstance(array, Frames))
    check_limit(name, size, MAX_EPISODE_BYTES, "bytes")
    return map_tree(lambda array: array if isinstance(array, Frames) else np.asarray(array), arrays)


def one_per_row(name: str, array: Stream | np.ndarray) -> np.ndarray:  # [T] or [T, 1] -> [T]
    if math.prod(array.shape[1:]) != 1:
        raise DamagedError(f"{name} has shape {array.shape}, not one number in each row.")
    return load(name, array).reshape(-1)


def check_lengths(episode: int, arrays: dict[str, Any], rows: int) -> None:
    """For formats that keep each episode's arrays apart."""
    for (name, *path), array in tree_leaves(arrays):
        if len(array) != rows:
            what = f"{part_label(str(name), tuple(path))} has {len(array):,} rows, not {rows:,}"
            raise damage(episode, min(len(array), rows), what)


class Rows:
    """An array's rows in order, in pieces of any length."""

    def __init__(self, array: Stream) -> None:
        self._blocks = array.blocks()
        self._held = np.empty((0, *array.shape[1:]), array.dtype)

    def take(self, count: int) -> np.ndarray:
        pieces = []
        while count > len(self._held):
            pieces.append(self._held)
            count -= len(self._held)
            self._held = next(self._blocks)
        last, self._held = self._held[:count], self._held[count:]
        return np.concatenate([*pieces, last]) if pieces else last


def split(columns: Mapping[str, Stream], ends: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
    """Each episode's rows of the columns."""
    check_rows(columns, ends)
    rows = {name: Rows(array) for name, array in columns.items()}
    step_bytes = sum(map(row_bytes, columns.values()))
    for index, length in enumerate(np.diff(ends, prepend=0).tolist()):
        check_limit(f"Episode {index}", length * step_bytes, MAX_EPISODE_BYTES, "bytes")
        yield {name: column.take(length) for name, column in rows.items()}


def damage_at(row: int, ends: np.ndarray, what: str) -> DamagedError:
    """Names the row's episode and step."""
    episode = int(np.searchsorted(ends[:-1], row, side="right"))
    return damage(episode, row - (ends[episode - 1] if episode else 0), what)


def check_rows(columns: Mapping[str, Stream | np.ndarray], ends: np.ndarray) -> None:
    if not len(ends):
        raise DamagedError("It holds no episodes.")
    for name, array in columns.items():
        if len(array) != ends[-1]:
            what = f"{name} has {len(array):,} rows, not {ends[-1]:,}"
            raise damage_at(min(len(array), ends[-1]), ends, what)


def check_flags(name: str, flags: np.ndarray, ends: np.ndarray) -> None:
    for row in np.flatnonzero((flags != 0) & (flags != 1)):
        raise damage_at(int(row), ends, f"{name} holds {flags[row]}, which is not a flag")


def stated_ends(name: str, ends: np.ndarray) -> np.ndarray:
    """The ends that a file gives as numbers, once they are known to rise."""
    if (ends % 1).any():
        raise DamagedError(f"{name} does not hold whole numbers.")
    ends = ends.astype(np.int64)
    for index in np.flatnonzero(np.diff(ends, prepend=0) <= 0):
        raise damage(int(index), None, f"{name} ends it at row {ends[index]}, with no steps")
    return ends
