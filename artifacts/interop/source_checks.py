"""The checks before an import, which every run and plan makes. Imports nothing heavy."""

from collections.abc import Sequence
from pathlib import Path

from ...rl_core.base.errors import InputError
from .formats import format_of, reader_of
from .import_options import ImportOptions

# The formats whose actions and rewards go by any name.
NAMED = {"aloha", "diffusion-policy", "lerobot", "robomimic", "table"}
ONE_FLAG = {"d3rlpy", "d4rl", "di-engine", "imitation", "imitation-arrow", "stable-baselines"}
FOR_TABLES = (
    *("episode_key", "time_key", "truncated_key", "next_observation_keys", "max_gap"),
    *("missing", "category_keys", "date_format", "decimal"),
)
# The options that mean nothing for some formats, and the formats that take them.
TAKEN_BY = {
    "action_key": NAMED,
    "reward_key": NAMED,
    "terminated_key": {"d4rl", "table"},
    "fill_missing_chunks": {"diffusion-policy"},
    "filter_key": {"robomimic"},
    "max_episode_steps": {*ONE_FLAG, "table"},
} | {name: {"table"} for name in FOR_TABLES}


def check_sources(paths: Sequence[Path], options: ImportOptions) -> None:
    """Refuse an unknown format, and an option that would have no effect."""
    formats = {format_of(path) for path in paths}
    for name in options.model_dump(exclude_defaults=True):
        if name in TAKEN_BY and not formats & TAKEN_BY[name]:
            listed = " or ".join(map(str, paths))
            raise InputError(f"The option {name} does not apply to the format of {listed}.")


def reader_references(paths: Sequence[Path]) -> list[str]:
    """The code that reads these sources, for the import's cache key."""
    return sorted({reader_of(format_of(path)) for path in paths})
