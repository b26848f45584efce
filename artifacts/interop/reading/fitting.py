"""Give a source's arrays the structure and shapes of the spaces."""

import math
from functools import partial

import numpy as np
from gymnasium import Space

from ....rl_core.base.episode import tree_leaves
from ....rl_core.base.spaces import Tree, build_tree, leaves, map_tree, shape_of
from ...datasets.stream import map_rows


def outline(tree: Tree) -> str:
    """The shapes of one row, for a message."""
    return str(map_tree(lambda values: values.shape[1:], tree))


def fitted(tree: Tree, space: Space) -> Tree | None:
    """The values in the space's own shapes, or None if they are not that space's.

    Formats add axes of length one and flatten rows, but nothing else is reshaped: an image with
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
