"""An episode's frames in an MP4 file, decoded as they are needed."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ....rl_core.base.errors import InputError, missing_extra
from ...datasets.stream import Stream
from ...datasets.wording import damage
from .limits import check_shape

MAX_OFFSET = 1.1  # in frames, between a row's time and its image's


def video_frames(
    path: Path,
    episode: int,
    times: np.ndarray,  # [T] of the rows, in seconds from the start of `span`
    span: tuple[float, float],  # the seconds of the file that hold the episode
    depths: np.ndarray | None,  # [4096] what each 12-bit code stands for, in a depth video
) -> Stream:
    """[T, height, width, 3] bytes, or [T, height, width, 1] depths."""
    name, (start, stop) = f"{path.parent.name}/{path.name}", span
    with _packets(path, start) as (video, packets):
        tick, period = float(video.time_base), 1 / float(video.average_rate or 30)
        origin, bits = (video.start_time or 0) * tick, video.format.components[0].bits
        stamps = []
        for packet in packets:
            if packet.pts is None or packet.dts * tick - origin > stop:
                break
            if start <= packet.pts * tick - origin + period / 2 < stop:
                stamps.append(packet.pts)
        if bits == 8:  # even if it is marked as depth: it then shows colours, with no scale
            depths = None
        shape = (len(times), video.height, video.width, 3 if depths is None else 1)
    check_shape(name, shape)
    if depths is not None and bits != 12:
        raise InputError(f"{name} has {bits} bits, and LeRobot defines depth only for 12.")
    if len(stamps) < len(times):
        raise damage(episode, None, f"it has {len(times)} rows, and {name} {len(stamps)} images")
    stamps = np.sort(stamps)
    if len(stamps) > len(times):
        seconds = stamps * tick - origin - start
        if times[-1] > seconds[-1] + period / 2:  # the rows' clock ran before the camera did
            times = times - times[0]
        nearest = np.searchsorted((seconds[:-1] + seconds[1:]) / 2, times)
        for step in np.flatnonzero(np.abs(seconds[nearest] - times) > MAX_OFFSET * period):
            raise damage(episode, int(step), f"{name} has no image at {times[step]:.2f} s")
        stamps = stamps[nearest]

    def blocks() -> Iterator[np.ndarray]:
        wanted = Counter(stamps.tolist())
        with _packets(path, start) as (_, packets):
            for frame in (frame for packet in packets for frame in packet.decode()):
                for _ in range(wanted.pop(frame.pts, 0)):
                    yield _image(frame, depths)[None]
                if not wanted:
                    return
        raise damage(episode, None, f"{len(wanted)} images of {name} cannot be decoded")

    return Stream(shape, np.dtype(np.uint8) if depths is None else depths.dtype, blocks)


@contextmanager
def _packets(path: Path, start: float) -> Iterator[tuple[Any, Iterator[Any]]]:
    """The video stream, and its packets from a key frame before `start`."""
    try:
        import av
    except ImportError:
        raise missing_extra("Reading video", "video") from None

    # Another container, such as a playlist, could name other files.
    with path.open("rb") as file, av.open(file, "r", "mp4") as container:
        video: Any = container.streams.video[0]
        before = max(0, start - 1 / float(video.average_rate or 30))
        container.seek((video.start_time or 0) + int(before / video.time_base), stream=video)
        yield video, container.demux(video)


def _image(frame: Any, depths: np.ndarray | None) -> np.ndarray:
    if depths is None:
        return frame.to_ndarray(format="rgb24")
    # The codes are the first plane as it is stored. Converting the frame could rescale them.
    codes = np.frombuffer(frame.planes[0], "<u2").reshape(frame.height, -1)
    return depths[codes[:, : frame.width, None]]
