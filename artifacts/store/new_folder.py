"""Make a folder that appears whole or not at all, and never in place of anything."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...rl_core.base.errors import InputError
from .files import sync

PREFIX, SUFFIX = ".demoflow-", ".partial"


def check_free(path: Path) -> None:
    if os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path} already exists. Choose another name, or remove it first.")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Fill the hidden folder that this gives. It takes the name `path` if the block ends well."""
    check_free(path)
    target = path.resolve()
    home = next(parent for parent in target.parents if parent.exists())
    if not home.is_dir():
        raise InputError(f"{path} cannot be made, as {home} is not a folder.")
    with scratch_folder(home) as partial:
        yield partial
        sync(*partial.rglob("*"), partial)
        check_free(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.rename(target)  # fails, rather than replace anything but an empty folder
        sync(target.parent)


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """An empty folder that goes with the block, or if the process is killed, with the next one.

    It lies beside a lock, which the OS releases however its process ends.
    """
    parent = parent or Path(tempfile.gettempdir())
    _remove_abandoned(parent)
    while True:
        holder = Path(tempfile.mkdtemp(SUFFIX, PREFIX, parent))
        # Until it is locked, another process may take it for abandoned.
        with suppress(FileNotFoundError):
            lock = (holder / "lock").open("a")
            fcntl.flock(lock, fcntl.LOCK_EX)
            if (holder / "lock").exists():
                break
            lock.close()
    try:
        with lock:
            (folder := holder / "new").mkdir()
            yield folder
    finally:
        shutil.rmtree(holder, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    for holder in parent.glob(f"{PREFIX}*{SUFFIX}"):
        with suppress(OSError):  # it is in use, or has just gone
            if holder.lstat().st_uid == os.getuid() and not holder.is_symlink():
                with (holder / "lock").open("a") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(holder)
