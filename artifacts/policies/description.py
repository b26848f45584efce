"""A stored policy's description, `policy.json`. Imports no torch. See docs/formats.md."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...rl_core.base.errors import InputError
from ...rl_core.base.spaces import is_masked, space_from_json
from ..store.files import read_sealed, verify_files, write_sealed

VERSION = 2  # written only for a policy with an action mask, which version 1 would ignore


def write_description(folder: Path, description: Mapping[str, Any]) -> None:
    masked = is_masked(space_from_json(description["observation_space"]))
    write_sealed(folder / "policy.json", "policy", 2 if masked else 1, description)


def read_description(folder: Path) -> dict[str, Any]:
    """Also checks the folder's files."""
    if not any((folder / name).exists() for name in ("policy.json", "weights.safetensors")):
        raise InputError(
            f"{folder} is not a policy folder." if folder.exists() else f"{folder} does not exist."
        )
    description = read_sealed(folder / "policy.json", "policy", VERSION)
    verify_files(folder, description["files"])
    return description


def copy_policy(source: Path, destination: Path, acting: Mapping[str, Any]) -> None:
    """A copy that acts with these settings unless told otherwise. Its digest is the same."""
    description = read_description(source)
    shutil.copytree(source, destination, dirs_exist_ok=True)
    write_description(destination, description | {"acting": dict(acting)})
