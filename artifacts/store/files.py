"""Hashes, atomic writes, and JSON documents that show any damage to them or to their files."""

import contextlib
import errno
import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias, TypedDict

from ...rl_core.base.errors import DamagedError, InputError, StageError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class FileEntry(TypedDict):
    bytes: int
    sha256: str


FileList: TypeAlias = dict[str, FileEntry]  # by relative path

# Below this size, hashing everything costs less than a tenth of a second.
ALWAYS_HASHED_BYTES = 128 * 2**20


class DiskFull(StageError, OSError):
    """Also an OSError, for callers that can do without their write."""


@contextlib.contextmanager
def disk_faults(advice: str = ". Finished stages are kept: make room") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise DiskFull(
            f"The disk is full ({error.strerror}){advice}, as with `demoflow gc`, and run again."
        ) from error


def room_for(what: str) -> contextlib.AbstractContextManager[None]:
    """Says what did not fit, where the caller removes all that it wrote."""
    return disk_faults(f", with no room for {what}. Make room")


def hash_json(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(*paths: Path) -> None:
    """Put files, or a folder's names, on the disk, so that a power cut cannot lose them."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # some file systems cannot sync a folder
                raise
        finally:
            os.close(descriptor)


def sync_files(folder: Path, names: Iterable[str]) -> None:
    """With the folders that lead from `folder` to them."""
    sync(*{folder / place for name in names for place in (name, *Path(name).parents)})


def write_atomically(path: Path, data: bytes) -> None:
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with disk_faults():
            new_folders = [folder for folder in path.parents if not folder.exists()]
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_bytes(data)
            sync(temporary)
            os.replace(temporary, path)
            sync(*(new.parent for new in (path, *new_folders)))
    finally:
        with contextlib.suppress(OSError):  # it is gone, or was never made
            temporary.unlink()


def seal(document: Mapping[str, Any]) -> dict[str, Any]:
    return {**document, "checksum": hash_json(document)}


def unseal(document: Any, path: Path, kind: str, newest_version: int) -> dict[str, Any]:
    """Check a sealed document. Every version seals this way, so damage is not read as a version."""
    content = dict(document) if isinstance(document, Mapping) else {}
    if content.pop("checksum", None) != hash_json(content):
        raise DamagedError(f"{path} is damaged: its checksum does not match.")
    if content.get("format") != f"demoflow-{kind}":
        raise InputError(f"{path} is not a demoflow {kind}.")
    if isinstance(version := content.get("version"), int) and version > newest_version:
        raise InputError(
            f"{path} is in {kind} format version {version}, and this demoflow reads up to "
            f"{newest_version}. Upgrade demoflow."
        )
    return content


def write_sealed(path: Path, kind: str, version: int, content: Mapping[str, Any]) -> None:
    """The `files` that it vouches for reach the disk before it does."""
    with disk_faults():
        sync_files(path.parent, content.get("files", ()))
    document = seal({"format": f"demoflow-{kind}", "version": version, **content})
    write_atomically(path, json.dumps(document, indent=1).encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise DamagedError(f"{path} is missing.") from None
    except (ValueError, RecursionError):
        raise DamagedError(f"{path} is damaged: it is not valid JSON.") from None


def read_sealed(path: Path, kind: str, newest_version: int) -> dict[str, Any]:
    return unseal(read_json(path), path, kind, newest_version)


def list_files(folder: Path, paths: Iterable[Path] | None = None) -> FileList:
    paths = (path for path in folder.rglob("*") if path.is_file()) if paths is None else paths
    return {
        path.relative_to(folder).as_posix(): {
            "bytes": path.stat().st_size,
            "sha256": hash_file(path),
        }
        for path in sorted(paths)
    }


def total_bytes(files: FileList) -> int:
    return sum(entry["bytes"] for entry in files.values())


def inside(folder: Path, name: str) -> Path:
    """The file that a stored document names, which must not lead out of its folder."""
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise DamagedError(f"{folder} names a file outside itself: {name}")
    return folder / name


def verify_files(folder: Path, files: FileList, trusted_before: float = 0) -> None:
    """Check every size, and the hash of each file that was touched since `trusted_before`."""
    for name, entry in files.items():
        path = inside(folder, name)
        try:
            status = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            raise DamagedError(f"{path} is missing.") from None
        if status.st_size != entry["bytes"]:
            raise DamagedError(
                f"{path} is damaged: it has {status.st_size:,} bytes, not {entry['bytes']:,}."
            )
        if status.st_ctime >= trusted_before and hash_file(path) != entry["sha256"]:
            raise DamagedError(f"{path} is damaged: its checksum does not match.")
