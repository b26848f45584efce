"""Give a source's arrays the structure and shapes of the spaces."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
from gymnasium import Space

from ....rl_core.base.episode import stack_frames, tree_leaves
from ....rl_core.base.spaces import MASK_KEY, Tree, build_tree, leaves, map_tree, shape_of
from ....rl_core.envs.config import EnvConfig
from ....rl_core.envs.making import frame_stack
from ...datasets.frames import Frames
from ...datasets.stream import map_rows
from .features import joined, with_mask


@dataclass(frozen=True)
class Layout:
    """One way in which an env may arrange the parts of a source's observations."""

    keys: tuple[str, ...] | None  # the parts that are taken, or None for all
    form: Literal["parts", "alone", "joined"]
    stack: int
    masked: bool

    def __call__(self, parts: Tree) -> Tree:
        taken = parts if self.keys is None else {key: parts[key] for key in self.keys}
        if self.form == "alone":
            (taken,) = taken.values()
        elif self.form == "joined":
            taken = joined(taken)
        if self.stack > 1:
            taken = map_tree(lambda values: stack_frames(np.asarray(values), self.stack), taken)
        return with_mask(taken, parts[MASK_KEY]) if self.masked else taken


def layouts(sample: Tree, chosen: bool, masked: bool, env: EnvConfig | None) -> Iterator[Layout]:
    """Each that an env may have, the plainest first. Only `chosen` features may be joined."""
    for stack in sorted({1, frame_stack(env) if env else 1}):
        yield Layout(None, "parts", stack, masked)
        if not isinstance(sample, dict):
            continue
        keys = tuple(key for key in sample if key != MASK_KEY)
        yield Layout(keys, "parts", stack, masked)
        if len(keys) == 1:
            yield Layout(keys, "alone", stack, masked)
        elif chosen and all(len(values.shape) < 4 for _, values in tree_leaves(sample)):
            yield Layout(keys, "joined", stack, masked)
        if env and env.observe and set(env.observe) <= set(sample):
            yield Layout(tuple(env.observe), "parts" if env.observe[1:] else "alone", stack, masked)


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
        if isinstance(values, Frames):
            found[path] = replace(values, row_shape=shape)
        else:
            found[path] = map_rows(partial(_reshaped, shape), values)
    return build_tree(space, found.__getitem__)


def _reshaped(shape: tuple[int, ...], rows: np.ndarray) -> np.ndarray:
    return rows.reshape(len(rows), *shape)
