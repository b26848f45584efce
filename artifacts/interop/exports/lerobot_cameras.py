"""How a camera is written for LeRobot. What is already encoded is copied, wherever it can be."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...datasets.frames import Frames
from ...datasets.stills import image_file
from ...datasets.video import VideoEncoder

KEYFRAME_INTERVAL = 2  # as LeRobot's own, since training reads at random
SAMPLED_IMAGES = 8  # of an encoded episode, for the statistics


def is_video(episodes: Sequence[Any], shape: tuple[int, ...]) -> bool:
    """Whether an RGB camera, with these episodes' images, becomes videos and not image files."""
    if any(_was_video(images) for images in episodes):
        return True
    even_sides = not any(side % 2 for side in shape if side != 3)  # as H.264 needs
    return even_sides and not all(map(_has_plain_files, episodes))


def notes(episodes: Sequence[Any]) -> Iterator[str]:
    """What a user would not expect of a camera that becomes videos."""
    if any(isinstance(images, Frames) and not images.is_plain_video for images in episodes):
        yield "cannot be copied as it is, so it is encoded anew: without loss, and much larger."
    codecs = {e.clip.encoding.codec if _was_video(e) else "h264" for e in episodes}
    if len(codecs) > 1:
        yield (
            f"keeps its codecs, {' and '.join(sorted(codecs))}. LeRobot's loader reads that, but "
            "its merging tool does not."
        )


def video_file(images: Frames | np.ndarray, fps: float) -> tuple[bytes, float]:
    """An MP4 file, and the time of the first step in it. What was encoded loses no more."""
    if isinstance(images, Frames) and images.is_plain_video:
        return images.mp4(fps)
    lossless = isinstance(images, Frames) or any(side % 2 for side in images.shape[1:3])
    encoder = VideoEncoder(fps, lossless, KEYFRAME_INTERVAL)
    for image in images:
        encoder.add(image)
    return encoder.finish(), 0.0


def image_files(images: Frames | np.ndarray) -> list[bytes]:
    """PNG holds bytes and 16-bit depth, and TIFF holds floats."""
    if isinstance(images, Frames) and _has_plain_files(images):
        return [images.clip.read(packet, packet + 1)[0] for packet in images.packets.tolist()]
    return [image_file(image, "TIFF" if images.dtype.kind == "f" else "PNG") for image in images]


def sampled_pixels(images: Frames | np.ndarray, seed: int) -> np.ndarray:  # [1000, channels]
    if isinstance(images, Frames) and len(images) > SAMPLED_IMAGES:
        images = images.sample(SAMPLED_IMAGES)
    pixels = np.asarray(images).reshape(-1, images.shape[-1])
    return pixels[np.random.default_rng(seed).integers(len(pixels), size=1000)]


def _was_video(images: Any) -> bool:
    return isinstance(images, Frames) and images.clip.encoding.is_video


def _has_plain_files(images: Any) -> bool:
    if not isinstance(images, Frames):
        return False
    encoding = images.clip.encoding
    return not (encoding.is_video or encoding.bgr or encoding.resize)
