"""A dataset's images at the size that a student sees them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..base.packing import Packer
from ..base.schema import Schema
from ..base.shrinking import shrink
from ..base.spaces import build_tree, leaf_at
from .mixture import Demos

IMAGES_AT_ONCE = 16


def as_seen(demos: Demos, schema: Schema, packer: Packer) -> Demos:
    """Its schema stays that of the raw images."""
    seen, table = {part.path: part.shape for part in packer.parts}, demos.table
    columns = {
        part.path: leaf_at(table.observations, part.path) for part in demos.schema.observations
    }
    for part in demos.aligned_to(schema).observation_parts:
        column, shape = columns[part.source.path], seen.get(part.target.path, part.target.shape)
        if hasattr(column, "decoded"):  # a stored dataset's video, or large images
            columns[part.source.path] = column.decoded(shape)
        elif shape != part.target.shape:
            columns[part.source.path] = _shrunk(column, shape, part.source.dtype)
    observations = build_tree(table.observation_space, columns.__getitem__)
    return replace(demos, table=replace(table, observations=observations))


def _shrunk(column: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    if not isinstance(column, np.ndarray):
        return ShrunkRows(column, shape)
    pieces = np.array_split(column, 1 + len(column) // IMAGES_AT_ONCE)
    return np.concatenate([shrink(piece.astype(dtype, copy=False), shape) for piece in pieces])


@dataclass(frozen=True)
class ShrunkRows:
    """Small images that are not held as one array, such as Atari's stacks, shrink when read."""

    column: Any
    shape: tuple[int, ...]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return shrink(self.column[rows], self.shape)
