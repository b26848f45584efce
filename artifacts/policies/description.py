"""A stored policy's description, `policy.json`. Imports no torch. See docs/formats.md."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from ...rl_core.base.errors import InputError
from ...rl_core.base.spaces import is_masked, space_from_json
from ..datasets.legend import Legend
from ..store.files import FileList, read_sealed, verify_files, write_sealed

VERSION = 2  # written only for a policy with an action mask, which version 1 would ignore


class Architecture(TypedDict):
    """What a policy is built from, before its weights are loaded."""

    kind: str  # a name in the registry, or a reference to the user's class
    settings: dict[str, Any]  # its constructor's keywords
    observation_space: dict[str, Any]
    action_space: dict[str, Any]


class Description(Architecture):
    digest: str
    env: dict[str, Any] | None  # the `[env]` that it was trained for
    acting: dict[str, Any]  # attributes to set, such as `target_return`
    legend: NotRequired[Legend]  # the columns of the table that it learned from
    files: FileList


def write_description(folder: Path, description: Description) -> None:
    masked = is_masked(space_from_json(description["observation_space"]))
    write_sealed(folder / "policy.json", "policy", 2 if masked else 1, description)


def read_description(folder: Path) -> Description:
    """Also checks the folder's files."""
    if not any((folder / name).exists() for name in ("policy.json", "weights.safetensors")):
        raise InputError(
            f"{folder} is not a policy folder." if folder.exists() else f"{folder} does not exist."
        )
    description = read_sealed(folder / "policy.json", "policy", VERSION)
    verify_files(folder, description["files"])
    return cast(Description, description)


def copy_policy(source: Path, destination: Path, acting: Mapping[str, Any]) -> None:
    """A copy that acts with these settings unless told otherwise. Its digest is the same."""
    description = read_description(source)
    shutil.copytree(source, destination, dirs_exist_ok=True)
    description["acting"] = dict(acting)
    write_description(destination, description)
