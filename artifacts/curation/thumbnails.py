"""Small grey images of a camera, from as many of its frames as can be read in some seconds."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from ...rl_core.base.schema import Part
from ..datasets.frames import Frames

SIDE = 24
MAX_PIXELS = 6e8  # of all the cameras together: 2,000 frames of 640×480
MAX_FRAMES = 50_000
MIN_FRAMES = 6  # of an episode, whatever that costs
MIN_FREEZE = 10  # steps
BLOCK_BYTES = 2**23
COMPONENTS = 24


class Thumbnails(NamedTuple):
    rows: np.ndarray  # [N] of the episode
    images: np.ndarray  # [N, pixels]
    length: int  # of the episode, in rows


def is_camera(part: Part) -> bool:
    is_large = len(part.shape) >= 2 and sorted(part.shape)[-2] >= 32
    return part.kind in ("rgb", "depth") or is_large


def sampling_stride(cameras: Sequence[Part], lengths: np.ndarray) -> int:
    pixels, steps = sum(math.prod(sorted(part.shape)[-2:]) for part in cameras), lengths.sum()
    return max(1, math.ceil(steps * max(pixels / MAX_PIXELS, len(cameras) / MAX_FRAMES)))


def thumbnails(frames: Frames | np.ndarray, stride: int, values: np.ndarray) -> Thumbnails:
    """`values` [T, columns] show when the robot moves."""
    count = max(MIN_FRAMES, math.ceil((len(frames) - 1) / stride) + 1)
    rows = np.linspace(0, len(frames) - 1, count).round().astype(int)
    if isinstance(frames, Frames) and stride > 1:
        # Any frame but a keyframe costs all those since the last one.
        if len(keyframes := frames.keyframes) >= 3:
            rows = keyframes[np.searchsorted(keyframes, rows).clip(max=len(keyframes) - 1)]
        else:
            rows = np.array([0, len(frames) // 2, *keyframes])
        rows = np.append(rows, _likely_freeze(frames, values))
    rows = np.unique(rows)
    images, size = iter(frames[rows]), math.ceil(BLOCK_BYTES / math.prod(frames.shape[1:]))
    small = [_shrink(np.stack(list(islice(images, size)))) for _ in range(0, len(rows), size)]
    return Thumbnails(rows, np.concatenate(small), len(frames))


def principal_components(episodes: Sequence[Thumbnails]) -> list[np.ndarray]:  # each [rows, K]
    """Interpolated between the frames that were read."""
    stride = math.ceil(sum(len(each.rows) for each in episodes) / 4000)
    sample = np.concatenate([each.images[::stride] for each in episodes], dtype=np.float64)
    mean = sample.mean(0)
    variances, axes = np.linalg.eigh((sample - mean).T @ (sample - mean))
    axes = axes[:, variances >= 1e-4 * variances[-1]][:, -COMPONENTS:]
    return [
        np.array(
            [np.interp(np.arange(length), rows, c) for c in ((images - mean) @ axes).T],
            np.float32,
        ).T
        for rows, images, length in episodes
    ]


def _likely_freeze(frames: Frames, values: np.ndarray) -> np.ndarray:
    """Rows of a stretch that is worth decoding: the robot moves, and its packets are nearly
    empty, or of one size."""
    sizes = np.array([len(packet) for packet in frames.clip.packets()])[frames.packets]
    is_key = frames.clip.is_key[frames.packets]
    if is_key.all():
        empty = np.diff(sizes, append=0) == 0
    else:
        sizes -= sizes.min()  # the headers
        empty = is_key | (sizes <= 0.3 * np.quantile(sizes[~is_key], 0.75))
    runs = np.flatnonzero(np.diff(empty, prepend=False, append=False)).reshape(-1, 2) - [0, 1]
    runs = runs[runs[:, 1] - runs[:, 0] >= MIN_FREEZE]
    ranges = np.ptp(values, axis=0) + 1e-20
    moves = [np.mean(np.ptp(values[first:last], axis=0) / ranges) for first, last in runs]
    if max(moves, default=0) < 0.05:
        return np.zeros(0, int)
    return np.linspace(*runs[np.argmax(moves)], 8).astype(int)  # its ends may be live frames


def _shrink(frames: np.ndarray) -> np.ndarray:  # [N, ...] -> [N, pixels]
    """The two longest axes are the height and the width. Any others are channels or a stack."""
    *channels, one, other = (np.argsort(frames.shape[1:], kind="stable") + 1).tolist()
    for axis in sorted((one, other)):
        size = math.ceil(frames.shape[axis] / SIDE)
        whole = np.moveaxis(frames, axis, 0)[: frames.shape[axis] // size * size]
        means = whole.reshape(-1, size, *whole.shape[1:]).mean(1, dtype=np.float32)
        frames = np.moveaxis(means, 0, axis)
    return frames.mean(tuple(channels)).reshape(len(frames), -1)
