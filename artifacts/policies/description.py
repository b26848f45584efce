"""A stored policy's description, `policy.json`. Imports no torch. See docs/formats.md."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from ...rl_core.base.errors import InputError
from ...rl_core.base.schema import Schema
from ...rl_core.base.spaces import is_masked, space_from_json
from ..datasets.legend import implied_schema
from ..store.files import FileList, read_sealed, verify_files, write_sealed
from .frames import has_names

VERSION = 4  # a policy is written in the oldest version whose readers would act as it does


class Architecture(TypedDict):
    """What a policy is built from, before its weights are loaded."""

    kind: str  # a name in the registry, or a reference to the user's class
    settings: dict[str, Any]  # its constructor's keywords
    observation_space: dict[str, Any]
    action_space: dict[str, Any]


class Description(Architecture):
    digest: str
    env: dict[str, Any] | None  # the `[env]` that it was trained for
    tasks: NotRequired[dict[str, Any]]  # in its place: each one's `env` and `instructions`, by name
    acting: dict[str, Any]  # attributes to set, such as `target_return`
    schema: NotRequired[dict[str, Any]]  # if it says more than the spaces
    language: NotRequired[dict[str, Any]]  # if it trained on sentences
    legend: NotRequired[dict[str, Any]]  # what earlier releases stored in its place
    episode: NotRequired[list[str]]  # what it takes of the episode so far, if it has a memory
    files: FileList


def schema_in(description: Description) -> Schema:
    if "schema" in description:
        return Schema.from_json(description["schema"])
    observations = space_from_json(description["observation_space"])
    actions = space_from_json(description["action_space"])
    return implied_schema(observations, actions, description.get("legend"))


def instructions_in(description: Description) -> list[str]:
    """The task sentences that it trained on."""
    return description.get("language", {}).get("tasks", [])


def needs_tasks_in(description: Description) -> bool:
    inputs = text_inputs(description)
    return len(instructions_in(description)) > 1 and any(each["part"] is None for each in inputs)


def has_sentence_model(description: Description) -> bool:
    return any("model" in each for each in text_inputs(description))


def text_inputs(description: Description) -> list[dict[str, Any]]:
    """Each has the `part` that it reads, which is None for the task, and its `sentences`."""
    return description.get("language", {}).get("inputs", [])


def write_description(folder: Path, description: Description) -> None:
    content = {key: value for key, value in description.items() if key != "version"}  # as read
    write_sealed(folder / "policy.json", "policy", _version_for(description), content)


def _version_for(description: Description) -> int:
    settings = description["settings"]
    layers = ("recurrent", "residual", "cell_features", "goal_difference", "scale_values")
    new_layers = any(map(settings.get, layers))
    if text_inputs(description) or new_layers or "image_size" in settings.get("pictures", {}):
        return 4
    schema = schema_in(description)
    # Earlier readers would take a DataFrame's columns by position.
    named = "schema" in description and has_names((*schema.observations, *schema.actions))
    wraps = settings.get("wrapped_actions")
    if named or wraps or _targets_its_default_return(description):
        return 3
    return 2 if is_masked(schema.observation_space) else 1


def _targets_its_default_return(description: Mapping[str, Any]) -> bool:
    """Before version 3, this meant that a DT with `best_return` was given no target."""
    settings, target = description["settings"], description["acting"].get("target_return")
    is_dt = description["kind"] == "dt"
    return is_dt and "longest" in settings and target == settings["default_return"]


def read_description(folder: Path) -> Description:
    """Also checks the folder's files."""
    if not any((folder / name).exists() for name in ("policy.json", "weights.safetensors")):
        raise InputError(
            f"{folder} is not a policy folder." if folder.exists() else f"{folder} does not exist."
        )
    description = read_sealed(folder / "policy.json", "policy", VERSION)
    verify_files(folder, description["files"])
    if description["version"] < 3 and _targets_its_default_return(description):
        del description["acting"]["target_return"]
    return cast(Description, description)


def copy_policy(source: Path, destination: Path, acting: Mapping[str, Any]) -> None:
    """A copy that acts with these settings unless told otherwise. Its digest is the same."""
    description = read_description(source)
    shutil.copytree(source, destination, dirs_exist_ok=True)
    description["acting"] = dict(acting)
    write_description(destination, description)
