"""What a dataset's reader and writer agree on. docs/formats.md explains each field."""

from pathlib import Path
from typing import NamedTuple

from ...rl_core.base.episode import Ending

VERSION = 2  # only for Dict or Tuple actions and action masks, which version 1 did not have
ENDINGS: tuple[Ending, ...] = ("unknown", "terminated", "truncated")  # stored as their index


class Annotation(NamedTuple):
    """What is known of an episode as a whole. Episodes share these, so each is stored once."""

    task: str | None
    success: bool | None
    source: str | None
    has_intervention: bool


def is_dataset(path: Path) -> bool:
    """Whether this is one of ours, though it may be damaged."""
    return (path / "episodes" / "step_offsets").is_dir() or (
        (path / "zarr.json").is_file() and b"demoflow-dataset" in (path / "zarr.json").read_bytes()
    )
