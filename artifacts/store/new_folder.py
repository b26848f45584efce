"""Make a folder that appears whole or not at all, and never in place of anything."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...rl_core.base.errors import InputError


def check_free(path: Path) -> None:
    if os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path} already exists. Choose another name, or remove it first.")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Fill the hidden folder that this gives. It takes the name `path` if the block ends well."""
    check_free(path)
    target = path.resolve()
    home = next(parent for parent in target.parents if parent.exists())
    if not home.is_dir():
        raise InputError(f"{path} cannot be made, as {home} is not a folder.")
    partial = home / f".demoflow-{uuid.uuid4().hex[:12]}.partial"
    try:
        partial.mkdir()
        yield partial
        check_free(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.rename(target)  # fails, rather than replace anything but an empty folder
    finally:
        shutil.rmtree(partial, ignore_errors=True)
