"""A student's `image_size`. Training, acting and ONNX all shrink an image with one function."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from .language import language_of, with_language
from .space_guess import as_space
from .spaces import TreePath, build_tree, leaf_at

LARGE_PIXELS = 256 * 256  # an image with more is a camera's, which is shrunk by default
DEFAULT_SIDE = 128  # its longer side then


def side_axes(shape: Sequence[int]) -> tuple[int, int]:
    """Those of an image's height and width, counted from the end."""
    return (-2, -1) if len(shape) == 2 or shape[-1] >= shape[-3] else (-3, -2)


def is_large_image(shape: Sequence[int]) -> bool:
    return len(shape) > 1 and math.prod(shape[axis] for axis in side_axes(shape)) > LARGE_PIXELS


def default_image_size(shapes: Iterable[Sequence[int]]) -> tuple[int, int] | None:
    """In the proportions of the largest image, such as 96×128 for 480×640. None if it is small."""
    sides = [
        [shape[axis] for axis in side_axes(shape)] for shape in shapes if is_large_image(shape)
    ]
    if not sides:
        return None
    height, width = max(sides, key=math.prod)
    factor = DEFAULT_SIDE / max(height, width)
    return max(8, round(height * factor)), max(8, round(width * factor))


def shrunk_shape(shape: Sequence[int], size: Sequence[int] | None) -> tuple[int, ...]:
    """No side grows."""
    shrunk = list(shape)
    for axis, side in zip(side_axes(shape), size, strict=True) if size else ():
        shrunk[axis] = min(shape[axis], side)
    return tuple(shrunk)


def shrunk_space(space: Space, shapes: Mapping[TreePath, tuple[int, ...]]) -> Space:
    """With these parts in these shapes."""

    def leaf(path: TreePath) -> Space:
        part = leaf_at(space, path)
        if shapes.get(path, part.shape) == part.shape:
            return part
        return Box(part.low.min(), part.high.max(), shapes[path], part.dtype)

    return with_language(as_space(build_tree(space, leaf)), language_of(space))


def shrink(images: Any, shape: tuple[int, ...]) -> Any:  # [B, ...] -> [B, *shape]
    """Of an array or a tensor. A byte becomes the mean of the pixels that it covers, in integer
    arithmetic, so every runtime gives the same. Depth is sampled, as a mean blurs its edges.
    """
    if tuple(images.shape[1:]) == shape:
        return images
    is_bytes, count = str(images.dtype).endswith("uint8"), 1
    for axis, (old, new) in enumerate(zip(tuple(images.shape[1:]), shape, strict=True), 1):
        if old == new:
            continue
        window = math.ceil(old / new)
        starts = np.arange(new) * (old - window) // (new - 1)
        if not is_bytes:
            images = _take(images, starts + window // 2, axis)
            continue
        sums = _take(images, starts, axis)
        sums = sums.astype(np.int32) if isinstance(sums, np.ndarray) else sums.int()
        for offset in range(1, window):
            sums += _take(images, starts + offset, axis)
        images, count = sums, count * window
    if not is_bytes:
        return images
    means = (images + count // 2) // count
    return means.astype(np.uint8) if isinstance(means, np.ndarray) else means.byte()


def _take(images: Any, places: np.ndarray, axis: int) -> Any:
    if isinstance(images, np.ndarray):
        return images.take(places, axis)
    return images[(*[slice(None)] * axis, places)]
