"""Unpack a zip or tar archive of a dataset or a policy into the workspace, once."""

import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from ....rl_core.base.errors import DamagedError, InputError, StageError
from ...store.content_hashes import hash_content
from ...store.files import inside
from ...store.workspace import Workspace
from ..formats import EPISODE_ENDS

OWN_FORMATS = {"policy.pth", "parameters", "xl/workbook.xml"}  # a member that marks each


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
    """In a folder that is named after the hash of what came out, so that damage shows."""
    workspace.create()
    digest = hash_content(archive, workspace.hashes)
    home = workspace.root / "downloads" / f"{digest}.unpacked"
    with workspace.lock(f"download-{digest[:32]}"):
        for found in home.glob("*/[!.]*"):
            if hash_content(found, workspace.hashes) == found.parent.name:
                return found
        shutil.rmtree(home, ignore_errors=True)
        folder = home / "partial" / (archive.name.partition(".")[0] or "files")
        folder.mkdir(parents=True)
        try:
            _unpack(archive, folder)
            return folder.parent.rename(home / hash_content(folder)) / folder.name
        except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError) as e:
            raise DamagedError(f"{archive} is cut short or damaged: {e}.") from e
        except (OSError, RuntimeError) as error:  # a full disk, or a password
            raise StageError(f"Cannot unpack {archive}: {error}.") from error
        finally:
            shutil.rmtree(folder.parent, ignore_errors=True)


def _unpack(archive: Path, folder: Path) -> None:
    """Only plain files are made, so no later member can be led outside by a link."""
    room = shutil.disk_usage(folder).free
    for name, size, content in _members(archive):
        room -= size
        if room < 0:
            raise StageError(f"{archive} unpacks to more than the workspace's disk holds.")
        if content is None:
            raise InputError(
                f"{archive} holds {name!r}, which is a link or a device. Pack it again with the "
                "files themselves."
            )
        place = inside(archive, name).relative_to(archive)
        if "__MACOSX" not in place.parts and not place.name.startswith("._"):
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            with content, (folder / place).open("wb") as output:
                shutil.copyfileobj(content, output)


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    """Each one's name, size and content. A link or a device has no content."""
    if is_zip(archive):
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                name = entry.filename.replace("\\", "/")  # as Windows PowerShell writes them
                if not name.endswith("/"):
                    is_link = stat.S_ISLNK(entry.external_attr >> 16)
                    yield name, entry.file_size, None if is_link else zipped.open(entry)
    else:
        with tarfile.open(archive) as tar:
            for item in tar:
                if not item.isdir():
                    yield item.name, item.size, tar.extractfile(item) if item.isfile() else None
