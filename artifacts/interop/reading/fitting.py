"""Give a source's arrays the structure and shapes of the spaces, and guess spaces if need be."""

import math
from collections.abc import Iterable
from functools import partial

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from ....rl_core.base.errors import DamagedError, InputError
from ....rl_core.base.spaces import (
    Tree,
    TreePath,
    build_tree,
    leaves,
    map_tree,
    shape_of,
)
from ...datasets.stream import map_rows
from .features import tree_leaves
from .limits import MAX_ACTIONS, check_limit

MAX_FLOAT_CHOICES = 32


def outline(tree: Tree) -> str:
    """The shapes of one row, for a message."""
    return str(map_tree(lambda values: values.shape[1:], tree))


def fitted(tree: Tree, space: Space) -> Tree | None:
    """The values in the space's own shapes, or None if they are not that space's.

    Formats add axes of length one and flatten rows, but nothing else is reshaped: a picture with
    its channels first must not pass for one with them last.
    """
    found, wanted = dict(tree_leaves(tree)), dict(leaves(space))
    if found.keys() != wanted.keys():
        return None
    for path, values in found.items():
        has, shape = values.shape[1:], shape_of(wanted[path])
        squeezed = [n for n in has if n != 1] == [n for n in shape if n != 1]
        if not (squeezed or has == (math.prod(shape),)):
            return None
        found[path] = map_rows(partial(_reshaped, shape), values)
    return build_tree(space, found.__getitem__)


def _reshaped(shape: tuple[int, ...], rows: np.ndarray) -> np.ndarray:
    return rows.reshape(len(rows), *shape)


def guess_observation_space(observations: Tree) -> Space:
    """From types and shapes alone: a range seen in the data is no bound on the env."""
    if isinstance(observations, dict):
        return Dict({key: guess_observation_space(part) for key, part in observations.items()})
    if isinstance(observations, tuple):
        return Tuple(guess_observation_space(part) for part in observations)
    shape, dtype = observations.shape[1:], observations.dtype.newbyteorder("=")
    if dtype.kind == "b":
        return Box(0, 1, shape, np.int8)
    if dtype.kind == "f":
        return Box(-np.inf, np.inf, shape, np.float64 if dtype.itemsize > 4 else np.float32)
    return Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype.type)


def guess_action_space(blocks: Iterable[Tree], kind: str | None) -> Space:
    """Discrete for what looks like one choice, and otherwise the range that the data spans."""
    spans: dict[TreePath, Span] = {}
    like = None
    for like in blocks:
        for place, values in tree_leaves(like):
            spans.setdefault(place, Span(values.shape[1:])).add(values)
    if not spans or not all(span.low.size for span in spans.values()):
        raise DamagedError("It holds no actions.")

    def space(tree: Tree, place: TreePath) -> Space:
        if isinstance(tree, dict):
            return Dict({key: space(part, (*place, key)) for key, part in tree.items()})
        if isinstance(tree, tuple):
            return Tuple(space(part, (*place, i)) for i, part in enumerate(tree))
        return spans[place].space(kind)

    return space(like, ())


class Span:
    """What the values of one array of actions have been."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.low, self.high = np.full(shape, np.inf), np.full(shape, -np.inf)
        self.whole, self.dtype, self.seen = True, np.dtype(bool), set()

    def add(self, block: np.ndarray) -> None:
        if not block.size or block[0].size != self.low.size:  # the writer names it, and any NaN
            return
        values = np.where(np.isfinite(block), block, np.nan).reshape(len(block), *self.low.shape)
        self.low = np.fmin(self.low, np.fmin.reduce(values))
        self.high = np.fmax(self.high, np.fmax.reduce(values))
        self.whole &= not (values % 1 > 0).any()
        self.dtype = np.promote_types(self.dtype, block.dtype)
        if self.whole and len(self.seen) <= MAX_FLOAT_CHOICES:
            self.seen.update(np.unique(values[np.isfinite(values)]).tolist())

    def space(self, kind: str | None) -> Space:
        low, high = (np.where(self.low <= self.high, side, 0) for side in (self.low, self.high))
        if kind == "discrete" and not self.whole:
            raise InputError("action_kind is discrete, but not all actions are whole numbers.")
        if kind == "discrete" or (kind is None and self._is_one_choice()):
            start = np.minimum(0, low).astype(np.int64)
            check_limit("The action space", int((high - start + 1).sum()), MAX_ACTIONS, "actions")
            counts = high.astype(np.int64) - start + 1
            if counts.size == 1:
                return Discrete(counts.item(), start=start.item())
            return MultiDiscrete(counts, start=start)
        dtype = np.float64 if self.dtype.itemsize > 4 else np.float32
        return Box(np.atleast_1d(low).astype(dtype), np.atleast_1d(high).astype(dtype), dtype=dtype)

    def _is_one_choice(self) -> bool:
        """Some tools store indices as floats. Those are small, and leave few numbers out."""
        if self.low.size != 1 or not self.whole or self.dtype.kind != "f":
            return self.low.size == 1 and self.whole
        low, high = self.low.item(), self.high.item()
        return low >= 0 and high < min(MAX_FLOAT_CHOICES, 2 * len(self.seen))
