"""Guess the spaces of data that does not record them, for `fit` and for imports."""

from collections.abc import Iterable

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from .errors import DamagedError, InputError
from .spaces import Tree, map_tree

MAX_ACTIONS = 2**20  # discrete ones
FEW_INDICES = 32
MANY_INDICES = 1000  # integers that span more are amounts, such as a servo's ticks


def describe_guess(name: str, space: Space) -> str:
    return (
        f"The {name} space is not recorded and no env is given, so it is guessed from the data: "
        f"{' '.join(str(space).split())}."
    )


def as_space(tree: Tree) -> Space:
    """From dicts and tuples of spaces."""
    if isinstance(tree, dict):
        return Dict({key: as_space(part) for key, part in tree.items()})
    return Tuple(map(as_space, tree)) if isinstance(tree, tuple) else tree


def guess_observation_space(observations: Tree) -> Space:
    """From types and shapes alone: a range seen in the data is no bound on the env."""
    return as_space(map_tree(_unbounded, observations))


def _unbounded(values: np.ndarray) -> Box | Text:
    shape, dtype = values.shape[1:], values.dtype.newbyteorder("=")
    if dtype.kind == "U":
        return Text(256, min_length=0)  # neither its length nor its characters are enforced
    if dtype.kind == "b":
        return Box(0, 1, shape, np.int8)
    if dtype.kind == "f":
        return Box(-np.inf, np.inf, shape, np.float64 if dtype.itemsize > 4 else np.float32)
    return Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype.type)


def guess_action_space(blocks: Iterable[Tree], kind: str | None) -> Space:
    """Discrete for what looks like indices, and otherwise the range that the data spans."""
    spans = None
    for block in blocks:
        if spans is None:
            spans = map_tree(lambda values: Span(values.shape[1:]), block)
        map_tree(Span.add, spans, block)
    if spans is None:
        raise DamagedError("It holds no actions.")
    return as_space(map_tree(lambda span: span.space(kind), spans))


class Span:
    """What the values of one array of actions have been."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.low, self.high = np.full(shape, np.inf), np.full(shape, -np.inf)
        self.whole, self.dtype, self.seen = True, np.dtype(bool), set()
        self.count = self.large = 0  # all the values, and those past FEW_INDICES

    def add(self, block: np.ndarray) -> None:
        if not block.size:
            return
        values = np.where(np.isfinite(block), block, np.nan).reshape(len(block), *self.low.shape)
        self.low = np.fmin(self.low, np.fmin.reduce(values))
        self.high = np.fmax(self.high, np.fmax.reduce(values))
        self.whole &= not (values % 1 > 0).any()
        self.dtype = np.promote_types(self.dtype, block.dtype)
        if self.whole and len(self.seen) <= MANY_INDICES:
            self.count += values.size
            self.large += int((np.abs(values) >= FEW_INDICES).sum())
            self.seen.update(np.unique(values[np.isfinite(values)]).tolist())

    def space(self, kind: str | None) -> Space:
        if not self.low.size:
            raise DamagedError("It holds no actions.")
        low, high = (np.where(self.low <= self.high, side, 0) for side in (self.low, self.high))
        if kind == "discrete" and not self.whole:
            raise InputError("action_kind is discrete, but not all actions are whole numbers.")
        if kind == "discrete" or (kind is None and self._are_indices(low.min(), high.max())):
            start = np.minimum(0, low).astype(np.int64)
            if (total := int((high - start + 1).sum())) > MAX_ACTIONS:
                raise InputError(f"{total:,} actions are over the limit of {MAX_ACTIONS:,}.")
            counts = high.astype(np.int64) - start + 1
            if counts.size == 1:
                return Discrete(counts.item(), start=start.item())
            if self.dtype.kind == "b":
                return MultiBinary(len(counts) if counts.ndim == 1 else counts.shape)
            return MultiDiscrete(counts, start=start)
        if kind is None:
            self._check_outliers()
        dtype = np.float64 if self.dtype.itemsize > 4 else np.float32
        return Box(np.atleast_1d(low).astype(dtype), np.atleast_1d(high).astype(dtype), dtype=dtype)

    def _check_outliers(self) -> None:
        """A logger's code for "no reading" must not turn indices into amounts."""
        small = [abs(value) for value in self.seen if abs(value) < FEW_INDICES]
        odd = min((v for v in self.seen if abs(v) >= FEW_INDICES), key=abs, default=0)
        rare = self.large <= max(1, self.count / 100)
        if self.whole and rare and len(small) > 1 and abs(odd) > 8 * max(small):
            raise InputError(
                f"The actions look discrete, but for {self.large:,} of them, such as {odd:.0f}. "
                "Correct those. If the actions are amounts, give their space, or import them with "
                "action_kind set to continuous."
            )

    def _are_indices(self, low: float, high: float) -> bool:
        """Indices are small, or count up from 0 and leave few numbers out."""
        dense = self.whole and low >= 0 and high < 2 * len(self.seen)
        if self.dtype.kind == "f":  # as tables and some tools store them
            return dense and high < FEW_INDICES
        many = dense and self.low.size == 1 and low <= 1 and high < MANY_INDICES
        return max(-low, high) < FEW_INDICES or many
