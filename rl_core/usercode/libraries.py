"""Tell installed libraries from the user's own code, and find them without importing them."""

import os
import sys
import sysconfig
from collections.abc import Mapping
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
    finders = (finder for finder in sys.meta_path if not hasattr(finder, "finds_user_code"))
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
    roots = (_real_path(os.path.abspath(root)) + os.sep for root in sys.path)
    return any(
        _is_library(root, path.removeprefix(root).partition(os.sep)[0])
        for root in roots
        if path.startswith(root)
    )


@memoized
def library_version(module: str) -> str:
    """Of the distribution that installed a top-level module, which may have another name."""
    if version := distribution_version(module):
        return version
    names = sorted(set(_distributions_by_module(*sys.path).get(module, ())))
    return " ".join(map(distribution_version, names)) or "absent"


def distribution_version(name: str) -> str:
    """Empty if no distribution has this name."""
    return next((found.version for found in metadata.distributions(name=name)), "")


@cache
def _distributions_by_module(*path: str) -> Mapping[str, list[str]]:
    return metadata.packages_distributions()


@cache
def _real_path(path: str) -> str:
    return os.path.realpath(path)


@cache
def _is_library(root: str, top: str) -> bool:
    installed = map(metadata.Distribution.at, Path(root).glob("*.dist-info"))
    files = (file for distribution in installed for file in distribution.files or ())
    return _has_compiled_modules(Path(root, top)) or any(file.parts[0] == top for file in files)


def _has_compiled_modules(package: Path) -> bool:
    return os.path.isfile(package / "__init__.py") and any(
        part.name.endswith(tuple(EXTENSION_SUFFIXES)) or _has_compiled_modules(part)
        for part in package.iterdir()
    )
