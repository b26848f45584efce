"""Tell installed libraries from the user's own code, and find them without importing them."""

import os
import sys
import sysconfig
from functools import cache
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from .memo import memoized

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


def place_of(name: str) -> Path | None:
    """The folder or file that `import name` would load now.

    Not from `sys.modules`, which may hold another experiment's module of this name.
    """
    finders = (finder for finder in sys.meta_path if not hasattr(finder, "serves_user_code"))
    spec = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
    if spec is None or not (spec.has_location or spec.submodule_search_locations):
        return None
    return Path(next(iter(spec.submodule_search_locations or ()), spec.origin or "")).resolve()


def is_installed(place: Path | str) -> bool:
    """In site-packages, or in a folder on the path that `pip install --target` filled.

    A package with compiled modules counts too: it could not be run or bundled from its source.
    """
    path = str(place)
    if "/site-packages/" in path or "/dist-packages/" in path or path.startswith(_STANDARD_LIBRARY):
        return True
    for root in map(_real, sys.path):
        if path.startswith(root + os.sep) and _is_library(
            root, path[len(root) + 1 :].partition(os.sep)[0]
        ):
            return True
    return False


@memoized
def library_version(module: str) -> str:
    if version := own_version(module):
        return version
    return " ".join(map(own_version, _distributions(module, tuple(sys.path)))) or "absent"


def own_version(name: str) -> str:
    """Empty if no distribution has this name."""
    found = next(iter(metadata.distributions(name=name)), None) if name else None
    text = found and (found.read_text("METADATA") or found.read_text("PKG-INFO"))
    # Its `version` would parse a whole README first.
    return (text or "").partition("\nVersion:")[2].partition("\n")[0].strip()


@cache
def _distributions(module: str, path: tuple[str, ...]) -> list[str]:
    """Those that installed it. `metadata.packages_distributions` would take a second."""

    def provides(found: metadata.Distribution) -> bool:
        if names := found.read_text("top_level.txt"):
            return module in names.split()
        files = f"\n{found.read_text('RECORD')}"
        return f"\n{module}/" in files or f"\n{module}." in files

    return sorted({found.name for found in metadata.distributions() if provides(found)})


def _real(root: str) -> str:
    return _resolved(os.path.abspath(root))


_resolved = cache(os.path.realpath)


@cache
def _is_library(root: str, top: str) -> bool:
    if _has_compiled_modules(Path(root, top)):
        return True
    records = (file.read_bytes() for file in Path(root).glob("*.dist-info/RECORD"))
    starts = (os.fsencode(f"{top}/"), os.fsencode(f"{top},"))
    return any(line.startswith(starts) for record in records for line in record.splitlines())


def _has_compiled_modules(package: Path) -> bool:
    return os.path.isfile(package / "__init__.py") and any(
        part.name.endswith(tuple(EXTENSION_SUFFIXES)) or _has_compiled_modules(part)
        for part in package.iterdir()
    )
