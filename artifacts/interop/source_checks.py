"""The checks before an import, which every run and plan makes. Imports nothing heavy."""

from collections.abc import Sequence
from pathlib import Path

from ...rl_core.base.errors import InputError
from .import_options import ImportOptions
from .readers.layouts import Layout, layout_of

# The options that mean nothing for some layouts, and the layouts that take them.
TAKEN_BY: dict[str, set[Layout]] = {
    "observation_keys": {"diffusion-policy", "minari", "demoflow"},
    "action_key": {"diffusion-policy"},
    "reward_key": {"diffusion-policy"},
    "fill_missing_chunks": {"diffusion-policy"},
    "max_episode_steps": {"hdf5", "npz"},
}


def whole_source(path: Path) -> Path:
    """The folder of a Minari dataset, given its HDF5 file."""
    part = path.name == "main_data.hdf5" and path.with_name("metadata.json").is_file()
    return path.parent if part else path


def check_sources(paths: Sequence[Path], options: ImportOptions) -> None:
    """Refuse what is plainly wrong, without reading any data."""
    layouts = {layout_of(path) for path in paths}
    for path in paths:
        if whole_source(path) != path:  # a cache key must cover its metadata too
            raise InputError(f"{path} is one file of a Minari dataset. Give its folder.")
    for name, takers in TAKEN_BY.items():
        if getattr(options, name) not in (None, False) and not layouts & takers:
            listed = " or ".join(map(str, paths))
            raise InputError(f"The option {name} does not apply to the format of {listed}.")


def reader_references(paths: Sequence[Path]) -> list[str]:
    """The code that reads these sources, for the import's cache key."""
    return ["..artifacts.interop.readers.opening:open_source"]
