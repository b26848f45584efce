"""Single images: JPEG, PNG and TIFF files, and their resizing on import."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image

from .clip import Clip

MAX_CHANNELS = 4


@contextmanager
def opened(data: bytes, clip: Clip, step: int) -> Iterator[Image.Image]:
    try:
        yield Image.open(io.BytesIO(data), formats=["JPEG", "PNG", "TIFF"])
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise clip.damage(step, "has a damaged image") from error


def pixels(image: Image.Image, as_rgb: bool) -> np.ndarray:
    """One that is deeper than a byte has one channel."""
    if image.mode.startswith(("I", "F")):
        depth = np.asarray(image)
        return depth.astype(depth.dtype.newbyteorder("="))[:, :, None]
    return np.asarray(image.convert("RGB") if as_rgb else image)


def decode_stills(clip: Clip, packets: np.ndarray) -> Iterator[np.ndarray]:
    shape = clip.encoding.shape
    for run in np.split(packets, np.flatnonzero(np.diff(packets) != 1) + 1):
        for step, data in enumerate(clip.packets(int(run[0]), int(run[-1]) + 1), run[0]):
            with opened(data, clip, step) as image:
                values = pixels(image, as_rgb=shape[2:] == (3,))
            if values.shape != shape:
                raise clip.damage(step, f"has an image of shape {values.shape}, not {shape}")
            yield values


def check_stills(clip: Clip) -> None:
    """Reads each file through, at a fraction of the cost of decoding it."""
    for step, data in enumerate(clip.packets()):
        with opened(data, clip, step) as image:
            if (sides := image.size[::-1]) != clip.encoding.shape[:2]:
                raise clip.damage(step, f"has an image of {sides}, not {clip.encoding.shape[:2]}")
            if image.format == "PNG":
                image.verify()  # its checksums
            else:
                image.draft("L", (1, 1))
                image.load()


def image_file(image: np.ndarray, format: str, **options: int) -> bytes:
    values = np.ascontiguousarray(image[..., 0] if image.shape[2:] == (1,) else image)
    Image.fromarray(values).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def sides(shape: tuple[int, ...]) -> tuple[int, int]:
    """The axes of an image's height and width, counted from the end."""
    return (-3, -2) if len(shape) > 2 and shape[-1] <= MAX_CHANNELS else (-2, -1)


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
