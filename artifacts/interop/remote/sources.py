"""Turn whatever names a source into a path on this machine. Imports nothing heavy."""

from pathlib import Path

from ....rl_core.base.errors import InputError
from ...store.files import inside
from ...store.workspace import Workspace
from .archives import is_archive, unpacked
from .downloads import download
from .urls import is_url, parse_url

PAPERS = (".", "readme", "license", "licence")  # how the names of files that hold no data start


def local_path(source: str, base: Path, workspace: Workspace) -> Path:
    """A URL is downloaded and an archive unpacked, if need be. Any other path starts at `base`."""
    url = parse_url(source) if is_url(source) else None
    path = download(url, workspace) if url else base / Path(source).expanduser()
    if packed := is_archive(path):
        path = unpacked(path, workspace)
    if url and url.path:
        if not inside(path, url.path).exists():
            held = sorted(p.name for p in path.iterdir())[:20] if path.is_dir() else [path.name]
            raise InputError(f"{url} holds no '{url.path}'. It has: {', '.join(held)}.")
        return inside(path, url.path)
    while (url or packed) and path.is_dir():  # down to what it wraps
        entries = [entry for entry in path.iterdir() if not entry.name.lower().startswith(PAPERS)]
        if len(entries) != 1:
            break
        path = entries[0]
    return path
