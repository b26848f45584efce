"""Keep a copy of what a URL holds, under the hash of its content.

In `downloads/`, `HASH/NAME` is a file or a folder, `KEY.json` says which hash a URL had and at
which versions, and `KEY.partial/` holds what has come so far. fsspec's own cache would not do: it
misses a changed web file, cannot resume, and stores URLs with their credentials.
"""

import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

from ....rl_core.base.errors import DamagedError, StageError
from ....rl_core.usercode.memo import Memo
from ...store.content_hashes import hash_content
from ...store.files import hash_json, inside, read_sealed, write_sealed
from ...store.workspace import Workspace
from .file_systems import Remote, RemoteFile, readable_errors
from .urls import Url, check_pin

PROGRESS_SECONDS = 5

# For one command, so that all its seeds and trials see one version of each URL's object, and none
# needs a signature that may have expired meanwhile.
_downloads = Memo()
downloading_once = _downloads.scope


@_downloads.memoized
def download(url: Url, workspace: Workspace) -> Path:
    pinned = _stored(url.sha256, workspace) if url.sha256 else None  # which asks no server
    return pinned or _latest(url, workspace)


def _stored(digest: str, workspace: Workspace) -> Path | None:
    """The content with this hash, unless it has been damaged."""
    paths = (workspace.root / "downloads" / digest).glob("[!.]*")
    return next((path for path in paths if hash_content(path, workspace.hashes) == digest), None)


def _latest(url: Url, workspace: Workspace) -> Path:
    """Ask for the versions of its files, and fetch those that have changed."""
    workspace.create()
    key, home = hash_json(url.identity)[:32], workspace.root / "downloads"
    note_file, partial = home / f"{key}.json", home / f"{key}.partial"
    with workspace.lock(f"download-{key}"), readable_errors("download", url):
        remote, note = Remote(url), {"sha256": "none", "versions": {}}
        files = remote.files()
        with suppress(DamagedError):
            note = read_sealed(note_file, "download", 1)
        digest, copy = note["sha256"], _stored(note["sha256"], workspace)
        unchanged = {
            name: inside(copy, name)
            for name, file in files.items()
            if copy and file.version and note["versions"].get(name) == file.version
        }
        if not (copy and unchanged.keys() == files.keys() == note["versions"].keys()):
            fetched = _fetch(remote, files, unchanged, partial)
            digest = hash_content(fetched)
            with workspace.lock(f"download-{digest[:32]}"):
                if not (copy := _stored(digest, workspace)):
                    shutil.rmtree(home / digest, ignore_errors=True)
                    copy = fetched.parent.rename(home / digest) / fetched.name
            shutil.rmtree(partial)
            versions = {name: file.version for name, file in files.items()}
            write_sealed(note_file, "download", 1, {"sha256": digest, "versions": versions})
            if not url.sha256:
                print(f"Downloaded {url}. To pin it, add #sha256={digest}", file=sys.stderr)
    check_pin(str(url), digest, url.sha256)
    return copy


def _fetch(
    remote: Remote, files: dict[str, RemoteFile], unchanged: dict[str, Path], partial: Path
) -> Path:
    """Assemble the file or folder in `partial`, resuming an earlier try."""
    whole = partial / "whole" / remote.url.name
    places = {name: inside(whole, name) for name in files}
    # A part is named after its version, so that bytes of two versions are never joined.
    parts = {n: partial / hash_json([n, f.version]) for n, f in files.items() if n not in unchanged}
    shutil.rmtree(whole.parent, ignore_errors=True)
    partial.mkdir(parents=True, exist_ok=True)
    total = sum(files[name].size or 0 for name in parts)
    held = sum(part.stat().st_size for part in parts.values() if part.exists())
    if total - held > shutil.disk_usage(partial).free:
        raise StageError(f"{remote.url} has {total / 1e9:,.1f} GB: the disk has no room.")
    done, next_line = 0, time.monotonic()
    for name, part in parts.items():
        for size in remote.copy(files[name], part):
            if time.monotonic() >= next_line:  # plain lines, as the command has no display yet
                next_line = time.monotonic() + PROGRESS_SECONDS
                amount = f"{(done + size) / 1e6:,.1f} of {max(total, done + size) / 1e6:,.1f} MB"
                print(f"Downloading {remote.url}: {amount}", file=sys.stderr)
        done += part.stat().st_size
    now = remote.files()
    if any(file.version and now.get(name) != file for name, file in files.items()):
        shutil.rmtree(partial)
        raise StageError(f"{remote.url} changed while it was downloaded. Run again.")
    for name, place in places.items():
        place.parent.mkdir(parents=True, exist_ok=True)
        if name in parts:
            parts[name].rename(place)
        else:
            shutil.copyfile(unchanged[name], place)
    return whole
