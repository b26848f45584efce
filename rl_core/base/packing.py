"""Any observation as one flat row, so that replays and algorithms handle a single tensor."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import Space

from .errors import InputError, suggest
from .spaces import (
    Leaf,
    SpaceCheck,
    Tree,
    TreePath,
    build_tree,
    is_image,
    leaf_at,
    leaves,
    shape_of,
    tree_length,
)


@dataclass(frozen=True)
class PackedPart:
    path: TreePath
    space: Leaf
    shape: tuple[int, ...]
    columns: slice

    @property
    def size(self) -> int:
        return self.columns.stop - self.columns.start

    @property
    def name(self) -> str:
        return "observations" + "".join(f"[{key!r}]" for key in self.path)


class Packer:
    """Rows hold raw values: uint8 if the parts are all images, and otherwise float32.

    With `only`, it packs just the pictures, which then stay bytes, or just the other parts.
    """

    def __init__(self, space: Space, only: Literal["pictures", "vectors"] | None = None) -> None:
        self.space = space
        self.parts: list[PackedPart] = []
        self.size = 0
        for path, leaf in leaves(space):
            if only in (None, "pictures" if is_image(leaf) else "vectors"):
                start, self.size = self.size, self.size + math.prod(shape_of(leaf))
                self.parts.append(PackedPart(path, leaf, shape_of(leaf), slice(start, self.size)))
        as_bytes = only != "vectors" and all(is_image(part.space) for part in self.parts)
        self.dtype = np.uint8 if as_bytes else np.float32

    def pack(self, observations: Tree) -> np.ndarray:  # [B, size]
        if not self.parts:
            return np.zeros((tree_length(observations), 0), self.dtype)
        return self._join([_values(observations, part, self.dtype) for part in self.parts])

    def pack_rows(self, columns: Tree, rows: np.ndarray) -> np.ndarray:  # [B, size]
        """These rows of a table's observations. Parts that are not packed are not read."""
        if not self.parts:
            return np.zeros((len(rows), 0), self.dtype)
        parts = [leaf_at(columns, part.path)[rows] for part in self.parts]
        return self._join([values.astype(self.dtype, copy=False) for values in parts])

    def columns_of(self, name: str) -> list[int]:
        """Of `KEY`, `KEY[2]` or `KEY[0:2]`. An observation that has no parts needs no key."""
        match = re.fullmatch(r"(.*?)(?:\[ *(-?\d+)? *(: *(-?\d+)?)? *\])?", name.strip(), re.S)
        assert match
        key, first, is_slice, last = match.groups()
        parts = {".".join(map(str, part.path)): part for part in self.parts}
        if key not in parts:
            hint = "It has no parts, so write just [0:2]." if "" in parts else suggest(key, parts)
            raise InputError(f"'{name}': the observation has no numbers named '{key}'. {hint}")
        columns = list(range(self.size)[parts[key].columns])
        start, stop = (None if end is None else int(end) for end in (first, last))
        if start is not None and not is_slice:
            stop = start + 1 or None
        if not columns[start:stop] or max(abs(start or 0), abs(stop or 0)) > len(columns):
            raise InputError(f"'{name}' is out of range, as that has {len(columns)} numbers.")
        return columns[start:stop]

    def check(self, observations: Tree) -> None:
        """A network would give some action for anything, so what it cannot mean is refused."""
        for part, check in zip(self.parts, self._checks, strict=True):
            if problem := check.problem(_values(observations, part, None)):
                hint = " Pictures are bytes, from 0 to 255." if is_image(part.space) else ""
                raise InputError(f"{part.name}: row {problem[0]} {problem[1]}.{hint}")

    @cached_property
    def _checks(self) -> list[SpaceCheck]:
        return [SpaceCheck(part.space, float_bounds=False) for part in self.parts]

    def _join(self, parts: list[np.ndarray]) -> np.ndarray:
        columns = [x.reshape(len(x), math.prod(x.shape[1:])) for x in parts]
        return columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1)

    def unpack(self, rows: Any, typed: bool = False) -> Tree:
        """From an array or tensor of rows. `typed` gives arrays their spaces' dtypes back."""
        views = {p.path: rows[:, p.columns].reshape(len(rows), *p.shape) for p in self.parts}
        if typed:
            views = {p.path: views[p.path].astype(p.space.dtype, copy=False) for p in self.parts}
        return build_tree(self.space, views.__getitem__)


def _values(observations: Tree, part: PackedPart, dtype: Any) -> np.ndarray:
    try:
        values = np.asarray(leaf_at(observations, part.path), dtype)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{part.name} is missing or not numeric.") from error
    if values.ndim == 0 or values.shape[1:] != part.shape:
        wanted = ", ".join(["batch", *map(str, part.shape)])
        raise InputError(f"{part.name} has shape {values.shape}, not ({wanted}).")
    return values
