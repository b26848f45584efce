"""What an import refuses to allocate. Each limit is far above real use; docs/data.md lists them."""

import math
from pathlib import Path

from ....rl_core.base.episode import tree_leaves
from ....rl_core.base.errors import InputError
from ....rl_core.base.spaces import Tree

MAX_STEPS = 10**9  # in one array
MAX_VALUES = 2**25  # in one row of an array; a 4K colour frame has 25 million
MAX_EPISODE_BYTES = 4 * 2**30
MAX_JSON_BYTES = 256 * 2**20  # Minari lists an image's bounds pixel by pixel
MAX_DEPTH = 16  # of Dicts and Tuples inside each other
MAX_PARTS = 1000  # arrays in an observation


def check_limit(what: str, amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        raise InputError(f"{what} has {amount:,} {unit}, which is over the limit of {limit:,}.")


def check_shape(name: str, shape: tuple[int, ...]) -> None:
    check_limit(name, shape[0], MAX_STEPS, "rows")
    check_limit(f"A row of {name}", math.prod(shape[1:]), MAX_VALUES, "values")


def check_parts(observations: Tree) -> None:
    depths = [len(path) for path, _ in tree_leaves(observations)]
    check_limit("The observation", len(depths), MAX_PARTS, "parts")
    check_limit("The observation", max(depths, default=0), MAX_DEPTH, "levels")


def json_text(file: Path) -> str:
    check_limit(file.name, file.stat().st_size, MAX_JSON_BYTES, "bytes")
    return file.read_text(encoding="utf-8-sig")
