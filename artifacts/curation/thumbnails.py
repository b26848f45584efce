"""Small grey images of a camera, from as many of its frames as can be read in some seconds."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from ...rl_core.base.schema import Part
from ..datasets.frames import Frames

SIDE = 24
MAX_PIXELS = 3e8  # of all the cameras together: 1,000 frames of 640×480
MAX_FRAMES = 50_000
MIN_FRAMES = 4  # of an episode, whatever that costs
MIN_FREEZE = 10  # steps
BLOCK_BYTES = 2**23
COMPONENTS = 24


class Thumbnails(NamedTuple):
    rows: np.ndarray  # [N] of the episode
    images: np.ndarray  # [N, pixels]
    keypoints: np.ndarray  # [N, 6] or [N, 0]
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
    grey = np.concatenate([block.mean(1).reshape(len(block), -1) for block in small])
    return Thumbnails(rows, grey, np.concatenate([_keypoints(b) for b in small]), len(frames))


def image_features(episodes: Sequence[Thumbnails]) -> list[np.ndarray]:  # each [rows, K]
    """Keypoints and principal components, interpolated between the frames that were read."""
    stride = math.ceil(sum(len(each.rows) for each in episodes) / 4000)
    sample = np.concatenate([each.images[::stride] for each in episodes], dtype=np.float64)
    mean = sample.mean(0)
    variances, axes = np.linalg.eigh((sample - mean).T @ (sample - mean))
    axes = axes[:, variances >= 1e-4 * variances[-1]][:, -COMPONENTS:]
    features = []
    for rows, images, keypoints, length in episodes:
        known = np.hstack([keypoints, (images - mean) @ axes])
        columns = [np.interp(np.arange(length), rows, column) for column in known.T]
        features.append(np.array(columns, np.float32).T)
    return features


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
    first, last = runs[np.argmax(moves)]
    return np.linspace(first, last, 8).astype(int)  # its ends may be live frames


def _shrink(frames: np.ndarray) -> np.ndarray:  # [N, ...] -> [N, channels, height, width]
    """The two longest axes are the height and the width. Any others are channels or a stack."""
    sides = sorted((np.argsort(frames.shape[1:], kind="stable")[-2:] + 1).tolist())
    for axis in sides:
        size = math.ceil(frames.shape[axis] / SIDE)
        whole = np.moveaxis(frames, axis, 0)[: frames.shape[axis] // size * size]
        means = whole.reshape(-1, size, *whole.shape[1:]).mean(1, dtype=np.float32)
        frames = np.moveaxis(means, 0, axis)
    frames = np.moveaxis(frames, sides, (-2, -1))
    return frames.reshape(len(frames), -1, *frames.shape[-2:])


def _keypoints(images: np.ndarray) -> np.ndarray:  # [N, channels, height, width] -> [N, 6]
    """Where the reddest, greenest and bluest things are. Principal components are poor at the
    place of something small."""
    if images.shape[1] != 3:
        return np.zeros((len(images), 0), np.float32)
    colours = images - images.mean(1, keepdims=True)
    weights = (colours - colours.mean((2, 3), keepdims=True)).clip(0) ** 3 + 1e-3
    weights /= weights.sum((2, 3), keepdims=True)
    profiles = weights.sum(2), weights.sum(3)
    return np.hstack([profile @ np.arange(profile.shape[-1]) for profile in profiles])
