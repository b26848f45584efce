"""Images decoded at the size that a student sees, in files that students share.

A file holds one episode's images of one camera, and is named by their digest. So datasets that
have an episode in common, such as a dataset and an edit of it, decode it once.
"""

import contextlib
import importlib.metadata
import math
import os
import shutil
import weakref
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from ...rl_core.base import shrinking
from ...rl_core.base.monitor import warn
from ..store.files import DiskFull, hash_file, hash_json, room_for
from ..store.new_folder import scratch_folder
from . import clip, frames, stills, video
from .frames import Frames

CHECKSUM_BYTES = 4  # a CRC-32 ends each file
BLOCK_BYTES = 2**23
ANNOUNCED_IMAGES = 5000  # to decode more takes long enough to say so


class FrameCache:
    """In this folder, or else in a temporary one in `scratch`, which goes with this object."""

    def __init__(self, folder: Path | None, scratch: Path | None = None) -> None:
        self._given, self._scratch = folder, scratch

    def folder_for(self, shape: tuple[int, ...], dtype: np.dtype) -> Path:
        """Its name covers all else that the pixels depend on."""
        modules = (shrinking, clip, frames, stills, video)
        code = [hash_file(Path(str(module.__file__))) for module in modules]
        found = (importlib.metadata.distributions(name=name) for name in ("av", "pillow"))
        libraries = [[library.version for library in each] for each in found]
        folder = self._root / hash_json([shape, dtype.str, code, libraries])[:32]
        with room_for("the frame cache"):
            folder.mkdir(parents=True, exist_ok=True)
        return folder

    @cached_property
    def _root(self) -> Path:
        if self._given:
            return self._given
        stack = contextlib.ExitStack()
        weakref.finalize(self, stack.close)
        return stack.enter_context(scratch_folder(self._scratch))


@dataclass(frozen=True)
class RawImages:
    """An episode's images that are stored as an array, read a few at a time."""

    digest: str
    read: Callable[[slice], np.ndarray]
    count: int

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate([self.read(slice(row, row + 1)) for row in rows])

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.read(slice(row, row + 1))[0] for row in range(self.count))


class ImageColumn:
    """One camera through all of a dataset's episodes. Nothing is decoded until it is asked for."""

    def __init__(
        self,
        episode: Callable[[int], Frames | RawImages],
        offsets: np.ndarray,  # [E + 1] of the episodes' rows
        shape: tuple[int, ...],  # of one image
        dtype: np.dtype,
        cache: FrameCache,
    ) -> None:
        self.episode, self.offsets, self.cache = episode, offsets, cache
        self.shape, self.dtype = shape, dtype
        self._full_size: CachedRows | None = None

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """At full size. It is slow, so only for a few."""
        if self._full_size:
            return self._full_size[rows]
        values = np.empty((len(rows), *self.shape), self.dtype)
        for episode, places, own_rows in _by_episode(self.offsets, rows):
            values[places] = np.asarray(self.episode(episode)[own_rows])
        return values

    def decoded(self, shape: tuple[int, ...]) -> "CachedRows":
        """Shrunk to this shape. It decodes the episodes that the cache lacks."""
        folder, counts = self.cache.folder_for(shape, self.dtype), np.diff(self.offsets)
        files = [folder / self.episode(index).digest for index in range(len(counts))]
        missing = [files.index(file) for file in dict.fromkeys(files) if not _is_whole(file)]
        count = int(counts[missing].sum())
        needed, free = (
            count * math.prod(shape) * self.dtype.itemsize,
            shutil.disk_usage(folder).free,
        )
        if needed > free:
            raise DiskFull(
                f"The disk is too full for the frame cache in {folder.parent}. From episode "
                f"{missing[0]} on, {count:,} images of shape {shape} need {needed / 1e6:,.0f} MB, "
                f"and {free / 1e6:,.0f} MB are free. Set a smaller image_size, or make room, as "
                "with `demoflow gc`."
            )
        if count > ANNOUNCED_IMAGES:
            warn(f"Decoding {count:,} images into the frame cache, at {shape}.", repeat=False)
        # Stages that run side by side share the work: each first passes by what another is doing.
        busy = [
            index for index in missing if not self._fill(files[index], index, shape, wait=False)
        ]
        for index in busy:
            self._fill(files[index], index, shape, wait=True)
        rows = CachedRows(files, self.offsets, shape, self.dtype, self.cache)
        self._full_size = rows if shape == self.shape else self._full_size
        return rows

    def _fill(self, file: Path, episode: int, shape: tuple[int, ...], wait: bool) -> bool:
        """False if another process is writing it."""
        lock = FileLock(file.with_suffix(".lock"), -1 if wait else 0, mode=0o664)
        try:
            with room_for(f"the decoded images of episode {episode}"), lock:
                if not _is_whole(file):
                    images = (
                        shrinking.shrink(image[None], shape) for image in self.episode(episode)
                    )
                    _write(file, images)
        except Timeout:
            return False
        return True


@dataclass(frozen=True)
class CachedRows:
    """Read with plain calls, as a memory map's pages would count as this process's memory."""

    files: list[Path]
    offsets: np.ndarray
    shape: tuple[int, ...]
    dtype: np.dtype
    cache: FrameCache  # held, as a temporary one would remove the files

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        values = np.empty((len(rows), *self.shape), self.dtype)
        for episode, places, own_rows in _by_episode(self.offsets, rows):
            with self.files[episode].open("rb", buffering=0) as file:
                for place, row in zip(places.tolist(), own_rows.tolist(), strict=True):
                    image = values[place]
                    os.preadv(file.fileno(), [image.data], row * image.nbytes)
        return values


def _by_episode(
    offsets: np.ndarray, rows: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each episode that has some of the rows, their places among those, and their rows in it."""
    episodes = np.searchsorted(offsets, rows, side="right") - 1
    for episode in np.unique(episodes).tolist():
        places = np.flatnonzero(episodes == episode)
        yield episode, places, rows[places] - offsets[episode]


def _write(file: Path, images: Iterator[np.ndarray]) -> None:
    partial, checksum = file.with_suffix(".partial"), 0
    try:
        with partial.open("wb") as opened:
            for data in (image.tobytes() for image in images):
                opened.write(data)
                checksum = zlib.crc32(data, checksum)
            opened.write(checksum.to_bytes(CHECKSUM_BYTES, "little"))
        partial.rename(file)
    finally:
        partial.unlink(missing_ok=True)


def _is_whole(file: Path) -> bool:
    """Any data that is followed by its own CRC-32 has one and the same CRC-32."""
    checksum = 0
    with contextlib.suppress(FileNotFoundError), file.open("rb") as opened:
        while block := opened.read(BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum == zlib.crc32(bytes(CHECKSUM_BYTES))
