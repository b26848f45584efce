"""Arrays of a Zarr version 2 store, in a folder or a zip.

Zarr's own reader would use any codec that a store names, pickle included, and would read a
missing chunk as zeros. So the chunks are found here, and only numcodecs' compressors decode them.
"""

import itertools
import json
import math
import os
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np

from ....rl_core.base.errors import DamagedError, InputError
from ..formats import EPISODE_ENDS
from .limits import MAX_EPISODE_BYTES, MAX_JSON_BYTES, check_limit, check_shape

COMPRESSORS = ("blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma")
FILTERS = ("shuffle", "delta", "quantize", "bitround", "fixedscaleoffset", "packbits", "astype")
CHECKSUMS = ("crc32", "adler32", "fletcher32")


class Store:
    """`sizes` has each file's path from the store's root."""

    def __init__(self, path: Path, files: ExitStack) -> None:
        self._path, self._archive, self._root = path, None, ""
        if path.is_dir():
            found = (
                Path(folder, name)
                for top in ("data", "meta")
                for folder, _, names in os.walk(path / top)
                for name in names
            )
            self.sizes = {file.relative_to(path).as_posix(): file.stat().st_size for file in found}
            return
        self._archive = files.enter_context(zipfile.ZipFile(path))
        entries = self._archive.infolist()
        roots = {e.filename for e in entries if e.filename.endswith(EPISODE_ENDS)}
        if len(roots) > 1:
            raise InputError(f"It holds {len(roots)} stores. Unzip it, and give one of them.")
        self._root = roots.pop().removesuffix(EPISODE_ENDS)  # a zipped folder keeps its name
        self.sizes = {
            entry.filename.removeprefix(self._root): entry.file_size
            for entry in entries
            if entry.filename.startswith(self._root)
        }

    def read(self, name: str, max_bytes: int) -> bytes:
        if name not in self.sizes:
            raise DamagedError(f"{name} is missing.")
        check_limit(name, self.sizes[name], max_bytes, "bytes")
        if self._archive:
            return self._archive.read(self._root + name)
        return (self._path / name).read_bytes()


class ZarrArray:
    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name
        about = json.loads(store.read(f"{name}/.zarray", MAX_JSON_BYTES))
        self.shape: tuple[int, ...] = tuple(map(int, about["shape"]))
        self.chunks: tuple[int, ...] = tuple(map(int, about["chunks"]))
        self.dtype = np.dtype(about["dtype"] if isinstance(about["dtype"], str) else "O")
        self._order, self._fill = about["order"], about["fill_value"] or 0
        self._separator = about.get("dimension_separator") or "."
        codecs = [c for c in (about["compressor"], *reversed(about["filters"] or ())) if c]
        hint = "Leave it out with observation_keys"
        if self.dtype.kind not in "biuf":
            raise InputError(f"{name} does not hold plain numbers. {hint}.")
        for codec in codecs:
            types = [
                np.dtype(codec[key])
                for key in codec
                if key.endswith(("dtype", "astype")) and codec[key]
            ]
            if codec["id"] not in COMPRESSORS + FILTERS + CHECKSUMS or any(
                t.hasobject for t in types
            ):
                raise InputError(
                    f"{name} is encoded with '{codec['id']}', which demoflow does not decode. "
                    f"{hint}, or save it again with Blosc."
                )
        self._codecs = [numcodecs.get_codec(codec) for codec in codecs]
        if not self.shape or len(self.chunks) != len(self.shape) or min(self.chunks) < 1:
            raise DamagedError(f"{name} has shape {self.shape} and chunks {self.chunks}.")
        check_shape(name, self.shape)
        band = self.chunks[0] * math.prod(map(max, self.shape[1:], self.chunks[1:]))
        check_limit(f"A chunk of {name}", band * self.dtype.itemsize, MAX_EPISODE_BYTES, "bytes")

    def first_missing_chunk(self) -> tuple[int, str] | None:
        """Its first row, and its file."""
        for band in range(-(-self.shape[0] // self.chunks[0])):
            for index in self._chunks_of(band):
                if self._file(index) not in self.store.sizes:
                    return band * self.chunks[0], self._file(index)
        return None

    def __getitem__(self, rows: slice) -> np.ndarray:
        size = self.chunks[0]
        first, stop = rows.start // size, -(-rows.stop // size)
        values = np.full(((stop - first) * size, *self.shape[1:]), self._fill, self.dtype)
        for band in range(first, stop):
            for index in self._chunks_of(band):
                if self._file(index) in self.store.sizes:
                    corner = zip((band - first, *index[1:]), self.chunks, strict=True)
                    place = values[tuple(slice(i * n, (i + 1) * n) for i, n in corner)]
                    place[...] = self._decode(self._file(index))[tuple(map(slice, place.shape))]
        return values[rows.start - first * size : rows.stop - first * size]

    def _chunks_of(self, band: int) -> Iterator[tuple[int, ...]]:
        counts = (-(-n // chunk) for n, chunk in zip(self.shape[1:], self.chunks[1:], strict=True))
        return itertools.product([band], *map(range, counts))

    def _file(self, index: tuple[int, ...]) -> str:
        return f"{self.name}/{self._separator.join(map(str, index))}"

    def _decode(self, file: str) -> np.ndarray:
        size = math.prod(self.chunks) * self.dtype.itemsize
        data: Any = self.store.read(file, 8 * size + 2**16)
        try:
            for codec in self._codecs:
                # Blosc trusts the length in its header, and would read past a chunk cut short.
                stated = int.from_bytes(bytes(data[12:16]), "little")
                if codec.codec_id == "blosc" and (len(data) < 16 or stated != len(data)):
                    raise ValueError("it is cut short")
                data = codec.decode(data)
            return np.frombuffer(data, self.dtype).reshape(self.chunks, order=self._order)
        except Exception as error:  # each codec has errors of its own
            raise DamagedError(f"{file} is damaged: {error}.") from error
