"""Find a source's images, and turn those that were stored as floats into bytes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from ....rl_core.base.schema import Part
from ...datasets.clip import Clip, Encoding
from ...datasets.frames import Frames
from ...datasets.stills import check_stills, opened, pixels, sides
from .limits import check_shape

MIN_COLOUR_SIDE, MIN_GREY_SIDE = 8, 32  # anything smaller is more likely a table of numbers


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


def still_frames(
    name: str, episode: int, count: int, encoded: Callable[[int], bytes], keep_grey: bool = False
) -> Frames:
    """Rows of JPEG, PNG or TIFF bytes, as RGB, or as one channel if that is deeper than a byte."""
    clip = Clip.of_images(Encoding("image", ()), count, encoded, episode, name)
    with opened(encoded(0), clip, 0) as image:
        check_shape(name, (count, image.height, image.width, 3))
        first = pixels(image, as_rgb=not keep_grey)
    clip = replace(clip, encoding=Encoding("image", first.shape))
    check_stills(clip)
    return Frames(clip, np.arange(count), first.shape, first.dtype)
