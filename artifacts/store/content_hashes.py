"""Hashes of the user's files and folders. A large file is hashed again only if its stat changed."""

import contextlib
import os
import re
import stat
import time
from collections.abc import Callable
from os.path import samestat
from pathlib import Path

from ...rl_core.base.errors import InputError
from .files import hash_file, hash_json, write_atomically

CACHED_BYTES = 2**18  # below this, hashing a file is as quick as reading its cached hash
# What editors, file managers and tools leave in a folder.
LITTER = re.compile(
    r"\.DS_Store|__pycache__|\.ipynb_checkpoints|\.git|\.demoflow|\.#.*|#.*#|.*~|\..*\.sw[a-p]"
    r"|\.~lock\..*#|~\$.*|\.nfs[0-9a-f]{8,}"
)
_in_memory: dict[str, str] = {}


def hash_content(path: Path, cache: Path | None = None) -> str:
    """`cache` is a folder in a workspace, where hashes are kept for other processes."""
    if path.is_dir():
        files = files_in(path, skip=cache.parent if cache else None)

        def hash_all() -> str:
            return hash_json({name: hash_content(path / name, cache) for name in files})

        return _cached(path, files, hash_all, cache)
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    status = path.stat()
    cached = cache if status.st_size >= CACHED_BYTES else None
    return _cached(path, {"": status}, lambda: hash_file(path), cached)


def files_in(folder: Path, skip: Path | None = None) -> dict[str, os.stat_result]:
    """By their paths from the folder. Links are followed, but for those that dangle or loop."""
    files: dict[str, os.stat_result] = {}

    def walk(path: str, prefix: str, above: list[os.stat_result]) -> None:
        for name in os.listdir(path):
            try:
                status = os.stat(f"{path}/{name}")
            except OSError:
                continue
            if LITTER.fullmatch(name):
                continue
            if stat.S_ISREG(status.st_mode):
                files[prefix + name] = status
            elif stat.S_ISDIR(status.st_mode) and not any(samestat(status, s) for s in above):
                with contextlib.suppress(PermissionError, FileNotFoundError):
                    walk(f"{path}/{name}", f"{prefix}{name}/", [*above, status])

    walk(str(folder), "", [place.stat() for place in (folder, skip) if place and place.is_dir()])
    return files


def _cached(
    path: Path, files: dict[str, os.stat_result], compute: Callable[[], str], cache: Path | None
) -> str:
    # File times are coarse, so a file that has only just changed may change again unseen.
    if time.time() - max((status.st_ctime for status in files.values()), default=0) < 2:
        return compute()
    states = {name: (s.st_ino, s.st_size, s.st_ctime_ns) for name, s in files.items()}
    state = hash_json([str(path), states])[:32]
    if state not in _in_memory:
        if cache and cache.parent.is_dir():  # `plan` makes no workspace
            _in_memory[state] = _on_disk(cache / state, compute)
        else:
            _in_memory[state] = compute()
    return _in_memory[state]


def _on_disk(entry: Path, compute: Callable[[], str]) -> str:
    with contextlib.suppress(OSError, ValueError):
        if re.fullmatch(r"[0-9a-f]{64}", digest := entry.read_text()):
            return digest
    digest = compute()
    with contextlib.suppress(OSError):  # `plan` works on a read-only workspace
        write_atomically(entry, digest.encode())
    return digest
