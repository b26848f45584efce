"""Hashes of the user's files and folders. A large file is read again only when it was touched."""

import contextlib
import os
import time
from pathlib import Path

from ...rl_core.base.errors import InputError
from .files import hash_file, hash_json, write_atomically

NOTED_BYTES = 2**18  # below this, hashing is as quick as reading a note
_known: dict[str, str] = {}


def hash_content(path: Path, notes: Path | None = None) -> str:
    """`notes` is a folder in a workspace, where hashes are kept for other processes."""
    if path.is_dir():
        files = (
            Path(folder, name)
            for folder, _, names in os.walk(path, followlinks=True)
            for name in names
            if name != ".DS_Store" and "__pycache__" not in folder
        )
        return hash_json({f.relative_to(path).as_posix(): hash_content(f, notes) for f in files})
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    status = path.stat()
    # File times are coarse, so a file that has only just changed may change again unseen.
    if time.time() - status.st_ctime < 2:
        return hash_file(path)
    state = hash_json([str(path), status.st_ino, status.st_size, status.st_ctime_ns])[:32]
    if state not in _known:
        noted = notes and status.st_size >= NOTED_BYTES and notes.parent.is_dir()
        _known[state] = _through(notes / state, path) if notes and noted else hash_file(path)
    return _known[state]


def _through(note: Path, path: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        if len(digest := note.read_text()) == 64:
            return digest
    digest = hash_file(path)
    with contextlib.suppress(OSError):  # `plan` works on a read-only workspace
        write_atomically(note, digest.encode())
    return digest
