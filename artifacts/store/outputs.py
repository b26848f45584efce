"""Stage outputs: `stages/<kind>/<key>/`, built in `<key>.partial/` and renamed when whole."""

import contextlib
import os
import shutil
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...rl_core.base.errors import DamagedError
from .files import (
    ALWAYS_HASHED_BYTES,
    list_files,
    read_sealed,
    total_bytes,
    verify_files,
    write_atomically,
    write_sealed,
)
from .workspace import Workspace

VERSION = 1
RESULT_NAMES = {
    "expert": "policy",
    "student": "policy",
    "demos": "demos.zarr",
    "evaluation": "score",
}


@dataclass(frozen=True)
class Ref:
    """What tasks pass to each other. It holds no path, so a workspace can move."""

    kind: str
    key: str
    digest: str
    side_digests: dict[str, str] = field(default_factory=dict)  # an expert's "snapshots"


@dataclass(frozen=True)
class Output:
    folder: Path
    manifest: dict[str, Any]

    @property
    def ref(self) -> Ref:
        return Ref(*(self.manifest[name] for name in ("kind", "key", "digest", "side_digests")))

    @property
    def path(self) -> Path:
        return self.folder / RESULT_NAMES[self.manifest["kind"]]

    @property
    def metrics(self) -> dict[str, Any]:
        return self.manifest["metrics"]


class Slot:
    """The place of one key's output. Hold its lock to change it."""

    def __init__(self, workspace: Workspace, kind: str, key: str) -> None:
        self.workspace, self.kind, self.key = workspace, kind, key
        self.folder = workspace.stages / kind / key
        self.partial = self.folder.with_name(f"{key}.partial")
        self._stamp = self.folder / "verified"

    def lock(self) -> Any:
        return self.workspace.lock(self.key)

    def read(self) -> Output:
        """The output as its manifest describes it, without checking its files."""
        return Output(self.folder, read_sealed(self.folder / "manifest.json", "stage", VERSION))

    def verified(self) -> Output | None:
        """None if there is no output. Raises DamagedError if there is a damaged one."""
        if not self.folder.exists():
            return None
        output, started = self.read(), time.time() - 1  # file times are coarse
        files = output.manifest["files"]
        if total_bytes(files) <= ALWAYS_HASHED_BYTES:
            verify_files(self.folder, files)
            return output
        # A large output is hashed only where it was touched since it was last found whole.
        verify_files(self.folder, files, self._stamp.stat().st_mtime if self._stamp.exists() else 0)
        with contextlib.suppress(OSError):
            self._stamp.touch()
            os.utime(self._stamp, (started, started))
        return output

    def usable(self) -> Output | None:
        try:
            return self.verified()
        except DamagedError:
            return None

    def distrust(self) -> None:
        """Have the next check hash every file."""
        self._stamp.unlink(missing_ok=True)

    def begin(self) -> str:
        """Make the partial folder, or find it. Returns this computation's id, kept on resuming."""
        note = self.partial / "id"
        with contextlib.suppress(OSError, ValueError):
            return uuid.UUID(note.read_text()).hex
        computation = uuid.uuid4().hex
        write_atomically(note, computation.encode())
        return computation

    def abandon(self) -> None:
        shutil.rmtree(self.partial, ignore_errors=True)

    def commit(self, manifest: dict[str, Any]) -> Output:
        scratch = {"id", "progress", "checkpoint", "ranks", "manifest.json"}
        kept = (
            path
            for path in self.partial.rglob("*")
            if path.is_file() and path.relative_to(self.partial).parts[0] not in scratch
        )
        content = {"kind": self.kind, "key": self.key, "id": self.begin(), **manifest}
        content["files"] = list_files(self.partial, kept)
        write_sealed(self.partial / "manifest.json", "stage", VERSION, content)
        self.remove()
        self.partial.rename(self.folder)
        for name in ("checkpoint", "ranks"):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        for name in ("id", "progress"):
            (self.folder / name).unlink(missing_ok=True)
        return self.read()

    def remove(self) -> None:
        """Renamed first, so that a kill cannot leave half an output in place."""
        trash = self.folder.with_name(f"{self.key}.removed")
        shutil.rmtree(trash, ignore_errors=True)
        if self.folder.exists():
            self.folder.rename(trash)
            shutil.rmtree(trash)


def open_output(workspace: Workspace, ref: Ref) -> Output:
    return Slot(workspace, ref.kind, ref.key).read()
