"""Any observation as one flat row, so that replays and algorithms handle a single tensor."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space

from .errors import InputError
from .spaces import Leaf, Tree, TreePath, build_tree, is_image, leaf_at, leaves, shape_of


@dataclass(frozen=True)
class Part:
    path: TreePath
    space: Leaf
    shape: tuple[int, ...]
    columns: slice

    @property
    def name(self) -> str:
        return "observations" + "".join(f"[{key!r}]" for key in self.path)


class Packer:
    """Rows hold raw values: uint8 if the observation is all images, and otherwise float32."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.parts: list[Part] = []
        self.size = 0
        for path, leaf in leaves(space):
            start, self.size = self.size, self.size + math.prod(shape_of(leaf))
            self.parts.append(Part(path, leaf, shape_of(leaf), slice(start, self.size)))
        self.dtype = np.uint8 if all(is_image(part.space) for part in self.parts) else np.float32

    def pack(self, observations: Tree) -> np.ndarray:  # [B, size]
        columns = []
        for part in self.parts:
            try:
                values = np.asarray(leaf_at(observations, part.path), self.dtype)
            except (LookupError, TypeError, ValueError) as error:
                raise InputError(f"{part.name} is missing or not numeric.") from error
            if values.ndim == 0 or values.shape[1:] != part.shape:
                wanted = ", ".join(["batch", *map(str, part.shape)])
                raise InputError(f"{part.name} has shape {values.shape}, not ({wanted}).")
            columns.append(values.reshape(len(values), part.columns.stop - part.columns.start))
        return columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1)

    def unpack(self, rows: Any, typed: bool = False) -> Tree:
        """From an array or tensor of rows. `typed` gives arrays their spaces' dtypes back."""
        views = {p.path: rows[:, p.columns].reshape(len(rows), *p.shape) for p in self.parts}
        if typed:
            views = {p.path: views[p.path].astype(p.space.dtype, copy=False) for p in self.parts}
        return build_tree(self.space, views.__getitem__)
