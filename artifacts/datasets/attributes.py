"""What a dataset's `zarr.json` says about it. docs/formats.md explains each field."""

from pathlib import Path
from typing import Any, NotRequired, TypedDict

from ...rl_core.base.episode import Ending
from ..store.files import FileList

VERSION = 2  # only for Dict or Tuple actions and action masks, which version 1 did not have
ENDINGS: tuple[Ending, ...] = ("unknown", "terminated", "truncated")  # stored as their index
SUCCESSES = (None, True, False)  # likewise


class ActionArray(TypedDict):
    path: list[str | int]  # the part's place in the tree
    array: str


class ObservationArray(ActionArray):
    frame_stack: int


class Attributes(TypedDict):
    format: str
    version: int
    observation_space: dict[str, Any]  # as `space_to_json` writes it
    action_space: dict[str, Any]
    observation_arrays: list[ObservationArray]
    action_arrays: NotRequired[list[ActionArray]]  # without it, the one array `actions`
    # Releases before the schema wrote none of these three, and a table's `legend` instead.
    schema: NotRequired[dict[str, Any]]
    tasks: NotRequired[list[str]]  # the sentences that `episodes/tasks` counts through
    sources: NotRequired[list[str]]  # likewise, for `episodes/sources`
    legend: NotRequired[Any]
    extras: list[str]
    has_rewards: bool
    digest: str
    provenance: dict[str, Any]  # any JSON that the writer was given
    files: FileList


def is_dataset(path: Path) -> bool:
    """Whether this is one of ours, though it may be damaged."""
    return (path / "episodes" / "step_offsets").is_dir() or (
        (path / "zarr.json").is_file() and b"demoflow-dataset" in (path / "zarr.json").read_bytes()
    )
