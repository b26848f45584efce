"""Read long arrays a block at a time, and cut flat columns into episodes."""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import IO, Any, Protocol

import numpy as np

from ....rl_core.base.errors import DamagedError
from ...datasets.wording import damage
from .limits import MAX_EPISODE_BYTES, check_episode_size, check_limit, check_shape

BLOCK_BYTES = 4 * 2**20


class Array(Protocol):
    """An array on disk."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


def row_bytes(array: Array) -> int:
    return math.prod(array.shape[1:]) * array.dtype.itemsize


def row_count(name: str, array: Array) -> int:
    if not array.shape:
        raise DamagedError(f"{name} is one number, not an array.")
    return array.shape[0]


def one_per_row(name: str, values: np.ndarray) -> np.ndarray:  # [T] or [T, 1] -> [T]
    if values.ndim == 0 or values.size != len(values):
        raise DamagedError(f"{name} has shape {values.shape}, not one number in each row.")
    return values.reshape(-1)


def read_whole(name: str, array: Array) -> np.ndarray:
    """For an array of one number in each row, such as a flag."""
    rows = row_count(name, array)
    check_limit(name, rows * row_bytes(array), MAX_EPISODE_BYTES, "bytes")
    return one_per_row(name, array[0:rows])


def block_rows(array: Array) -> int:
    """Whole chunks, so that none is decompressed twice."""
    chunk = (getattr(array, "chunks", None) or (1,))[0]
    return chunk * max(1, BLOCK_BYTES // max(1, chunk * row_bytes(array)))


def blocks(array: Array) -> Iterator[np.ndarray]:
    size = block_rows(array)
    for start in range(0, array.shape[0], size):
        yield array[start : min(start + size, array.shape[0])]


class Rows:
    """An array's rows in order, in pieces of any length."""

    def __init__(self, array: Array) -> None:
        self._blocks = blocks(array)
        self._held = np.empty((0, *array.shape[1:]), array.dtype)

    def take(self, count: int) -> np.ndarray:
        pieces = []
        while count > len(self._held):
            pieces.append(self._held)
            count -= len(self._held)
            self._held = next(self._blocks)
        last, self._held = self._held[:count], self._held[count:]
        return np.concatenate([*pieces, last]) if pieces else last


def check_flags(name: str, flags: np.ndarray, ends: np.ndarray) -> None:
    for row in np.flatnonzero((flags != 0) & (flags != 1)):
        shown = "NaN" if np.isnan(flags[row]) else f"{flags[row]:g}"
        raise damage(*locate(int(row), ends), f"{name} holds {shown}, which is not a flag")


def locate(row: int, ends: np.ndarray) -> tuple[int, int]:
    """The episode and step of a row. `ends` are cumulative and exclusive."""
    episode = int(np.searchsorted(ends, row, side="right"))
    return episode, row - (int(ends[episode - 1]) if episode else 0)


def with_last_end(ends: np.ndarray, rows: int) -> np.ndarray:
    """A file may stop in the middle of an episode."""
    return np.union1d(ends[ends < rows], [rows]).astype(np.int64) if rows else ends[:0]


def check_ends(name: str, ends: np.ndarray) -> np.ndarray:
    """Episode ends that a file states outright."""
    if len(ends) and ends.dtype.kind not in "iu":
        raise DamagedError(f"{name} holds {ends.dtype}, not whole numbers.")
    ends = ends.astype(np.int64)
    if len(empty := np.flatnonzero(ends <= np.append(0, ends[:-1]))):
        raise damage(int(empty[0]), None, f"{name} ends it at row {ends[empty[0]]}, with no steps")
    return ends


def check_rows(columns: Mapping[str, Array], ends: np.ndarray) -> None:
    """Every column must have one row for each step."""
    if not len(ends):
        raise DamagedError("It holds no episodes.")
    for name, array in columns.items():
        if (rows := row_count(name, array)) != ends[-1]:
            place = locate(rows, ends) if rows < ends[-1] else (len(ends) - 1, None)
            runs = "runs out here" if rows < ends[-1] else "goes on after this last episode"
            raise damage(*place, f"{name} {runs}: it has {rows:,} rows, not {ends[-1]:,}")


def check_sizes(columns: Mapping[str, Array], lengths: np.ndarray) -> None:
    longest = int(lengths.argmax())
    check_episode_size(longest, (int(lengths[longest]) * row_bytes(a) for a in columns.values()))


def split(columns: Mapping[str, Array], ends: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
    check_sizes(columns, np.diff(ends, prepend=0))
    rows = {name: Rows(array) for name, array in columns.items()}
    for start, stop in pairwise([0, *ends.tolist()]):
        yield {name: column.take(stop - start) for name, column in rows.items()}


class NpyArray:
    """A `.npy` inside a zip or gzip stream. Reading forwards is cheap; going back starts again."""

    def __init__(self, name: str, file: IO[bytes] | Any, kinds: str = "biuf") -> None:
        self.name, self._file, self._whole = name, file, None
        older = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if older else np.lib.format.read_array_header_2_0
        self.shape, self._fortran, self.dtype = read(file)
        if self.dtype.kind not in kinds:
            held = {"O": "pickled objects", "U": "text", "S": "text"}.get(self.dtype.kind)
            raise DamagedError(f"{name} holds {held or self.dtype}, not plain numbers.")
        check_shape(name, self.shape)
        self._start = file.tell()
        self.file_bytes = self._start + math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._fortran:  # a row is spread over the whole file
            return self.whole()[rows]
        size = row_bytes(self)
        values = self._read(rows.start * size, (rows.stop - rows.start) * size)
        return values.reshape(rows.stop - rows.start, *self.shape[1:])

    def whole(self) -> np.ndarray:
        if self._whole is None:
            size = self.file_bytes - self._start
            check_limit(self.name, size, MAX_EPISODE_BYTES, "bytes to be read at once")
            self._whole = self._read(0, size).reshape(
                self.shape, order="F" if self._fortran else "C"
            )
        return self._whole

    def read_to_end(self) -> None:
        """A stream's checksum is compared only there."""
        while self._file.read(BLOCK_BYTES):
            pass

    def _read(self, offset: int, size: int) -> np.ndarray:
        if self._file.tell() != self._start + offset:
            self._file.seek(self._start + offset)
        data = self._file.read(size)
        if len(data) < size:
            raise DamagedError(f"{self.name} is cut short.")
        return np.frombuffer(data, self.dtype)
