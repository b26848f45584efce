"""A request's image, prepared as an import prepared those that the policy trained on."""

from fractions import Fraction

import numpy as np

from ...artifacts.datasets.stills import resized, sides
from ...rl_core.base.errors import InputError
from ...rl_core.base.schema import Part

OVERSHOOT = 0.25  # of the range: bicubic and Lanczos resizing leave floats a little outside it


def prepared(part: Part, image: np.ndarray) -> np.ndarray:
    """As bytes, with the policy's axes and size. One that cannot be made to fit keeps its shape."""
    if not image.size or image.ndim < 2:
        return image
    if part.kind == "rgb" and image.dtype != np.uint8:
        image = _as_bytes(part.name, image.astype(np.float32))
    if image.ndim == 2 and len(part.shape) == 3 and part.shape[-1] == 1:
        image = image[..., None]
    if image.ndim != len(part.shape):
        return image
    axes = sides(part.shape)
    if sides(image.shape) != axes:
        image = np.moveaxis(image, *((-3, -1) if axes == (-3, -2) else (-1, -3)))
    if not np.array_equal(np.delete(image.shape, axes), np.delete(part.shape, axes)):
        return image
    height, width = (part.shape[axis] for axis in axes)
    inner = _without_bars(image, axes, Fraction(width, height))
    if inner.shape[axes[0]] < height or inner.shape[axes[1]] < width:
        return inner  # enlarged, it would be blurred as no image of the training was
    return resized(inner[None], (height, width))[0]


def _as_bytes(name: str, image: np.ndarray) -> np.ndarray:
    low, high = image.min(), image.max()
    top = 1 if high < 2 and ((image % 1).any() or low < 0) else 255
    if low < -OVERSHOOT * top or high > (1 + OVERSHOOT) * top:
        raise InputError(
            f"'{name}' ranges from {low:g} to {high:g}. Send bytes, or floats from 0 to 1."
        )
    return np.rint(image.clip(0, top) * (255 / top)).astype(np.uint8)


def _without_bars(image: np.ndarray, axes: tuple[int, int], ratio: Fraction) -> np.ndarray:
    """Undoes openpi's `resize_with_pad`, if what it padded had this ratio of width to height."""
    height, width = (image.shape[axis] for axis in axes)
    axis, size = (axes[0], width / ratio) if width < height * ratio else (axes[1], height * ratio)
    start = (image.shape[axis] - int(size)) // 2
    before, inner, after = np.split(image, [start, start + int(size)], axis)
    return image if before.any() or after.any() else inner
