"""Arrays of a Zarr store of version 2 or 3, in a folder or a zip.

Zarr's own reader would use any codec that a store names, pickle included, and would read a
missing chunk as zeros. So the chunks are found here, and only known codecs decode them.
"""

import itertools
import json
import math
import os
import re
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.buffer import cpu
from zarr.storage import MemoryStore

from ....rl_core.base.errors import DamagedError, InputError
from ..formats import EPISODE_ENDS
from .limits import MAX_EPISODE_BYTES, MAX_JSON_BYTES, check_limit, check_shape

COMPRESSORS = ("blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma")
FILTERS = ("shuffle", "delta", "quantize", "bitround", "fixedscaleoffset", "packbits", "astype")
CHECKSUMS = ("crc32", "crc32c", "adler32", "fletcher32")
LAYOUTS = ("bytes", "transpose", "sharding_indexed")  # of version 3
LEAVE_OUT = "Leave it out with observation_keys"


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
        self._root = roots.pop().rpartition("meta/")[0]  # a zipped folder keeps its name
        self.sizes = {
            entry.filename.removeprefix(self._root): entry.file_size
            for entry in entries
            if entry.filename.startswith(self._root)
        }

    def arrays(self) -> list[str]:
        found = [name.rpartition("/") for name in sorted(self.sizes)]
        return [
            folder
            for folder, _, file in found
            if file == ".zarray"
            or (folder and file == "zarr.json" and "shape" in self.about(f"{folder}/{file}"))
        ]

    def array(self, name: str) -> "ZarrArray":
        return (Zarr3Array if f"{name}/zarr.json" in self.sizes else Zarr2Array)(self, name)

    def about(self, name: str) -> dict[str, Any]:
        return json.loads(self.read(name, MAX_JSON_BYTES))

    def read(self, name: str, max_bytes: int) -> bytes:
        if name not in self.sizes:
            raise DamagedError(f"{name} is missing.")
        check_limit(name, self.sizes[name], max_bytes, "bytes")
        if self._archive:
            return self._archive.read(self._root + name)
        return (self._path / name).read_bytes()


class ZarrArray(ABC):
    def __init__(
        self, store: Store, name: str, shape: list[int], chunks: list[int], dtype: np.dtype
    ) -> None:
        self.store, self.name, self.dtype = store, name, dtype
        self.shape, self.chunks = tuple(map(int, shape)), tuple(map(int, chunks))
        self._fill: Any = 0
        if self.dtype.kind not in "biuf":
            raise InputError(f"{name} does not hold plain numbers. {LEAVE_OUT}.")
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
                    place[...] = self._chunk(self._file(index))[tuple(map(slice, place.shape))]
        return values[rows.start - first * size : rows.stop - first * size]

    def _chunks_of(self, band: int) -> Iterator[tuple[int, ...]]:
        counts = (-(-n // chunk) for n, chunk in zip(self.shape[1:], self.chunks[1:], strict=True))
        return itertools.product([band], *map(range, counts))

    def _chunk(self, file: str) -> np.ndarray:
        data = self.store.read(file, 8 * math.prod(self.chunks) * self.dtype.itemsize + 2**16)
        try:
            return self._decode(data)
        except Exception as error:  # each codec has errors of its own
            raise DamagedError(f"{file} is damaged: {error}.") from error

    def _check_codec(self, codec: str, settings: dict[str, Any]) -> None:
        types = [np.dtype(v) for k, v in settings.items() if k.endswith(("dtype", "astype")) and v]
        if codec not in COMPRESSORS + FILTERS + CHECKSUMS + LAYOUTS or any(
            dtype.hasobject for dtype in types
        ):
            raise InputError(
                f"{self.name} is encoded with '{codec}', which demoflow does not decode. "
                f"{LEAVE_OUT}, or save it again with Blosc."
            )

    @abstractmethod
    def _file(self, index: tuple[int, ...]) -> str: ...

    @abstractmethod
    def _decode(self, data: bytes) -> np.ndarray: ...


class Zarr2Array(ZarrArray):
    def __init__(self, store: Store, name: str) -> None:
        about = store.about(f"{name}/.zarray")
        dtype = np.dtype(about["dtype"] if isinstance(about["dtype"], str) else "O")
        super().__init__(store, name, about["shape"], about["chunks"], dtype)
        self._order, self._fill = about["order"], about["fill_value"] or 0
        self._separator = about.get("dimension_separator") or "."
        codecs = [c for c in (about["compressor"], *reversed(about["filters"] or ())) if c]
        for codec in codecs:
            self._check_codec(codec["id"], codec)
        self._codecs = [numcodecs.get_codec(codec) for codec in codecs]

    def _file(self, index: tuple[int, ...]) -> str:
        return f"{self.name}/{self._separator.join(map(str, index))}"

    def _decode(self, data: Any) -> np.ndarray:
        for codec in self._codecs:
            data = codec.decode(_whole_blosc(data) if codec.codec_id == "blosc" else data)
        return np.frombuffer(data, self.dtype).reshape(self.chunks, order=self._order)


class Zarr3Array(ZarrArray):
    """Zarr decodes each chunk or shard, as the only one of an array in memory."""

    def __init__(self, store: Store, name: str) -> None:
        about = store.about(f"{name}/zarr.json")
        chunks, kind = about["chunk_grid"]["configuration"]["chunk_shape"], about["data_type"]
        plain = isinstance(kind, str) and re.fullmatch(r"bool|(u?int|float)\d+", kind)
        super().__init__(store, name, about["shape"], chunks, np.dtype(kind if plain else "O"))
        codecs = list(about["codecs"])
        for codec in codecs:  # which grows by those inside a shard
            settings = codec.get("configuration", {})
            self._check_codec(codec["name"].removeprefix("numcodecs."), settings)
            codecs += [*settings.get("codecs", ()), *settings.get("index_codecs", ())]
        self._blosc = about["codecs"][-1]["name"].endswith("blosc")
        one = json.dumps(about | {"shape": chunks}).encode()
        self._memory: dict[str, Any] = {"zarr.json": cpu.Buffer.from_bytes(one)}
        self._one = zarr.open_array(MemoryStore(self._memory), mode="r", zarr_format=3)
        self._fill = self._one.fill_value

    def _file(self, index: tuple[int, ...]) -> str:
        return f"{self.name}/{self._one.metadata.encode_chunk_key(index)}"

    def _decode(self, data: bytes) -> np.ndarray:
        key = self._one.metadata.encode_chunk_key((0,) * len(self.chunks))
        self._memory[key] = cpu.Buffer.from_bytes(_whole_blosc(data) if self._blosc else data)
        return np.asarray(self._one[...])


def _whole_blosc(data: Any) -> Any:
    """Blosc trusts the length in its header, and would read past a chunk cut short."""
    if len(data) < 16 or int.from_bytes(bytes(data[12:16]), "little") != len(data):
        raise ValueError("it is cut short")
    return data
