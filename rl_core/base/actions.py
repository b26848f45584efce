"""Actions as the env takes them, for any space. What networks make of them is in nets/codec.py.

An action is a tree, like an observation. Each entry of a Discrete, MultiDiscrete or MultiBinary
part is one discrete action. A mask has a flag for each option of each, in the order of `leaves`.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete

from .spaces import Tree, bounds, build_tree, leaf_at, leaves, unit_scale

ActionKind = Literal["discrete", "continuous", "composite"]


def action_kind(space: Space) -> ActionKind:
    """`composite` is MultiDiscrete, MultiBinary, Dict or Tuple."""
    if isinstance(space, Discrete):
        return "discrete"
    return "continuous" if isinstance(space, Box) else "composite"


def option_counts(space: Space) -> list[int]:
    """For each discrete action, how many options it has. Their sum is the size of a mask."""
    limits = (bounds(leaf) for _, leaf in leaves(space) if not isinstance(leaf, Box))
    return [int(count) for low, high in limits for count in np.ravel(high - low + 1)]


def into_box(space: Box, actions: np.ndarray) -> np.ndarray:
    if np.dtype(space.dtype).kind != "f":
        actions = np.round(actions)
    return np.minimum(np.maximum(actions, space.low), space.high).astype(space.dtype)


class ActionRules:
    """Draws, perturbs and checks single actions of a space. A `mask` is None or that action's."""

    def __init__(self, space: Space) -> None:
        self.space, self.counts = space, option_counts(space)
        self._mask_starts = np.cumsum([0, *self.counts], dtype=int)[:-1]
        self._leaves = dict(leaves(space))
        boxes = {path: leaf for path, leaf in self._leaves.items() if isinstance(leaf, Box)}
        self._boxes = {path: (box, *unit_scale(*bounds(box))[:2]) for path, box in boxes.items()}
        self._first_options = {
            path: bounds(leaf)[0].astype(int)
            for path, leaf in self._leaves.items()
            if path not in boxes
        }

    def random(self, generator: np.random.Generator, mask: np.ndarray | None = None) -> Tree:
        """Uniform over the allowed options, and within the bounds (±1 where there are none)."""
        parts, options = {}, iter(self.options(mask))
        for path, leaf in self._leaves.items():
            if path in self._boxes:
                box, centre, half_range = self._boxes[path]
                draw = generator.uniform(-1, 1, box.shape)
                parts[path] = into_box(box, centre + half_range * draw)
            else:
                first = self._first_options[path]
                drawn = [_one_of(next(options), generator) for _ in range(first.size)]
                parts[path] = np.asarray(first + np.array(drawn).reshape(first.shape), leaf.dtype)
        return build_tree(self.space, parts.__getitem__)

    def noisy(
        self, action: Tree, noise: float, generator: np.random.Generator, mask: np.ndarray | None
    ) -> Tree:
        """Boxes get Gaussian noise, in half ranges. Discrete parts are random with that chance."""
        explores = self.counts and generator.random() < noise
        discrete = self.random(generator, mask) if explores else action
        parts = {path: leaf_at(discrete, path) for path in self._first_options}
        for path, (box, _, half_range) in self._boxes.items():
            draw = generator.standard_normal(box.shape)
            parts[path] = into_box(box, leaf_at(action, path) + noise * half_range * draw)
        return build_tree(self.space, parts.__getitem__)

    def allows(self, action: Tree, mask: np.ndarray) -> bool:
        firsts = self._first_options.items()
        chosen = [np.ravel(leaf_at(action, path) - first) for path, first in firsts]
        return bool(mask[self._mask_starts + np.concatenate(chosen).astype(int)].all())

    def options(self, mask: np.ndarray | None) -> list[Sequence[int]]:
        """For each discrete action, the indices that are allowed."""
        if mask is None:
            return [range(count) for count in self.counts]
        spans = zip(self._mask_starts.tolist(), self.counts, strict=True)
        return [mask[start : start + count].nonzero()[0].tolist() for start, count in spans]


def split_actions(space: Space, actions: Tree) -> list[Tree]:
    """A batch as single actions, for the envs. They are copies, as some envs change them."""
    if isinstance(space, Discrete):
        return actions.tolist()
    if space.shape is not None:  # neither Dict nor Tuple
        return list(actions.copy())
    parts = {path: split_actions(leaf, leaf_at(actions, path)) for path, leaf in leaves(space)}
    rows = (dict(zip(parts, row, strict=True)) for row in zip(*parts.values(), strict=True))
    return [build_tree(space, row.__getitem__) for row in rows]


def _one_of(options: Sequence[int], generator: np.random.Generator) -> int:
    return options[int(generator.integers(len(options)))]
