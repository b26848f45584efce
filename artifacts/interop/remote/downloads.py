"""Keep a copy of what a URL holds, under the hash of its content.

In `downloads/`, `HASH/NAME` is a file or a folder, `KEY.json` says which hash a URL had and at
which versions, and `KEY.partial/` holds what has come so far.
"""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TypedDict

from ....rl_core.base.errors import DamagedError, StageError
from ...store.content_hashes import hash_content
from ...store.files import hash_json, inside, read_sealed, write_sealed
from ...store.workspace import Workspace
from .file_systems import BLOCK_BYTES, Remote, RemoteFile, readable_errors
from .urls import Url, check_pin

LINE_SECONDS = 5

_downloads: ContextVar[dict[tuple[Url, Path], Path] | None] = ContextVar("downloads", default=None)


class Note(TypedDict):
    sha256: str
    versions: dict[str, str | None]  # by each file's path in the folder, or "" for a single file


class Lines:
    """Progress as plain lines: a download comes before a command has a display."""

    def __init__(self, url: Url) -> None:
        self.url, self.printed_at = url, -float("inf")

    def progress(self, done: int, total: int) -> None:
        if time.monotonic() - self.printed_at >= LINE_SECONDS:
            self.printed_at = time.monotonic()
            amount = f"{done / 1e6:,.1f} of {total / 1e6:,.1f} MB"
            print(f"Downloading {self.url}: {amount}", file=sys.stderr)


@contextmanager
def downloading_once() -> Iterator[None]:
    """For one command, so that all its seeds and trials see one version of each URL's object,
    and none needs a signature that may have expired meanwhile."""
    outer = _downloads.get()
    token = _downloads.set({} if outer is None else outer)
    try:
        yield
    finally:
        _downloads.reset(token)


def download(url: Url, workspace: Workspace) -> Path:
    if (known := _downloads.get()) is None:
        return _latest_copy(url, workspace)
    if (key := (url, workspace.root)) not in known:
        known[key] = _latest_copy(url, workspace)
    return known[key]


def _latest_copy(url: Url, workspace: Workspace) -> Path:
    """A pinned URL whose content is here asks no server. Any other asks for versions alone."""
    if url.sha256 and (copy := _copy(url.sha256, workspace)):
        return copy
    workspace.create()
    key = hash_json(url.identity)[:32]
    note_file, partial = (workspace.root / "downloads" / f"{key}.{n}" for n in ("json", "partial"))
    with workspace.lock(f"download-{key}"), readable_errors("download", url):
        remote = Remote(url)
        files, note = remote.files(), _read_note(note_file)
        versions = {name: file.version for name, file in files.items()}
        earlier = note and _copy(note["sha256"], workspace)
        unchanged = {
            name: inside(earlier, name)
            for name, version in versions.items()
            if note and earlier and version and note["versions"].get(name) == version
        }
        if note and earlier and unchanged.keys() == versions.keys() == note["versions"].keys():
            digest, copy = note["sha256"], earlier
        else:
            fetched = _fetch_all(remote, files, unchanged, partial)
            digest, copy = _store(fetched, workspace)
            shutil.rmtree(partial)
            write_sealed(note_file, "download", 1, Note(sha256=digest, versions=versions))
            if not url.sha256:
                print(f"Downloaded {url}. To pin it, add #sha256={digest}", file=sys.stderr)
    check_pin(str(url), digest, url.sha256)
    return copy


def _copy(digest: str, workspace: Workspace) -> Path | None:
    """The stored content with this hash, unless it has been damaged."""
    for path in (workspace.root / "downloads" / digest).glob("[!.]*"):
        if hash_content(path, workspace.root / "hashes") == digest:
            with suppress(OSError):  # shows when it was last used; the workspace may be read-only
                os.utime(path.parent)
            return path
    return None


def _read_note(file: Path) -> Note | None:
    try:
        note = read_sealed(file, "download", 1)
    except DamagedError:
        return None
    return Note(sha256=note["sha256"], versions=note["versions"])


def _fetch_all(
    remote: Remote, files: dict[str, RemoteFile], unchanged: dict[str, Path], partial: Path
) -> Path:
    shutil.rmtree(partial / "whole", ignore_errors=True)
    whole = partial / "whole" / remote.url.name
    places = {name: inside(whole, name) for name in files}
    # A part is named after its version, so that bytes of two versions are never joined.
    parts = {n: partial / hash_json([n, f.version]) for n, f in files.items() if n not in unchanged}
    total = sum(files[name].size or 0 for name in parts)
    whole.parent.mkdir(parents=True)
    for stale in set(partial.iterdir()) - {whole.parent, *parts.values()}:
        stale.unlink()
    held = sum(part.stat().st_size for part in parts.values() if part.exists())
    if total - held > (free := shutil.disk_usage(partial).free):
        raise StageError(
            f"{remote.url} needs {total / 1e9:,.1f} GB, and the workspace's disk has "
            f"{free / 1e9:,.1f} GB free."
        )
    done, lines = 0, Lines(remote.url)
    for name, part in parts.items():
        for size in _fetch(remote, files[name], part):
            lines.progress(done + size, max(total, done + size))
        done += part.stat().st_size
    now = remote.files()
    if any(f.version and now.get(name) != f for name, f in files.items()):
        shutil.rmtree(partial)
        raise StageError(f"{remote.url} changed while it was downloaded. Run again.")
    for name, place in places.items():
        place.parent.mkdir(parents=True, exist_ok=True)
        if name in parts:
            parts[name].rename(place)
        else:
            shutil.copyfile(unchanged[name], place)
    return whole


def _fetch(remote: Remote, file: RemoteFile, part: Path) -> Iterator[int]:
    """Goes on from what `part` holds. Yields its size as it grows."""
    start = part.stat().st_size if file.version and part.exists() else 0
    if not part.exists() or not file.version or start != file.size:
        with remote.reading(file, start) as (stream, start), part.open("ab") as output:
            output.truncate(start)
            while block := stream.read(BLOCK_BYTES):
                output.write(block)
                yield (start := start + len(block))
    if file.size not in (None, start):
        if start > (file.size or 0):
            part.unlink()
        raise ConnectionError(f"{start:,} bytes came, not {file.size:,}")


def _store(fetched: Path, workspace: Workspace) -> tuple[str, Path]:
    digest = hash_content(fetched)
    with workspace.lock(f"download-{digest[:32]}"):
        if not (copy := _copy(digest, workspace)):
            shutil.rmtree(home := workspace.root / "downloads" / digest, ignore_errors=True)
            copy = fetched.parent.rename(home) / fetched.name
    return digest, copy
