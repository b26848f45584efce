"""Arrays of a Zarr store of version 2 or 3, in a folder or a zip.

Zarr reads them after the checks that it lacks: it would use any codec that a store names, pickle
included, and would read a missing chunk as zeros.
"""

import json
import math
import re
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.core.sync import sync
from zarr.storage import LocalStore, StorePath, ZipStore

from ....rl_core.base.errors import DamagedError, InputError
from ...datasets.stream import Stream
from ...store.content_hashes import files_in
from ..formats import EPISODE_ENDS
from .arrays import stream
from .limits import MAX_JSON_BYTES, check_limit

COMPRESSORS = ("blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma")
FILTERS = ("shuffle", "delta", "quantize", "bitround", "fixedscaleoffset", "packbits", "astype")
CHECKSUMS = ("crc32", "crc32c", "adler32", "fletcher32")
LAYOUTS = ("bytes", "transpose", "sharding_indexed")  # of version 3
NUMBERS = r"[<>|][biuf]\d+|bool|(u?int|float)\d+"  # as versions 2 and 3 name their types
CHUNK = r"(c[./])?\d[\d./]*"  # a chunk's file, from its array's folder
LEAVE_OUT = "Leave it out with observation_keys"


class Store:
    def __init__(self, path: Path, files: ExitStack) -> None:
        if path.is_dir():
            self._sizes = {name: status.st_size for name, status in files_in(path).items()}
            self._open = lambda name: (path / name).open("rb")
            self._zarr = StorePath(LocalStore(path, read_only=True))
            return
        archive = files.enter_context(zipfile.ZipFile(path))
        sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
        (ends,) = (name for name in sizes if name.endswith(EPISODE_ENDS))  # or it was unpacked
        root = ends.rpartition("meta/")[0]  # a zipped folder keeps its name
        self._sizes = {n.removeprefix(root): s for n, s in sizes.items() if n.startswith(root)}
        self._open = lambda name: archive.open(root + name)
        self._zarr = StorePath(files.enter_context(sync(ZipStore.open(path, mode="r"))), root)

    def keys(self) -> list[str]:
        """The arrays in `data`."""
        found = (re.fullmatch(r"data/(.+)/(\.zarray|zarr\.json)", n) for n in sorted(self._sizes))
        keys = [name[1] for name in found if name and "shape" in self._metadata(f"data/{name[1]}")]
        for file in self._sizes:  # else the key would drop out of the observation in silence
            if (chunk := re.fullmatch(rf"data/([^/]+)/{CHUNK}", file)) and chunk[1] not in keys:
                lost = "zarr.json" if chunk[2] else ".zarray"
                raise DamagedError(f"data/{chunk[1]}/{lost} is missing.")
        return keys

    def array(self, name: str, on_missing: Callable[[int, str], None]) -> Stream:
        """`on_missing` is called with the first row and the file of each chunk that is absent."""
        about = self._metadata(name)
        if about["zarr_format"] == 2:
            dtype, listed = about["dtype"], [*(about["filters"] or ()), about["compressor"]]
            codecs = [{"name": codec["id"], "configuration": codec} for codec in listed if codec]
        else:
            dtype, codecs = about["data_type"], about["codecs"]
        if not re.fullmatch(NUMBERS, str(dtype)):
            raise InputError(f"{name} does not hold plain numbers. {LEAVE_OUT}.")
        _check_codecs(name, codecs)
        array = zarr.Array.from_dict(self._zarr / name, about)
        chunks = array.shards or array.chunks
        rows = stream(name, array, chunks)
        bands, *counts = (math.ceil(n / size) for n, size in zip(array.shape, chunks, strict=True))
        for index in ((band, *rest) for band in range(bands) for rest in np.ndindex(*counts)):
            if (file := f"{name}/{array.metadata.encode_chunk_key(index)}") not in self._sizes:
                on_missing(index[0] * chunks[0], file)
        is_blosc = bool(codecs) and codecs[-1]["name"].endswith("blosc")
        self._check_chunks(name, math.prod(chunks) * array.dtype.itemsize, is_blosc)
        return rows

    def _metadata(self, name: str) -> dict[str, Any]:
        file = f"{name}/zarr.json" if f"{name}/zarr.json" in self._sizes else f"{name}/.zarray"
        check_limit(file, self._sizes[file], MAX_JSON_BYTES, "bytes")
        with self._open(file) as opened:
            return json.load(opened)

    def _check_chunks(self, name: str, unpacked: int, is_blosc: bool) -> None:
        for file in filter(re.compile(f"{re.escape(name)}/{CHUNK}").fullmatch, self._sizes):
            check_limit(file, size := self._sizes[file], 8 * unpacked + 2**16, "bytes")
            if is_blosc:  # it trusts the length in its header, and would read past a short chunk
                with self._open(file) as chunk:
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
