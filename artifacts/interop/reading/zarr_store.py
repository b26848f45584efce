"""Arrays of a Zarr store of version 2 or 3, in a folder or a zip.

Zarr reads them after the checks that it lacks: it would use any codec that a store names, pickle
included, and would read a missing chunk as zeros.
"""

import itertools
import json
import math
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
import zarr
from zarr.core.sync import sync
from zarr.storage import LocalStore, StorePath, ZipStore

from ....rl_core.base.errors import DamagedError, InputError
from ...store.content_hashes import files_in
from ..formats import EPISODE_ENDS
from .limits import MAX_EPISODE_BYTES, MAX_JSON_BYTES, check_limit, check_shape

COMPRESSORS = ("blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma")
FILTERS = ("shuffle", "delta", "quantize", "bitround", "fixedscaleoffset", "packbits", "astype")
CHECKSUMS = ("crc32", "crc32c", "adler32", "fletcher32")
LAYOUTS = ("bytes", "transpose", "sharding_indexed")  # of version 3
NUMBERS = r"[<>|][biuf]\d+|bool|(u?int|float)\d+"  # as versions 2 and 3 name their types
LEAVE_OUT = "Leave it out with observation_keys"


class Store:
    """`sizes` has each file's path from the store's root."""

    def __init__(self, path: Path, files: ExitStack) -> None:
        self._path, self._archive, self._root = path, None, ""
        if path.is_dir():
            self.sizes = {name: status.st_size for name, status in files_in(path).items()}
            self.zarr = StorePath(LocalStore(path, read_only=True))
            return
        self._archive = files.enter_context(zipfile.ZipFile(path))
        sizes = {entry.filename: entry.file_size for entry in self._archive.infolist()}
        if len(roots := [name for name in sizes if name.endswith(EPISODE_ENDS)]) > 1:
            raise InputError(f"It holds {len(roots)} stores. Unzip it, and give one of them.")
        root = self._root = roots[0].rpartition("meta/")[0]  # a zipped folder keeps its name
        self.sizes = {n.removeprefix(root): size for n, size in sizes.items() if n.startswith(root)}
        self.zarr = StorePath(files.enter_context(sync(ZipStore.open(path, mode="r"))), root)

    def arrays(self) -> list[str]:
        found = (re.fullmatch(r"(.+)/(\.zarray|zarr\.json)", name) for name in sorted(self.sizes))
        return [match[1] for match in found if match and "shape" in self.metadata(match[1])]

    def metadata(self, name: str) -> dict[str, Any]:
        file = f"{name}/zarr.json" if f"{name}/zarr.json" in self.sizes else f"{name}/.zarray"
        check_limit(file, self.sizes[file], MAX_JSON_BYTES, "bytes")
        with self.open(file) as opened:
            return json.load(opened)

    def open(self, file: str) -> IO[bytes]:
        if self._archive:
            return self._archive.open(self._root + file)
        return (self._path / file).open("rb")


class ZarrArray:
    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name, about = store, name, store.metadata(name)
        if about["zarr_format"] == 2:
            dtype, listed = about["dtype"], [*(about["filters"] or ()), about["compressor"]]
            codecs = [{"name": codec["id"], "configuration": codec} for codec in listed if codec]
        else:
            dtype, codecs = about["data_type"], about["codecs"]
        if not re.fullmatch(NUMBERS, str(dtype)):
            raise InputError(f"{name} does not hold plain numbers. {LEAVE_OUT}.")
        _check_codecs(name, codecs)
        self._array = array = zarr.Array.from_dict(store.zarr / name, about)
        self.shape, self.chunks, self.dtype = array.shape, array.shards or array.chunks, array.dtype
        if not self.shape or min(self.chunks) < 1:
            raise DamagedError(f"{name} has shape {self.shape} and chunks {self.chunks}.")
        check_shape(name, self.shape)
        band = self.chunks[0] * math.prod(map(max, self.shape[1:], self.chunks[1:]))
        check_limit(f"A chunk of {name}", band * self.dtype.itemsize, MAX_EPISODE_BYTES, "bytes")
        self._blosc = bool(codecs) and codecs[-1]["name"].endswith("blosc")

    def first_missing_chunk(self) -> tuple[int, str] | None:
        """Its first row, and its file."""
        chunks = self._chunks(slice(0, self.shape[0]))
        return next(((row, file) for row, file in chunks if file not in self._store.sizes), None)

    def __getitem__(self, rows: slice) -> np.ndarray:
        for _, file in self._chunks(rows):
            if file in self._store.sizes:
                self._check_chunk(file)
        try:
            return np.asarray(self._array[rows])
        except Exception as error:  # each codec has errors of its own
            where = f"in rows {rows.start:,} to {rows.stop - 1:,}"
            raise DamagedError(f"{self._name} is damaged {where}: {error}.") from error

    def _chunks(self, rows: slice) -> Iterator[tuple[int, str]]:
        """The first row and the file of each chunk that holds some of these rows."""
        size, *others = self.chunks
        counts = [-(-n // chunk) for n, chunk in zip(self.shape[1:], others, strict=True)]
        for band in range(rows.start // size, -(-rows.stop // size)):
            for index in itertools.product([band], *map(range, counts)):
                yield band * size, f"{self._name}/{self._array.metadata.encode_chunk_key(index)}"

    def _check_chunk(self, file: str) -> None:
        size = self._store.sizes[file]
        check_limit(file, size, 8 * math.prod(self.chunks) * self.dtype.itemsize + 2**16, "bytes")
        if self._blosc:  # it trusts the length in its header, and would read past a short chunk
            with self._store.open(file) as chunk:
                if size < 16 or int.from_bytes(chunk.read(16)[12:], "little") != size:
                    raise DamagedError(f"{file} is damaged: it is cut short.")


def _check_codecs(name: str, codecs: list[dict[str, Any]]) -> None:
    for codec in codecs:
        kind, settings = codec["name"].removeprefix("numcodecs."), codec.get("configuration", {})
        types = [np.dtype(v) for k, v in settings.items() if k.endswith(("dtype", "astype")) and v]
        known = kind in COMPRESSORS + FILTERS + CHECKSUMS + LAYOUTS
        if not known or any(dtype.hasobject for dtype in types):
            raise InputError(
                f"{name} is encoded with '{kind}', which demoflow does not decode. {LEAVE_OUT}, "
                "or save it again with Blosc."
            )
        _check_codecs(name, [*settings.get("codecs", ()), *settings.get("index_codecs", ())])
