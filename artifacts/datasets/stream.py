"""An episode's rows that are made as they are written, such as the images in an HDF5 file."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from .frames import Frames


@dataclass(frozen=True)
class Stream:
    shape: tuple[int, ...]
    dtype: np.dtype
    blocks: Callable[[], Iterator[np.ndarray]]  # each call starts again

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.concatenate(list(self.blocks()), dtype=dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Values: TypeAlias = np.ndarray | Stream | Frames


def blocks_of(values: Values) -> Iterable[np.ndarray]:
    return values.blocks() if isinstance(values, Stream | Frames) else [values]


def map_rows(function: Callable[[np.ndarray], np.ndarray], values: Values) -> Values:
    """`function` must treat each row by itself, so that it can be given any block of them."""
    if not isinstance(values, Stream | Frames):
        return function(values)
    like = function(np.zeros((1, *values.shape[1:]), values.dtype))
    shape = (len(values), *like.shape[1:])
    return Stream(shape, like.dtype, lambda: map(function, values.blocks()))
