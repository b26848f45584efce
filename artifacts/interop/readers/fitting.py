"""Give a source's arrays the structure and shapes of the spaces, and guess spaces if need be."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from ....rl_core.base.errors import DamagedError
from ....rl_core.base.spaces import (
    Tree,
    TreePath,
    build_tree,
    leaves,
    map_tree,
    shape_of,
)
from .limits import MAX_ACTIONS, check_limit


def tree_leaves(tree: Tree, path: TreePath = ()) -> Iterator[tuple[TreePath, Any]]:
    if isinstance(tree, dict | tuple):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from tree_leaves(part, (*path, key))
    else:
        yield path, tree


def outline(tree: Tree) -> str:
    """The shapes of one row, for a message."""
    return str(map_tree(lambda values: values.shape[1:], tree))


def stacked(frames: np.ndarray, count: int) -> np.ndarray:  # [T, ...] -> [T, count, ...]
    """The last `count` frames at each step, as a view. The first frame fills the first stacks."""
    padded = np.concatenate([frames[:1].repeat(count - 1, axis=0), frames])
    return np.moveaxis(np.lib.stride_tricks.sliding_window_view(padded, count, axis=0), -1, 1)


def joined(tree: Tree) -> np.ndarray:
    """The parts of each row side by side, as one vector."""
    return np.concatenate([part.reshape(len(part), -1) for _, part in tree_leaves(tree)], axis=1)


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
        found[path] = values.reshape(len(values), *shape)
    return build_tree(space, found.__getitem__)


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


def guess_action_space(blocks: Iterable[np.ndarray]) -> Space:
    """Discrete if each action is one whole number, and otherwise the range that the data spans."""
    low, high, whole, dtype = None, None, True, np.dtype(bool)
    for block in blocks:
        if low is None or high is None:
            low, high = np.full(block.shape[1:], np.inf), np.full(block.shape[1:], -np.inf)
        if block.size and block[0].size == low.size:  # the writer names any other, and any NaN
            values = np.where(np.isfinite(block), block, np.nan).reshape(len(block), *low.shape)
            low, high = np.fmin(low, np.fmin.reduce(values)), np.fmax(high, np.fmax.reduce(values))
            whole &= not (values % 1 > 0).any()
            dtype = np.promote_types(dtype, block.dtype)
    if low is None or high is None or not low.size:
        raise DamagedError("It holds no actions.")
    low, high = np.where(low <= high, low, 0), np.where(low <= high, high, 0)
    # Floats that are all whole and never negative are indices that were stored as floats.
    if low.size == 1 and whole and (dtype.kind != "f" or low.item() >= 0):
        start = min(0, int(low.item()))
        check_limit("The action space", int(high.item()) - start + 1, MAX_ACTIONS, "actions")
        return Discrete(int(high.item()) - start + 1, start=start)
    kind = np.float64 if dtype.itemsize > 4 else np.float32
    return Box(np.atleast_1d(low).astype(kind), np.atleast_1d(high).astype(kind), dtype=kind)
