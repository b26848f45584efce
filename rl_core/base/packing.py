"""Any observation as one flat row, so that replays and algorithms handle a single tensor."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import Space

from .errors import InputError, suggest
from .schema import Schema, name_key
from .shrinking import shrink, shrunk_shape
from .spaces import (
    Leaf,
    SpaceCheck,
    Tree,
    TreePath,
    build_tree,
    is_image,
    is_text,
    leaf_at,
    leaves,
    shape_of,
    tree_length,
)


@dataclass(frozen=True)
class PackedPart:
    path: TreePath
    space: Leaf
    shape: tuple[int, ...]  # in a row, where an image may be smaller than in its space
    columns: slice
    is_image: bool = False

    @property
    def size(self) -> int:
        return self.columns.stop - self.columns.start

    @property
    def name(self) -> str:
        return "observations" + "".join(f"[{key!r}]" for key in self.path)


class Packer:
    """Rows hold raw values: uint8 if the parts are all images of bytes, and otherwise float32.

    With `only`, it packs just the images, or just the other parts. The parts whose keys are in
    `depth_images` count as images, whatever their dtype. Text is left out: see language.py.
    Images are shrunk to `image_size` as they are packed.
    """

    def __init__(
        self,
        space: Space,
        only: Literal["images", "vectors"] | None = None,
        depth_images: Collection[str] = (),
        image_size: Sequence[int] | None = None,
    ) -> None:
        self.space = space
        self.parts: list[PackedPart] = []
        self.size = 0
        for path, leaf in leaves(space):
            image = is_image(leaf) or key_of(path) in depth_images
            if only in (None, "images" if image else "vectors") and not is_text(leaf):
                shape = shrunk_shape(shape_of(leaf), image_size if image else None)
                start, self.size = self.size, self.size + math.prod(shape)
                columns = slice(start, self.size)
                self.parts.append(PackedPart(path, leaf, shape, columns, image))
        as_bytes = only != "vectors" and all(is_image(part.space) for part in self.parts)
        self.dtype = np.uint8 if as_bytes else np.float32

    def pack(self, observations: Tree) -> np.ndarray:  # [B, size]
        if not self.parts:
            return np.zeros((tree_length(observations), 0), self.dtype)
        return self._join([self.values(observations, part, self.dtype) for part in self.parts])

    def values(self, observations: Tree, part: PackedPart, dtype: Any = None) -> np.ndarray:
        """One part of a batch, in the shape that it has in a row."""
        if part.shape == part.space.shape:
            return _values(observations, part, dtype)
        return np.asarray(shrink(_values(observations, part, part.space.dtype), part.shape), dtype)

    def pack_rows(self, columns: Tree, rows: np.ndarray) -> np.ndarray:  # [B, size]
        """These rows of a table's observations. Parts that are not packed are not read."""
        if not self.parts:
            return np.zeros((len(rows), 0), self.dtype)
        parts = [leaf_at(columns, part.path)[rows] for part in self.parts]
        return self._join([values.astype(self.dtype, copy=False) for values in parts])

    def columns_of(self, name: str) -> list[int]:
        """Of `KEY`, `KEY[2]`, `KEY[0:2]` or `KEY[2,0]`. An observation with no parts has no key."""
        if listed := re.fullmatch(r"(.*)\[(\d+(?:,\d+)+)\]", name):
            return [self.columns_of(f"{listed[1]}[{i}]")[0] for i in listed[2].split(",")]
        match = re.fullmatch(r"(.*?)(?:\[ *(-?\d+)? *(: *(-?\d+)?)? *\])?", name.strip(), re.S)
        assert match
        key, first, is_slice, last = match.groups()
        parts = {key_of(part.path): part for part in self.parts}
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
                hint = " Images are bytes, from 0 to 255." if is_image(part.space) else ""
                raise InputError(f"{part.name}: row {problem[0]} {problem[1]}.{hint}")

    @cached_property
    def _checks(self) -> list[SpaceCheck]:
        return [SpaceCheck(part.space, float_bounds=False) for part in self.parts]

    def _join(self, parts: list[np.ndarray]) -> np.ndarray:
        columns = [x.reshape(len(x), math.prod(x.shape[1:])) for x in parts]
        return columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1)

    def unpack(self, rows: Any, typed: bool = False) -> Tree:
        """From an array or tensor of rows, with None for each part that is not packed.

        `typed` gives arrays their spaces' dtypes back.
        """
        views = {p.path: rows[:, p.columns].reshape(-1, *p.shape) for p in self.parts}
        if typed:
            views = {p.path: views[p.path].astype(p.space.dtype, copy=False) for p in self.parts}
        return build_tree(self.space, views.get)


def packer_for(
    space: Space, settings: Mapping[str, Any], only: Literal["images", "vectors"] | None = None
) -> Packer:
    """That of a policy with these settings."""
    return Packer(space, only, settings.get("depth_images", ()), image_size_in(settings))


def image_size_in(settings: Mapping[str, Any]) -> Sequence[int] | None:
    return settings.get("pictures", {}).get("image_size")


def key_of(path: TreePath) -> str:
    """As settings name a part. It is empty for an observation that has no parts."""
    return ".".join(map(str, path))


def position_of(name: str, schema: Schema, reordered: bool = False) -> str:
    """As `columns_of` takes it, where it may also be a part's or an element's name."""
    stem, bracket, index = name.strip().partition("[")
    elements: dict[str, list[str]] = {}
    for part in schema.observations:
        for i, element in enumerate(part.names or ()):
            for spelling in (element, f"{part.name}.{element}"):
                elements.setdefault(spelling, []).append(f"{key_of(part.path)}[{i}]")
    if positions := elements.get(name):
        if len(positions) > 1:
            raise InputError(f"Several parts have an element '{name}'. Write PART.{name}.")
        return positions[0]
    if bracket and reordered:
        raise InputError(
            f"'{name}' is ambiguous, as the datasets list their numbers in different orders. "
            "Name a whole part, or its elements."
        )
    for part in schema.observations:
        if stem in (part.name, key_of(part.path)):
            return key_of(part.path) + bracket + index
    known = [*(part.name for part in schema.observations), *elements]
    raise InputError(
        f"'{name}': the observation has no numbers named '{stem}'. {suggest(stem, known)}"
    )


def anchor_of(name: str, schema: Schema, reordered: bool) -> str:
    """The position of `relative_to`: in the actions' order, if its numbers have their names."""
    position, packer = position_of(name, schema, reordered), Packer(schema.observation_space)
    columns = packer.columns_of(position)
    actions = [name_key(action) for part in schema.actions for action in part.names or ()]
    numeric = [part for part in schema.observations if part.kind != "text"]
    for part, packed in zip(numeric, packer.parts, strict=True):
        elements = enumerate(part.names or ())
        named = {name_key(text): i for i, text in elements if packed.columns.start + i in columns}
        if list(named) != actions and sorted(named) == sorted(actions):
            return f"{key_of(part.path)}[{','.join(str(named[action]) for action in actions)}]"
    return position or "[:]"  # all of an observation that has no parts


def depth_key(name: str, schema: Schema) -> str:
    """The key of a part that is to be seen as a depth image."""
    key = position_of(name, schema)
    shapes = [part.shape for part in schema.observations if key_of(part.path) == key]
    if not (shapes and 2 <= len(shapes[0]) <= 4 and sorted(shapes[0])[-2] >= 8):
        raise InputError(f"'{name}' is no depth image, which is a whole part of at least 8×8.")
    return key


def _values(observations: Tree, part: PackedPart, dtype: Any) -> np.ndarray:
    try:
        values = np.asarray(leaf_at(observations, part.path), dtype)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{part.name} is missing or not numeric.") from error
    if values.ndim == 0 or values.shape[1:] != part.space.shape:
        wanted = ", ".join(["batch", *map(str, shape_of(part.space))])
        raise InputError(f"{part.name} has shape {values.shape}, not ({wanted}).")
    return values
