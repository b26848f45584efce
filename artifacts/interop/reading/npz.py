"""The arrays of an `.npz` file, read as streams. Its pickled arrays are never opened."""

import contextlib
import zipfile
from pathlib import Path

from ....rl_core.base.errors import DamagedError
from .arrays import NpyArray
from .source import Request


class Npz:
    def __init__(self, path: Path, request: Request) -> None:
        self._files = request.files
        self._archive = request.files.enter_context(zipfile.ZipFile(path))
        self.names = {name.removesuffix(".npy") for name in self._archive.namelist()}

    def __getitem__(self, name: str) -> NpyArray:
        """A new stream each time: one that is read straight through has its checksum compared."""
        if name not in self.names:
            raise DamagedError(f"{name} is missing.")
        entry = self._archive.getinfo(f"{name}.npy")
        array = NpyArray(name, self._files.enter_context(self._archive.open(entry)))
        if array.file_bytes != entry.file_size:
            raise DamagedError(f"{name} does not hold the shape that it states, {array.shape}.")
        return array

    def readable(self) -> dict[str, NpyArray]:
        """Those of numbers, text or dates, in the file's order."""
        found = {}
        for entry in self._archive.infolist():
            name, stream = entry.filename[:-4], self._files.enter_context(self._archive.open(entry))
            with contextlib.suppress(DamagedError):
                found[name] = NpyArray(name, stream, kinds="biufUM")
        return found

    def columns(self, *names: str) -> dict[str, NpyArray]:
        return {name: self[name] for name in names}
