"""The `.npy` arrays in a zip or gzip file, as Streams. Pickled ones are never opened."""

import contextlib
import math
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ....rl_core.base.errors import DamagedError
from ...datasets.stream import Stream
from . import arrays
from .limits import MAX_EPISODE_BYTES, check_limit, check_shape
from .source import Request


class NotAnArray(DamagedError):
    """A scalar or a pickle, which a table leaves out."""


def npy_stream(name: str, open_file: Callable[[], Any], size: int, kinds: str = "biuf") -> Stream:
    """Each pass opens the file anew and never seeks, so that its checksum is compared.

    `size` is the unpacked file's. gzip records it only modulo 2**32.
    """
    with open_file() as file:
        older = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if older else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read(file)
        header = file.tell()
    if dtype.kind not in kinds or not shape:
        held = "pickled objects" if dtype.hasobject else f"{dtype} of shape {shape}"
        raise NotAnArray(f"{name} holds {held}, not an array of plain numbers.")
    check_shape(name, shape)
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    if (header + shape[0] * row_bytes - size) % 2**32:
        raise DamagedError(f"{name} is cut short, or does not have its stated shape {shape}.")
    # In Fortran order a row is spread over the whole file.
    block_rows = max(1, shape[0] if fortran else arrays.BLOCK_BYTES // max(1, row_bytes))

    def blocks() -> Iterator[np.ndarray]:
        check_limit(name, block_rows * row_bytes, MAX_EPISODE_BYTES, "bytes to be read at once")
        with open_file() as file:
            file.read(header)
            for start in range(0, max(1, shape[0]), block_rows):
                rows = min(block_rows, shape[0] - start)
                try:
                    values = np.frombuffer(file.read(rows * row_bytes), dtype)
                    if start + rows == shape[0]:
                        file.read(1)  # gzip compares its checksum only when it is asked for more
                except Exception as error:  # zip, gzip and zlib each have errors of their own
                    raise DamagedError(f"{name} is damaged: {error}.") from error
                yield values.reshape(rows, *shape[1:], order="F" if fortran else "C")

    return Stream(shape, dtype, blocks)


class Npz:
    def __init__(self, path: Path, request: Request) -> None:
        self._archive = request.files.enter_context(zipfile.ZipFile(path))
        self.names = [name.removesuffix(".npy") for name in self._archive.namelist()]

    def array(self, name: str, kinds: str = "biuf") -> Stream:
        if name not in self.names:
            raise DamagedError(f"{name} is missing.")
        entry = self._archive.getinfo(f"{name}.npy")
        return npy_stream(name, lambda: self._archive.open(entry), entry.file_size, kinds)

    def readable(self) -> dict[str, Stream]:
        """Those of numbers, text or dates, in the file's order."""
        found = {}
        for name in self.names:
            with contextlib.suppress(NotAnArray):
                found[name] = self.array(name, kinds="biufUM")
        return found
