"""What a dataset's `zarr.json` says about it. docs/formats.md explains each field."""

from typing import Any, NotRequired, TypedDict

from ..store.files import FileList
from .legend import Legend

VERSION = 2  # only for Dict or Tuple actions and action masks, which version 1 did not have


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
    legend: NotRequired[Legend]  # if it was imported from a table
    extras: list[str]
    has_rewards: bool
    digest: str
    provenance: dict[str, Any]  # any JSON that the writer was given
    files: FileList
