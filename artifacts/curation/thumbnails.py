"""Small grey images of a camera, from as many of its frames as can be read in some seconds."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...rl_core.base.schema import Part

SIDE = 24
MAX_PIXELS = 6e8  # of all the cameras together: 2,000 frames of 640×480
MAX_FRAMES = 50_000
MIN_FRAMES = 6  # of an episode, whatever that costs
BLOCK_BYTES = 2**23
COMPONENTS = 24


class Thumbnails(NamedTuple):
    rows: np.ndarray  # [N] of the episode, with its first and last
    images: np.ndarray  # [N, pixels]


def is_camera(part: Part) -> bool:
    is_large = len(part.shape) >= 2 and sorted(part.shape)[-2] >= 32
    return part.kind in ("rgb", "depth") or is_large


def sampling_stride(cameras: Sequence[Part], lengths: np.ndarray) -> int:
    pixels, steps = sum(math.prod(sorted(part.shape)[-2:]) for part in cameras), lengths.sum()
    return max(1, math.ceil(steps * max(pixels / MAX_PIXELS, len(cameras) / MAX_FRAMES)))


def thumbnails(frames: Any, stride: int) -> Thumbnails:
    count = max(MIN_FRAMES, math.ceil((len(frames) - 1) / stride) + 1)
    rows = np.unique(np.linspace(0, len(frames) - 1, count).round().astype(int))
    blocks = np.array_split(rows, math.ceil(len(rows) * math.prod(frames.shape[1:]) / BLOCK_BYTES))
    small = [_shrink(np.stack([frames[row] for row in b.tolist()])) for b in blocks if len(b)]
    return Thumbnails(rows, np.concatenate(small))


def principal_components(episodes: Sequence[Thumbnails]) -> list[np.ndarray]:  # each [rows, K]
    """Interpolated between the frames that were read."""
    stride = math.ceil(sum(len(each.rows) for each in episodes) / 4000)
    sample = np.concatenate([each.images[::stride] for each in episodes], dtype=np.float64)
    mean = sample.mean(0)
    variances, axes = np.linalg.eigh((sample - mean).T @ (sample - mean))
    axes = axes[:, variances >= 1e-4 * variances[-1]][:, -COMPONENTS:]
    return [
        np.array(
            [np.interp(np.arange(rows[-1] + 1), rows, c) for c in ((images - mean) @ axes).T],
            np.float32,
        ).T
        for rows, images in episodes
    ]


def _shrink(frames: np.ndarray) -> np.ndarray:  # [N, ...] -> [N, pixels]
    """The two longest axes are the height and the width. Any others are channels or a stack."""
    *channels, one, other = (np.argsort(frames.shape[1:], kind="stable") + 1).tolist()
    for axis in sorted((one, other)):
        size = math.ceil(frames.shape[axis] / SIDE)
        whole = np.moveaxis(frames, axis, 0)[: frames.shape[axis] // size * size]
        means = whole.reshape(-1, size, *whole.shape[1:]).mean(1, dtype=np.float32)
        frames = np.moveaxis(means, 0, axis)
    return frames.mean(tuple(channels)).reshape(len(frames), -1)
