"""What a dataset's reader and writer agree on. docs/formats.md explains each field."""

from pathlib import Path
from typing import NamedTuple

from ...rl_core.base.episode import Ending

VERSION = 3  # the newest. A dataset is written in the oldest that can hold it
ENCODED = "encoded"  # the group that holds encoded images
RECORDING = "recording.json"  # marks a folder of episodes: see recording.py
ENDINGS: tuple[Ending, ...] = ("unknown", "terminated", "truncated")  # stored as their index


class Annotation(NamedTuple):
    """What is known of an episode as a whole. Episodes share these, so each is stored once."""

    task: str | None
    success: bool | None
    source: str | None
    has_intervention: bool


def is_packet_data(array: str) -> bool:
    return array.startswith(f"{ENCODED}/") and array.endswith("/bytes")


def is_dataset(path: Path) -> bool:
    """Whether this is one of ours, though it may be damaged."""
    if (path / "episodes" / "step_offsets").is_dir() or (path / RECORDING).is_file():
        return True
    described = path / "zarr.json"
    return described.is_file() and b"demoflow-dataset" in described.read_bytes()
