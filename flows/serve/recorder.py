"""Record robots' episodes. artifacts/datasets/recording.py has the folder's layout.

An episode's ticks are appended to a spool file as they come, so none stays in memory. At its end
the spool becomes a dataset. One that a killed server left is stored when the next one starts.
"""

import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from ...artifacts.datasets.attributes import RECORDING
from ...artifacts.datasets.reader import Dataset
from ...artifacts.datasets.recording import VERSION, episode_folders
from ...artifacts.datasets.writer import DatasetWriter
from ...artifacts.store.content_hashes import LITTER
from ...artifacts.store.files import sync, write_sealed
from ...rl_core.base.alignment import align
from ...rl_core.base.errors import InputError
from ...rl_core.base.parsing import about
from ...rl_core.base.schema import Schema
from .layout import unbounded
from .spool import Spool, read_spool

WORK = ".demoflow"  # a name that the hash of a source leaves out


class Recorder:
    def __init__(self, folder: Path, served: Schema, say: Callable[[str], None]) -> None:
        self.folder, self.work = folder, folder / WORK
        if not (folder / RECORDING).exists():
            if folder.exists() and not all(LITTER.fullmatch(f.name) for f in folder.iterdir()):
                raise InputError(f"{folder} is not a recording. Give a new or empty folder.")
            write_sealed(folder / RECORDING, "recording", VERSION, {})
        self.work.mkdir(exist_ok=True)
        self._claim = FileLock(self.work / "recording.lock", thread_local=False)
        try:
            self._claim.acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another server records in {folder}. Give another folder.") from None
        self._lock = threading.Lock()
        earlier = episode_folders(folder)
        self._next = int(earlier[-1].name) + 1 if earlier else 0
        last = Dataset(earlier[-1]).provenance.get("spool") if earlier else None
        for spool in sorted(self.work.glob("*.spool")):
            if spool.stem == last:  # it was stored just before the kill
                spool.unlink()
            elif (number := self.store(spool)) is not None:
                say(f"Recovered episode {number}, which the last server had not stored.")
        stored = episode_folders(folder)
        self._schema = Dataset(stored[0]).schema if stored else None
        if self._schema:
            self._require_fit(self._schema, served, ("the recording", "the policy"))

    def begin(self, robot: Schema, model: str) -> Spool:
        with self._lock:
            # The policy's bounds may be only the range of its demos, which a person can leave.
            self._schema = self._schema or replace(
                robot, actions=tuple(map(unbounded, robot.actions))
            )
            file = self.work / f"{time.time_ns()}.spool"
            # Both ways, so that nothing is dropped.
            self._require_fit(robot, self._schema, ("the robot", "the recording"))
            self._require_fit(self._schema, robot, ("the recording", "the robot"))
            return Spool(file, robot, self._schema, model)

    def store(self, spool: Path) -> int | None:
        """The episode's number, or None if no step of it was reported."""
        if not (found := read_spool(spool)):
            spool.unlink()
            return None
        (episode, schema), partial = found, spool.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        has_box = any(unbounded(part) is not part for part in schema.actions)
        provenance = {"spool": spool.stem, "guessed_spaces": ["action"] if has_box else []}
        with DatasetWriter(partial, schema=schema, provenance=provenance) as writer:
            writer.add(episode)
        with self._lock:
            number, self._next = self._next, self._next + 1
            partial.rename(self.folder / f"{number:06}")
            sync(self.folder)
            spool.unlink()
        return number

    def close(self) -> None:
        self._claim.release()

    def _require_fit(self, source: Schema, target: Schema, owners: tuple[str, str]) -> None:
        with about(f"{self.folder} holds other episodes, so record in a new folder"):
            align(source, target, owners)
