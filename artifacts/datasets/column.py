"""One array of a dataset that is being written."""

import hashlib
import math
from pathlib import Path

import numpy as np
import zarr
from numcodecs import Zstd
from zarr.codecs import ZstdCodec

from ..store.files import FileList
from .attributes import is_packet_data
from .stream import Values

CHUNK_BYTES = 2**20
MAX_CHUNK_ROWS = 2**16
LEVEL = 3


class Column:
    """Whole chunks go straight to disk; Zarr's metadata follows at the end."""

    def __init__(self, folder: Path, name: str, like: Values, files: FileList) -> None:
        self.folder, self.name, self.files = folder, name, files
        row_bytes = max(1, math.prod(like.shape[1:]) * like.dtype.itemsize)
        rows = min(MAX_CHUNK_ROWS, 2 ** int(math.log2(max(1, CHUNK_BYTES // row_bytes))))
        rows = CHUNK_BYTES if is_packet_data(name) else rows
        self.buffer = np.zeros((rows, *like.shape[1:]), like.dtype.newbyteorder("<"))
        self.length = 0

    def append(self, values: np.ndarray) -> None:
        size = len(self.buffer)
        while len(values):
            start = self.length % size
            count = min(len(values), size - start)
            self.buffer[start : start + count], values = values[:count], values[count:]
            self.length += count
            if self.length % size == 0:
                self._write_chunk()

    def pad(self, rows: int) -> None:
        self.append(np.zeros((rows, *self.buffer.shape[1:]), self.buffer.dtype))

    def finish(self, group: zarr.Group) -> None:
        if used := self.length % len(self.buffer):
            self.buffer[used:] = 0
            self._write_chunk()
        group.create_array(
            self.name,
            shape=(self.length, *self.buffer.shape[1:]),
            chunks=self.buffer.shape,
            dtype=self.buffer.dtype,
            compressors=ZstdCodec(level=LEVEL, checksum=True),
            chunk_key_encoding={"name": "default", "separator": "."},
        )

    def _write_chunk(self) -> None:
        index = (self.length - 1) // len(self.buffer)
        name = f"{self.name}/c.{index}" + ".0" * (self.buffer.ndim - 1)
        data = bytes(Zstd(level=LEVEL, checksum=True).encode(self.buffer.tobytes()))
        (self.folder / self.name).mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(data)
        self.files[name] = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
