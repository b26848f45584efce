"""A camera's encoded packets: a stretch of video, or one JPEG or PNG for each frame."""

import base64
import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from ...rl_core.base.errors import DamagedError
from ..store.files import hash_json
from .wording import damage

PACKETS_AT_ONCE = 64


@dataclass(frozen=True)
class Encoding:
    """How packets become images."""

    codec: str  # a video's, such as "h264"; or "image" for JPEG, PNG and TIFF files
    shape: tuple[int, ...]  # of an image as it is decoded
    header: bytes = b""  # a video's codec parameters, as an MP4 file with no frames
    depths: tuple[float, ...] = ()  # what each code of a 12-bit depth video stands for
    bgr: bool = False  # red and blue are swapped after decoding
    resize: tuple[int, int] | None = None  # and then it is resized to this height and width

    @property
    def is_video(self) -> bool:
        return self.codec != "image"

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"header": base64.b64encode(self.header).decode()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        fields: Any = {name: tuple(v) if isinstance(v, list) else v for name, v in data.items()}
        return cls(**fields | {"header": base64.b64decode(data["header"])})


@dataclass(frozen=True, eq=False)
class Clip:
    """P packets in decoding order, one for each frame. The first is a keyframe."""

    encoding: Encoding
    times: np.ndarray  # [P] that order the frames for display, in any unit
    is_key: np.ndarray  # [P]
    read: Callable[[int, int], list[bytes]]  # the packets `start:stop`
    episode: int = 0  # with the name, for messages
    name: str = "the camera"

    @classmethod
    def of_images(
        cls, encoding: Encoding, count: int, image: Callable[[int], bytes], episode: int, name: str
    ) -> Self:
        def read(start: int, stop: int) -> list[bytes]:
            return [image(index) for index in range(start, stop)]

        return cls(encoding, np.arange(count), np.ones(count, bool), read, episode, name)

    def __len__(self) -> int:
        return len(self.times)

    def packets(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        stop = len(self) if stop is None else stop
        for first in range(start, stop, PACKETS_AT_ONCE):
            yield from self.read(first, min(first + PACKETS_AT_ONCE, stop))

    def keyframes_of(self, packets: np.ndarray) -> np.ndarray:
        """Where decoding must start for each: at the last keyframe that is not shown after it.

        In an open GOP, that is not the last one before it in decoding order.
        """
        keys = np.flatnonzero(self.is_key)
        return keys[np.searchsorted(self.times[keys], self.times[packets], "right") - 1]

    def cut(self, packets: np.ndarray) -> "tuple[Clip, np.ndarray]":
        """The least clip that decodes these packets, and their places in it."""
        first = int(self.keyframes_of(packets).min())
        # With the B-frames that are shown before the last one, so that no frame between is missing.
        stop = int(np.flatnonzero(self.times <= self.times[packets].max())[-1]) + 1

        def read(start: int, end: int) -> list[bytes]:
            return self.read(first + start, first + end)

        times, is_key = self.times[first:stop], self.is_key[first:stop]
        return Clip(self.encoding, times, is_key, read, self.episode, self.name), packets - first

    def in_memory(self) -> "Clip":
        """One that needs its source no more, and can be sent to another process."""
        return replace(self, read=reader_of(list(self.packets())))

    @cached_property
    def ranks(self) -> np.ndarray:  # [P]
        """Each packet's place in display order."""
        return self.times.argsort(kind="stable").argsort()

    def digest(self) -> str:
        digest = hashlib.sha256(hash_json([self.encoding.to_json(), self.ranks.tolist()]).encode())
        for packet in self.packets():
            digest.update(len(packet).to_bytes(8))
            digest.update(packet)
        return digest.hexdigest()

    def damage(self, step: int | None, what: str) -> DamagedError:
        return damage(self.episode, step, f"{self.name} {what}")


def reader_of(packets: list[bytes]) -> Callable[[int, int], list[bytes]]:
    return partial(_sliced, packets)


def _sliced(packets: list[bytes], start: int, stop: int) -> list[bytes]:
    return packets[start:stop]
