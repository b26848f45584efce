"""Unpack a zip or tar archive of a dataset or a policy into the workspace, once."""

import lzma
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from ....rl_core.base.errors import DamagedError, InputError, StageError
from ...store.content_hashes import hash_content
from ...store.files import inside, write_atomically
from ...store.workspace import Workspace
from ..formats import EPISODE_ENDS

MAX_MEMBERS = 10**6
OWN_FORMATS = {"policy.pth", "parameters", "xl/workbook.xml"}  # a member that marks each


@dataclass(frozen=True)
class Member:
    name: str
    size: int
    plain: bool  # a file, and not a link or a device
    open: Callable[[], IO[bytes] | None]


def is_zip(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def is_archive(path: Path) -> bool:
    """Not the zips that are formats themselves: `.npz`, Zarr stores, SB3's models and Excel's."""
    if path.is_file() and not is_zip(path):
        with suppress(tarfile.TarError, EOFError, zlib.error), tarfile.open(path) as tar:
            return tar.next() is not None  # any file that starts with zeros is an empty tar
    if not is_zip(path):
        return False
    with suppress(zipfile.BadZipFile, ValueError, RuntimeError), zipfile.ZipFile(path) as zipped:
        # In a zip that is cut short, zipfile may find the index of another zip inside it.
        whole = min((entry.header_offset for entry in zipped.infolist()), default=1) == 0
        names = zipped.namelist()
        stores = sum(name.endswith(EPISODE_ENDS) for name in names)
        arrays = all(name.endswith(".npy") for name in names)
        return whole and not (stores == 1 or arrays or OWN_FORMATS & set(names))
    return False  # its reader says what is wrong with it


def unpacked(archive: Path, workspace: Workspace) -> Path:
    workspace.create()
    notes = workspace.root / "hashes"
    digest = hash_content(archive, notes)
    home = workspace.root / "downloads" / f"{digest}.unpacked"
    folder, note = home / (archive.name.partition(".")[0] or "files"), home / ".sha256"
    with workspace.lock(f"download-{digest[:32]}"):
        for found in home.glob("[!.]*") if note.exists() else ():
            if hash_content(found, notes).encode() == note.read_bytes():
                os.utime(home)
                return found
        shutil.rmtree(home, ignore_errors=True)
        folder.mkdir(parents=True)
        try:
            _unpack(archive, folder)
        except BaseException:
            shutil.rmtree(home, ignore_errors=True)
            raise
        write_atomically(note, hash_content(folder, notes).encode())
    return folder


def _unpack(archive: Path, folder: Path) -> None:
    """Only plain files are made, so no later member can be led outside by a link."""
    room = shutil.disk_usage(folder).free
    try:
        with ExitStack() as files:
            for count, member in enumerate(_members(archive, files), 1):
                if count > MAX_MEMBERS:
                    raise InputError(f"{archive} is over the limit of {MAX_MEMBERS:,} files.")
                if (room := room - member.size) < 0:
                    raise StageError(f"{archive} unpacks to more than the workspace's disk holds.")
                if not member.plain:
                    raise InputError(
                        f"{archive} holds {member.name!r}, which is a link or a device. Pack it "
                        "again with the files themselves."
                    )
                place = inside(archive, member.name).relative_to(archive)
                if "__MACOSX" in place.parts or place.name.startswith("._"):
                    continue
                (folder / place).parent.mkdir(parents=True, exist_ok=True)
                if source := member.open():
                    with source, (folder / place).open("wb") as output:
                        shutil.copyfileobj(source, output)
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DamagedError(f"{archive} is cut short or damaged: {error}.") from error
    except (OSError, RuntimeError) as error:  # a full disk, or a password
        raise StageError(f"Cannot unpack {archive}: {error}.") from error


def _members(archive: Path, files: ExitStack) -> Iterator[Member]:
    if not is_zip(archive):
        tar = files.enter_context(tarfile.open(archive))  # noqa: SIM115
        for item in tar:
            if not item.isdir():
                yield Member(item.name, item.size, item.isfile(), partial(tar.extractfile, item))
        return
    zipped = files.enter_context(zipfile.ZipFile(archive))
    for entry in zipped.infolist():
        name = entry.filename.replace("\\", "/")  # as Windows PowerShell writes them
        if not name.endswith("/"):
            plain = not stat.S_ISLNK(entry.external_attr >> 16)
            yield Member(name, entry.file_size, plain, partial(zipped.open, entry))
