"""Keep a SQLite database to one host at a time: over a network, its locks cannot be relied on.

Each process that uses a database holds the lock of a file that is named for its host.
"""

import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from .workspace import Workspace, slug


def other_host(workspace: Workspace, database: str) -> str | None:
    """The name of another host that is using the database now."""
    for file in _claims(workspace, database):
        host = file.stem.split("@")[1]
        if host != slug(socket.gethostname()) and workspace.is_locked(file.stem):
            return host
    return None


@contextmanager
def claim(workspace: Workspace, database: str) -> Iterator[str | None]:
    """Gives None, and keeps other hosts out meanwhile; or else the host that was there first."""
    name = f"{database}@{slug(socket.gethostname())}@{uuid.uuid4().hex}"
    lock = workspace.lock(name)
    ours = FileLock(lock.lock_file, mode=lock.mode, thread_local=False)  # any thread may end it
    with workspace.lock(f"{database}-hosts"):
        for file in _claims(workspace, database):
            if not workspace.is_locked(file.stem):
                file.unlink(missing_ok=True)
        if (first := other_host(workspace, database)) is None:
            ours.acquire()
    try:
        yield first
    finally:
        ours.release()


def _claims(workspace: Workspace, database: str) -> list[Path]:
    return list(workspace.root.glob(f"locks/{database}@*@*.lock"))
