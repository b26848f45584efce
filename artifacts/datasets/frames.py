"""An episode's images that stay encoded until they are asked for."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from .clip import Clip, Encoding
from .stills import decode_stills, image_file, resized, sides
from .video import TICKS, VideoEncoder, decode_video, remux, stream_format

JPEG_QUALITY = 92
BROWSER_CODECS, BROWSER_FORMATS = ("h264", "av1", "vp9"), ("yuv420p", "yuvj420p")


@dataclass(frozen=True, eq=False)
class Frames:
    """Reads like an array [T, ...]. An integer gives an image, and a slice or an array of rows
    gives Frames again. Iterating or `np.asarray` decodes each frame once.
    """

    clip: Clip
    packets: np.ndarray  # [T] each row's place in the clip
    row_shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of_jpegs(cls, files: Sequence[bytes], shape: tuple[int, ...]) -> Self:
        """From what `jpeg` gave for RGB images of this shape."""
        encoding, count = Encoding("image", shape), len(files)
        clip = Clip.of_images(encoding, count, files.__getitem__, 0, "the camera")
        return cls(clip, np.arange(count), shape, np.dtype(np.uint8))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.row_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """Once it is decoded."""
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.packets)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, tuple):  # as in `frames[:, 10:20]`
            images = np.asarray(self[rows[0]])
            return images[rows[1:] if images.ndim < self.ndim else (slice(None), *rows[1:])]
        chosen = replace(self, packets=np.atleast_1d(self.packets[rows]))
        return np.asarray(chosen)[0] if isinstance(rows, int | np.integer) else chosen

    def __iter__(self) -> Iterator[np.ndarray]:
        encoding = self.clip.encoding
        decode = decode_video if encoding.is_video else decode_stills
        for image in decode(self.clip, self.packets) if len(self) else ():
            image = image.astype(self.dtype, copy=False)
            if encoding.bgr:
                image = image[..., ::-1]
            if encoding.resize:
                image = resized(image[None], encoding.resize)
            yield image.reshape(self.row_shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = np.empty(self.shape, dtype or self.dtype)
        for row, image in enumerate(self):
            values[row] = image
        return values

    def blocks(self) -> Iterator[np.ndarray]:
        return (image[None] for image in self)

    def resized(self, size: tuple[int, int]) -> "Frames":
        shape = list(self.row_shape)
        for axis, side in zip(sides(self.row_shape), size, strict=True):
            shape[axis] = side
        encoding = self.clip.encoding
        encoding = replace(encoding, resize=None if size == encoding.shape[:2] else size)
        return replace(self, clip=replace(self.clip, encoding=encoding), row_shape=tuple(shape))

    @cached_property
    def digest(self) -> str:
        """Of the packets that it needs. It is the same in whichever dataset they are stored."""
        clip, packets = self.clip.cut(self.packets)
        return hashlib.sha256(clip.digest().encode() + packets.astype("<i8").tobytes()).hexdigest()

    @property
    def keyframes(self) -> np.ndarray:
        """The rows that decode without any other."""
        return np.flatnonzero(self.clip.is_key[self.packets])

    def sample(self, count: int) -> np.ndarray:
        """Up to so many images that are cheap to decode, spread over the rows."""
        rows = self.keyframes if len(self.keyframes) else np.zeros(1, int)
        return np.asarray(self[rows[np.unique(np.linspace(0, len(rows) - 1, count).astype(int))]])

    @property
    def is_plain_video(self) -> bool:
        """Whether an MP4 file of its packets shows just these images, at a constant frame rate.

        Some decoders, such as LeRobot's default, find a frame by the file's average rate.
        """
        encoding, strides = self.clip.encoding, set(np.diff(self.clip.ranks[self.packets]).tolist())
        is_even = len(strides) <= 1 and all(0 < stride < TICKS for stride in strides)
        return encoding.is_video and is_even and not (encoding.resize or encoding.depths)

    def mp4(self, rate: float) -> tuple[bytes, float]:
        """Of plain video, with no new encoding. Row i is shown at `offset + i / rate` seconds."""
        return remux(*self.clip.cut(self.packets), rate)


def jpeg(image: np.ndarray) -> bytes:
    """For a real camera's RGB frame, which takes 10 to 20 times as much room without loss."""
    return image_file(image, "JPEG", quality=JPEG_QUALITY)


def browser_mp4(images: Frames | np.ndarray, rate: float) -> tuple[bytes, float]:
    """As `Frames.mp4`, for any images that VideoEncoder takes. It encodes only if it must."""
    if isinstance(images, Frames) and images.is_plain_video:
        mp4, offset = images.mp4(rate)
        found = stream_format(mp4)
        if found["codec"] in BROWSER_CODECS and found["pix_fmt"] in BROWSER_FORMATS:
            return mp4, offset
    encoder = VideoEncoder(rate)
    for image in images:
        encoder.add(image)
    return encoder.finish(), 0.0
