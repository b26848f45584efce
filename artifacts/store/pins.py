"""The keys that running commands use, which `gc` must leave alone.

They are listed in each command's note, whose lock it holds while it lives.
"""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import BaseFileLock

from .files import disk_faults
from .workspace import Workspace


def pins_lock(workspace: Workspace) -> BaseFileLock:
    return workspace.lock("pins")


def pin(workspace: Workspace, note: Path, key: str) -> None:
    """Call before looking for the key's output."""
    with disk_faults(), pins_lock(workspace), note.open("a") as file:
        print(key, file=file)


@contextlib.contextmanager
def pinning(workspace: Workspace) -> Iterator[Callable[[str], None]]:
    """Gives a `pin` that lasts until the block ends, for a command with no note of its own."""
    note = workspace.root / "pinned" / uuid.uuid4().hex
    with disk_faults(), workspace.lock(note.name) as lock:
        note.parent.mkdir(exist_ok=True)
        try:
            yield lambda key: pin(workspace, note, key)
        finally:
            note.unlink(missing_ok=True)
            Path(lock.lock_file).unlink(missing_ok=True)


def pinned_keys(workspace: Workspace) -> set[str]:
    keys: set[str] = set()
    for note in (*workspace.root.glob("running/*"), *workspace.root.glob("pinned/*")):
        if workspace.is_locked(note.name):
            with contextlib.suppress(FileNotFoundError):
                keys.update(note.read_text().split())
    return keys
