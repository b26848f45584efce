"""Turn whatever names a source into a path on this machine. Imports nothing heavy."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from ....rl_core.base.errors import InputError
from ...datasets.wording import listed
from ...store.content_hashes import hash_content
from ...store.files import inside
from ...store.workspace import Workspace
from ..formats import format_of, table_files
from ..models import is_foreign_model
from .archives import is_archive, is_zip, unpacked
from .downloads import download
from .urls import check_pin, is_url, parse_fragment, parse_url

NOT_DATA = (".", "readme", "license", "licence")  # how such files' names start
Search: TypeAlias = Callable[[Path], list[Path]]


def datasets_in(folder: Path) -> list[Path]:
    """Shards of a table are listed only beside another dataset, as together they make one."""

    def is_dataset(path: Path) -> bool:
        try:
            return format_of(path) != "table" or path.suffix == ".npz"
        except InputError:
            return False

    found = _outermost(folder, is_dataset)
    if not found or found == [folder]:
        return found
    return found + [f for f in table_files(folder) if not any(map(f.is_relative_to, found))]


def policies_in(folder: Path) -> list[Path]:
    marks = ("policy.json", "policy/policy.json", "MLmodel")
    return _outermost(folder, lambda p: is_foreign_model(p) or any((p / m).exists() for m in marks))


def local_path(source: str, base: Path, workspace: Workspace, search: Search = datasets_in) -> Path:
    """A URL is downloaded and an archive unpacked, if need be. Any other path starts at `base`.

    `search` lists what the caller can use in a folder that was downloaded or unpacked.
    """
    if fetched := is_url(source):
        url = parse_url(source)
        path, part = download(url, workspace), url.path
    else:
        path, part = _on_this_machine(source, base, workspace)
    if part and path.exists():
        whole = unpacked(path, workspace) if is_zip(path) or is_archive(path) else path
        if not (path := inside(whole, part)).exists():
            held = _listed(search(whole) or sorted(whole.glob("*")), whole) or whole.name
            raise InputError(f"{source.rpartition('#')[0]} holds no '{part}'. It has: {held}.")
    if packed := is_archive(path):
        path = unpacked(path, workspace)
    if path.name == "main_data.hdf5" and path.with_name("metadata.json").is_file():
        return path.parent  # Minari's: the reader and the cache key need both
    if not ((fetched or packed or part) and path.is_dir()):
        return path
    if len(found := search(path)) > 1:
        raise InputError(
            f"{source} holds {_listed(found, path)}. Name the one to use with #path=, after it."
        )
    return found[0] if found else _unwrapped(path)


def _on_this_machine(source: str, base: Path, workspace: Workspace) -> tuple[Path, str]:
    """The path, and the part of it that `#path=` names."""
    path, marked = base / Path(source).expanduser(), re.search(r"#(path|sha256)=", source)
    if not marked or path.exists():
        return path, ""
    path = base / Path(source[: marked.start()]).expanduser()
    pin, part = parse_fragment(source[marked.start() + 1 :], source)
    if pin and path.exists():
        check_pin(str(path), hash_content(path, workspace.hashes), pin)
    return path, part


def _entries(path: Path) -> list[Path]:
    return sorted(entry for entry in path.glob("*") if not entry.name.lower().startswith(NOT_DATA))


def _outermost(path: Path, wanted: Callable[[Path], bool]) -> list[Path]:
    return [path] if wanted(path) else [p for e in _entries(path) for p in _outermost(e, wanted)]


def _unwrapped(path: Path) -> Path:
    """Down to what a folder wraps, but not into a table's partition, such as `unit=7/`."""
    while len(entries := _entries(path)) == 1 and "=" not in entries[0].name:
        path = entries[0]
    return path


def _listed(paths: list[Path], folder: Path) -> str:
    return listed([path.relative_to(folder).as_posix() for path in paths])
