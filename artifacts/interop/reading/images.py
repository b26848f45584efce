"""Decode images, turn those that were stored as floats into bytes, and resize them."""

import io
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from PIL import Image

from ....rl_core.base.schema import Part
from ...datasets.stream import Stream
from ...datasets.wording import damage
from .limits import check_shape

MAX_CHANNELS = 4
MIN_COLOUR_SIDE, MIN_GREY_SIDE = 8, 32  # anything smaller is more likely a table of numbers


def sides(shape: tuple[int, ...]) -> tuple[int, int]:
    """The axes of an image's height and width, counted from the end."""
    return (-3, -2) if len(shape) > 2 and shape[-1] <= MAX_CHANNELS else (-2, -1)


def is_image_shape(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    return dtype == np.uint8 and 2 <= len(shape) <= 4 and sorted(shape)[-2] >= MIN_COLOUR_SIDE


def is_depth(key: str, rows: Any, marked: bool = False) -> bool:
    """An image of one channel that is deeper than a byte, and is marked or named as depth."""
    shape = [size for size in rows.shape[1:] if size != 1]
    if len(shape) != 2 or rows.dtype == np.uint8:
        return False
    return marked or ("depth" in key.lower() and min(shape) >= MIN_COLOUR_SIDE)


def depth_parts(arrays: Mapping[str, Any]) -> tuple[Part, ...]:
    """For formats that record no more of an array than its name."""
    found = {key: rows for key, rows in arrays.items() if is_depth(key, rows)}
    return tuple(Part((k,), k, "depth", Box(0, 1, rows.shape[1:])) for k, rows in found.items())


def byte_scale(rows: np.ndarray, known: bool) -> float | None:
    """What turns these floats into bytes, if they are images, which an env may make `known`."""
    shape = rows.shape[1:]
    if rows.dtype.kind != "f" or not is_image_shape(shape, np.dtype(np.uint8)):
        return None
    if not (rows.min() >= 0 and rows.max() <= 255):
        return None
    scale = 255.0 if 0 < rows.max() <= 1 and (rows % 1).any() else 1.0
    colour = len(shape) > 2 and 3 in (shape[-1], shape[-3])
    if known or (colour and rows.max() * scale > 1):
        return scale
    # One channel may be depth or a map, so it must have been bytes before.
    were_bytes = np.abs(rows * scale - np.rint(rows * scale)).max() < 1e-3
    large = min(shape[axis] for axis in sides(shape)) >= MIN_GREY_SIDE
    return scale if large and were_bytes and rows.max() * scale > 1 else None


def as_bytes(rows: np.ndarray, scale: float) -> np.ndarray:
    """Values that no byte holds are left as floats, for the writer to name."""
    rounded = np.rint(rows * scale)
    return rounded.astype(np.uint8) if rounded.min() >= 0 and rounded.max() <= 255 else rounded


def resized(rows: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Bilinear, and averaged where they shrink. Depth is sampled, as an average blurs its edges."""
    axes = sides(rows.shape[1:])
    planes = np.moveaxis(rows, axes, (-2, -1))
    if planes.shape[-2:] == size:
        return rows
    if rows.dtype != np.uint8:
        for axis, new in zip(axes, size, strict=True):
            rows = rows.take((2 * np.arange(new) + 1) * rows.shape[axis] // (2 * new), axis)
        return rows
    result = np.empty((*planes.shape[:-2], *size), rows.dtype)
    for index in np.ndindex(planes.shape[:-2]):
        image = Image.fromarray(np.ascontiguousarray(planes[index]))
        result[index] = image.resize((size[1], size[0]), Image.Resampling.BILINEAR)
    return np.moveaxis(result, (-2, -1), axes)


class DecodedImages(Stream):
    """Images that a file holds encoded."""


def decode_images(
    name: str, episode: int, count: int, encoded: Callable[[int], bytes], keep_grey: bool = False
) -> DecodedImages:
    """Rows of JPEG, PNG or TIFF bytes, as RGB, or as one channel if that is deeper than a byte."""

    def decoded(row: int) -> np.ndarray:
        try:
            image = Image.open(io.BytesIO(encoded(row)), formats=["JPEG", "PNG", "TIFF"])
            check_shape(name, (count, image.height, image.width, 3))
            if image.mode.startswith(("I", "F")):
                depth = np.asarray(image)
                return depth.astype(depth.dtype.newbyteorder("="))[None, :, :, None]
            return np.asarray(image if keep_grey else image.convert("RGB"))[None]
        except (OSError, Image.DecompressionBombError) as error:
            raise damage(episode, row, f"{name} has a damaged image") from error

    first = decoded(0)
    return DecodedImages((count, *first.shape[1:]), first.dtype, lambda: map(decoded, range(count)))
