"""Gymnasium spaces, and the trees of arrays that hold their values.

A batch of Dict observations is a dict of arrays, and of Tuple observations a tuple of arrays.
A batch of Text is an array of strings.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from .errors import InputError

Tree: TypeAlias = Any  # an array, or dicts and tuples of trees
TreePath: TypeAlias = tuple[str | int, ...]
Leaf: TypeAlias = Box | Discrete | MultiBinary | MultiDiscrete | Text
MASK_KEY = "action_mask"


class ActionMask(MultiBinary):
    """1 for each allowed action. With `env.action_mask`, a Dict observation's part `action_mask`.

    As a part of the observation, a mask is recorded, replayed and served with no further plumbing.
    Its own type tells it from an env's part of that name, which is only an input.
    """


def is_masked(observation_space: Space) -> bool:
    parts = observation_space.spaces if isinstance(observation_space, Dict) else {}
    return isinstance(parts.get(MASK_KEY), ActionMask)


def leaves(space: Space, path: TreePath = ()) -> Iterator[tuple[TreePath, Leaf]]:
    """Dict keys come sorted, so that the order they were written in changes nothing."""
    if isinstance(space, Dict):
        for key in sorted(space.spaces):
            yield from leaves(space[key], (*path, key))
    elif isinstance(space, Tuple):
        for index, part in enumerate(space.spaces):
            yield from leaves(part, (*path, index))
    elif isinstance(space, Leaf):
        yield path, space
    else:
        raise InputError(
            f"{type(space).__name__} spaces are not supported. "
            "Use Box, Discrete, MultiBinary, MultiDiscrete, Text, Dict or Tuple."
        )


def leaf_at(tree: Tree, path: TreePath) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def build_tree(space: Space, leaf: Callable[[TreePath], Any], path: TreePath = ()) -> Tree:
    if isinstance(space, Dict):
        return {key: build_tree(part, leaf, (*path, key)) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(build_tree(part, leaf, (*path, i)) for i, part in enumerate(space.spaces))
    return leaf(path)


def map_tree(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    if isinstance(tree, dict):
        return {key: map_tree(function, tree[key], *(o[key] for o in others)) for key in tree}
    if isinstance(tree, tuple):
        return tuple(map_tree(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


def take(tree: Tree, index: Any) -> Tree:
    return map_tree(lambda leaf: leaf[index], tree)


def stack(trees: Sequence[Tree]) -> Tree:
    return map_tree(lambda *parts: np.stack(parts), *trees)


def concatenate(trees: Sequence[Tree]) -> Tree:
    return map_tree(lambda *parts: np.concatenate(parts), *trees)


def tree_length(tree: Tree) -> int:
    while isinstance(tree, dict | tuple):
        tree = next(iter(tree.values())) if isinstance(tree, dict) else tree[0]
    return len(tree)


def shape_of(space: Space) -> tuple[int, ...]:
    return tuple(int(size) for size in space.shape or ())


def is_image(space: Space) -> bool:
    """uint8 images of at least 8×8, with channels first, last or absent, stacked or not."""
    shape = shape_of(space)
    return (
        isinstance(space, Box)
        and space.dtype == np.uint8
        and 2 <= len(shape) <= 4
        and sorted(shape)[-2] >= 8
    )


def is_text(space: Space) -> TypeGuard[Text]:
    return isinstance(space, Text)


def text_paths(space: Space) -> list[TreePath]:
    return [path for path, leaf in leaves(space) if is_text(leaf)]


def bounds(space: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest values, inclusive, as float64 in the space's shape."""
    if isinstance(space, Box):
        low, high = space.low, space.high
    elif isinstance(space, Discrete):
        low, high = space.start, space.start + space.n - 1
    elif isinstance(space, MultiDiscrete):
        low, high = space.start, space.start + space.nvec - 1
    else:
        low, high = np.zeros(shape_of(space)), np.ones(shape_of(space))
    return np.asarray(low, np.float64), np.asarray(high, np.float64)


def unit_scale(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The centre and half range that map values onto ±1, and where the bounds allow that.

    Envs often write "unbounded" as a huge finite number, so such bounds count as none.
    """
    bounded = (np.abs(low) < 1e8) & (np.abs(high) < 1e8)
    centre = np.clip(0.0, low, high)
    low, high = np.where(bounded, low, centre - 1), np.where(bounded, high, centre + 1)
    return (high + low) / 2, np.where(high > low, (high - low) / 2, 1.0), bounded


_KINDS = (Box, Discrete, ActionMask, MultiBinary, MultiDiscrete)


def space_to_json(space: Space) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"type": "Dict", "spaces": {k: space_to_json(space[k]) for k in sorted(space)}}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [space_to_json(part) for part in space.spaces]}
    if is_text(space):
        lengths = {"min_length": space.min_length, "max_length": space.max_length}
        return {"type": "Text", "shape": [], "dtype": "str", **lengths, "charset": space.characters}
    ((_, leaf),) = leaves(space)
    kind = next(k for k in _KINDS if isinstance(leaf, k))
    low, high = bounds(leaf)
    return {
        "type": kind.__name__,
        "shape": list(shape_of(leaf)),
        "dtype": np.dtype(leaf.dtype).name,
        "low": _bound_to_json(leaf.low if isinstance(leaf, Box) else low.astype(int)),
        "high": _bound_to_json(leaf.high if isinstance(leaf, Box) else high.astype(int)),
    }


def _bound_to_json(bound: np.ndarray) -> list[Any]:
    """Flat, with one entry if all are equal. JSON has no infinity, so that is a string."""
    values = bound.ravel()
    values = values[:1] if (values == values[:1]).all() else values
    return [value if math.isfinite(value) else str(value) for value in values.tolist()]


def _bound_from_json(values: list[Any], shape: tuple[int, ...]) -> np.ndarray:
    bound = np.array([float(value) if isinstance(value, str) else value for value in values])
    return np.full(shape, bound[0]) if len(bound) == 1 else bound.reshape(shape)


def space_from_json(data: dict[str, Any]) -> Space:
    kind = data["type"]
    if kind == "Dict":
        return Dict({key: space_from_json(part) for key, part in data["spaces"].items()})
    if kind == "Tuple":
        return Tuple([space_from_json(part) for part in data["spaces"]])
    if kind == "Text":
        charset = frozenset(data["charset"])
        return Text(data["max_length"], min_length=data["min_length"], charset=charset)
    shape, dtype = tuple(data["shape"]), np.dtype(data["dtype"]).type
    low, high = (_bound_from_json(data[side], shape) for side in ("low", "high"))
    if kind == "Discrete":
        return Discrete(int(high - low) + 1, start=int(low), dtype=dtype)
    if kind == "MultiDiscrete":
        return MultiDiscrete(high - low + 1, start=low, dtype=dtype)
    if kind == "ActionMask":
        return ActionMask(shape[0])
    if kind == "MultiBinary":
        return MultiBinary(shape[0] if len(shape) == 1 else shape)
    return Box(low.astype(dtype), high.astype(dtype), shape, dtype)


class SpaceCheck:
    """Finds the first row of a batch that a space does not hold.

    Without `float_bounds`, floats need only be finite: envs and sensors exceed their bounds.
    Any string is Text, as Gymnasium's default characters do not even include a space.
    """

    def __init__(self, space: Leaf, float_bounds: bool = True) -> None:
        self.shape, self.dtype = shape_of(space), np.dtype(space.dtype)
        low, high = bounds(space)
        self.whole = self.dtype.kind != "f"
        # Simulators overshoot their stated bounds by rounding error.
        slack = 0.0 if self.whole else 1e-3 * unit_scale(low, high)[1] if float_bounds else np.inf
        largest = float(np.finfo(np.float32).max)
        self.low, self.high = np.maximum(low - slack, -largest), np.minimum(high + slack, largest)
        self.any_byte = self.dtype == np.uint8 and (low == 0).all() and (high == 255).all()

    def problem(self, batch: np.ndarray) -> tuple[int, str] | None:
        if self.dtype.kind == "U":
            return _text_problem(batch)
        if batch.dtype.kind not in "biuf":
            return 0, "is not numeric"
        if batch.shape[1:] != self.shape:
            return 0, f"has shape {batch.shape[1:]}, but its space has {self.shape}"
        if self.any_byte and batch.dtype == np.uint8:
            return None
        inside = (batch >= self.low) & (batch <= self.high)  # false for NaN too
        if self.whole and batch.dtype.kind == "f":
            inside &= batch == np.round(batch)
        if inside.all():
            return None
        where = tuple(np.argwhere(~inside)[0])
        value = batch[where]
        return int(where[0]), (
            "holds NaN" if np.isnan(value) else f"holds {value:g}, which is outside its space"
        )


def _text_problem(batch: np.ndarray) -> tuple[int, str] | None:
    if batch.ndim != 1:
        return 0, "is not one string"
    cells = () if batch.dtype.kind == "U" else enumerate(batch)
    return next(((row, "is not text") for row, cell in cells if not isinstance(cell, str)), None)


def same_choices(one: Space, other: Space) -> bool:
    """Whether two action spaces give the same numbers the same meaning."""
    ours, theirs = dict(leaves(one)), dict(leaves(other))
    return ours.keys() == theirs.keys() and all(
        isinstance(leaf, Discrete) == isinstance(theirs[path], Discrete)
        and leaf.shape == theirs[path].shape
        and np.allclose(bounds(leaf), bounds(theirs[path]), rtol=1e-6, atol=0)
        for path, leaf in ours.items()
    )


def has_comparable_goals(space: Space) -> bool:
    """Whether it has an `achieved_goal` and a `desired_goal` that can be subtracted."""
    parts = dict(leaves(space))
    goals = [parts.get((key,)) for key in ("achieved_goal", "desired_goal")]
    vectors = [g for g in goals if isinstance(g, Box | MultiBinary) and len(shape_of(g)) <= 1]
    return len(vectors) == 2 and vectors[0].shape == vectors[1].shape
