"""Stage outputs: `stages/<kind>/<key>/`, built in `<key>.partial/` and renamed when whole.

A key has further outputs, `<key>-1` and so on, if its stage read other things at other times.
"""

import contextlib
import os
import shutil
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from ...rl_core.base.errors import DamagedError, StageError
from .files import (
    ALWAYS_HASHED_BYTES,
    FileList,
    list_files,
    read_sealed,
    sync,
    total_bytes,
    verify_files,
    write_atomically,
    write_sealed,
)
from .reads import Read
from .workspace import Workspace

VERSION = 1
RESULT_NAMES = {
    "expert": "policy",
    "student": "policy",
    "demos": "demos.zarr",
    "evaluation": "score",
    "estimate": "estimate",
}
SCRATCH_FILES = ("id", "identity", "progress", "seconds")
SCRATCH_FOLDERS = ("checkpoint", "ranks", "reads")


@dataclass(frozen=True)
class Ref:
    """What tasks pass to each other. It holds no path, so a workspace can move."""

    kind: str
    key: str
    digest: str
    side_digests: dict[str, str] = field(default_factory=dict)  # an expert's "snapshots"


class Identity(TypedDict):
    """What a key is the hash of."""

    kind: str
    settings: dict[str, Any]  # resolved configs, by section: "env", "student", …
    seed: int | None
    inputs: dict[str, str]  # digests, by role
    runtime: Mapping[str, Any]
    code: dict[str, str]  # hashes, by module; and those of listed files, as "file 0", …
    libraries: dict[str, str]  # versions


class Summary(TypedDict):
    """What a stage made, and from what."""

    digest: str
    side_digests: dict[str, str]
    metrics: dict[str, Any]  # numbers and words
    failure: str | None
    identity: Identity
    reads: list[Read]  # what it was seen to read that is not in its key
    unseen: list[Read]  # what it used that the cache cannot check
    cautions: list[str]  # its guesses, and doubts about its result
    created: float
    run: NotRequired[str]  # the id of the run that computed it
    seconds: float  # with the parts before each resume


class Manifest(Summary):
    kind: str
    key: str
    id: str  # of the computation
    files: FileList


@dataclass(frozen=True)
class Output:
    folder: Path
    manifest: Manifest

    @property
    def ref(self) -> Ref:
        made = self.manifest
        return Ref(made["kind"], made["key"], made["digest"], made["side_digests"])

    @property
    def path(self) -> Path:
        return self.folder / RESULT_NAMES[self.manifest["kind"]]

    @property
    def metrics(self) -> dict[str, Any]:
        return self.manifest["metrics"]

    @property
    def cautions(self) -> list[str]:
        """To be shown whenever it is used."""
        return self.manifest["cautions"]

    @property
    def own_reads(self) -> dict[str, str]:
        """The hashes of what it read of the user's that is not in its key."""
        return {read.label: read.state for read in self.manifest["reads"] if read.kind != "library"}


class Slot:
    """The place of one output. Hold its lock to change it."""

    def __init__(self, workspace: Workspace, kind: str, key: str) -> None:
        self.workspace, self.kind, self.key = workspace, kind, key
        self.folder = workspace.stages / kind / key
        self.plain_key = key.partition("-")[0]  # its outputs share a lock, a pin and a partial
        self.partial = self.folder.with_name(f"{self.plain_key}.partial")
        self._stamp = self.folder / "verified"

    def lock(self) -> Any:
        return self.workspace.lock(self.plain_key)

    def read(self) -> Output:
        """The output as its manifest describes it, without checking its files."""
        stored = read_sealed(self.folder / "manifest.json", "stage", VERSION)
        # Older releases noted none.
        reads = {name: [Read(*r) for r in stored.get(name, ())] for name in ("reads", "unseen")}
        return Output(self.folder, cast(Manifest, {"cautions": [], **stored, **reads}))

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
            write_atomically(self._stamp, b"")  # only its owner could set an old one's time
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

    @property
    def resumes(self) -> bool:
        return (self.partial / "checkpoint" / "checkpoint.json").exists()

    def abandon(self) -> None:
        shutil.rmtree(self.partial, ignore_errors=True)

    def commit(self, summary: Summary) -> Output:
        kept = (
            path
            for path in self.partial.rglob("*")
            if path.is_file()
            and path.relative_to(self.partial).parts[0]
            not in (*SCRATCH_FILES, *SCRATCH_FOLDERS, "manifest.json")
        )
        files = list_files(self.partial, kept)
        content = Manifest(kind=self.kind, key=self.key, id=self.begin(), **summary, files=files)
        write_sealed(self.partial / "manifest.json", "stage", VERSION, content)
        self.remove()
        self.partial.rename(self.folder)
        sync(self.folder.parent)
        for name in SCRATCH_FOLDERS:
            shutil.rmtree(self.folder / name, ignore_errors=True)
        for name in SCRATCH_FILES:
            (self.folder / name).unlink(missing_ok=True)
        return self.read()

    def remove(self) -> None:
        """Renamed first, so that a kill cannot leave half an output in place."""
        trash = self.folder.with_name(f"{self.key}.removed")
        shutil.rmtree(trash, ignore_errors=True)
        if self.folder.exists():
            self.folder.rename(trash)
            shutil.rmtree(trash)


def outside_policy(settings: Mapping[str, Any]) -> str | None:
    """The digest of a student's init or a loaded expert's source, if that is no stage's output."""
    model = settings.get("init") or settings.get("expert", {}).get("model")
    return model and model["digest"]


def open_output(workspace: Workspace, ref: Ref) -> Output:
    output = Slot(workspace, ref.kind, ref.key).read()
    if output.ref != ref:
        raise StageError(f"Another command has just refreshed its {ref.kind}. Run again.")
    return output
