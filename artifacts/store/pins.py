"""The keys that running commands use, which `gc` must leave alone.

They are listed in each command's note under `running/`, whose lock it holds while it lives.
"""

import contextlib
from pathlib import Path

from filelock import BaseFileLock, Timeout

from .workspace import Workspace


def pins_lock(workspace: Workspace) -> BaseFileLock:
    return workspace.lock("pins")


def pin(workspace: Workspace, note: Path, key: str) -> None:
    """Call before looking for the key's output."""
    with pins_lock(workspace), note.open("a") as file:
        print(key, file=file)


def pinned_keys(workspace: Workspace) -> set[str]:
    keys: set[str] = set()
    for note in workspace.root.glob("running/*"):
        try:
            workspace.lock(note.name).acquire(timeout=0).lock.release()
        except Timeout:
            with contextlib.suppress(FileNotFoundError):
                keys.update(note.read_text().split())
    return keys
