"""A column too large for memory, unpacked into a scratch file and read a few rows at a time.

Not a memory map, whose touched pages would count as this process's memory; and not the compressed
chunks, as one random frame would cost a whole chunk's decoding.
"""

import os
import tempfile
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

import numpy as np


class ScratchRows:
    def __init__(self, pieces: Iterable[np.ndarray], folder: Path | None) -> None:
        # It has no name, so it is gone as soon as the process is, however that ends.
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        for piece in pieces:
            self._like = piece[:1].copy()
            self._file.write(np.ascontiguousarray(piece).data)
        self._file.flush()

    def __del__(self) -> None:
        self._file.close()

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        wanted, places = np.unique(rows, return_inverse=True)
        values = np.empty((len(wanted), *self._like.shape[1:]), self._like.dtype)
        starts = np.flatnonzero(np.diff(wanted, prepend=-2) > 1).tolist()  # of consecutive runs
        runs = [
            (int(wanted[start]) * self._like.nbytes, values[start:stop])
            for start, stop in pairwise([*starts, len(wanted)])
        ]
        # Asked for all at once, a disk fetches them side by side, and nothing around them.
        for offset, run in runs if hasattr(os, "posix_fadvise") else ():
            os.posix_fadvise(self._file.fileno(), offset, run.nbytes, os.POSIX_FADV_WILLNEED)
        for offset, run in runs:
            os.preadv(self._file.fileno(), [run.data], offset)
        return values[places]
