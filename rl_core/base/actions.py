"""Actions as the env takes them, for any space. What networks make of them is in nets/codec.py.

An action is a tree, like an observation. Each entry of a Discrete, MultiDiscrete or MultiBinary
part is one choice, and a mask has a flag for each option of each choice, in the order of `leaves`.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete

from .spaces import Leaf, Tree, bounds, build_tree, leaf_at, leaves, unit_scale

ActionKind = Literal["discrete", "continuous", "composite"]


def action_kind(space: Space) -> ActionKind:
    """`composite` is MultiDiscrete, MultiBinary, Dict or Tuple."""
    if isinstance(space, Discrete):
        return "discrete"
    return "continuous" if isinstance(space, Box) else "composite"


def option_counts(space: Space) -> list[int]:
    """For each choice, how many options it has. Their sum is the size of a mask."""
    limits = (bounds(leaf) for _, leaf in leaves(space) if not isinstance(leaf, Box))
    return [int(count) for low, high in limits for count in np.ravel(high - low + 1)]


def into_box(space: Box, actions: np.ndarray) -> np.ndarray:
    if np.dtype(space.dtype).kind != "f":
        actions = np.round(actions)
    return np.minimum(np.maximum(actions, space.low), space.high).astype(space.dtype)


def random_action(
    space: Space, generator: np.random.Generator, mask: np.ndarray | None = None
) -> Tree:
    """Uniform over the allowed options, and within the bounds (±1 where there are none)."""
    parts, options = {}, iter(_options(space, mask))
    for path, leaf in leaves(space):
        if isinstance(leaf, Box):
            centre, half_range, _ = unit_scale(*bounds(leaf))
            parts[path] = into_box(leaf, centre + half_range * generator.uniform(-1, 1, leaf.shape))
        else:
            first = bounds(leaf)[0]
            drawn = [_one_of(next(options), generator) for _ in range(first.size)]
            parts[path] = np.asarray(first + np.reshape(drawn, first.shape), leaf.dtype)
    return build_tree(space, parts.__getitem__)


def noisy_action(
    space: Space,
    action: Tree,
    noise: float,
    generator: np.random.Generator,
    mask: np.ndarray | None = None,
) -> Tree:
    """Boxes get Gaussian noise, in half ranges. The choices are all random with that chance."""
    slips = bool(option_counts(space)) and generator.random() < noise
    choices = random_action(space, generator, mask) if slips else action

    def disturbed(leaf: Leaf, intended: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        if not isinstance(leaf, Box):
            return chosen
        deviation = noise * unit_scale(*bounds(leaf))[1]
        return into_box(leaf, intended + deviation * generator.standard_normal(leaf.shape))

    parts = {p: disturbed(x, leaf_at(action, p), leaf_at(choices, p)) for p, x in leaves(space)}
    return build_tree(space, parts.__getitem__)


def is_allowed(space: Space, action: Tree, mask: np.ndarray) -> bool:
    chosen = [
        index
        for path, leaf in leaves(space)
        if not isinstance(leaf, Box)
        for index in np.ravel(leaf_at(action, path) - bounds(leaf)[0])
    ]
    return all(i in options for i, options in zip(chosen, _options(space, mask), strict=True))


def _options(space: Space, mask: np.ndarray | None) -> list[Sequence[int]]:
    """For each choice, the indices that are allowed."""
    counts = option_counts(space)
    if mask is None:
        return [range(count) for count in counts]
    return [np.flatnonzero(flags).tolist() for flags in np.split(mask, np.cumsum(counts)[:-1])]


def _one_of(options: Sequence[int], generator: np.random.Generator) -> int:
    return options[generator.integers(len(options))]
