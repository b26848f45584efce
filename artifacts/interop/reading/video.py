"""The frames of an MP4 file at given times, decoded as they are needed."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ....rl_core.base.errors import DamagedError, missing_extra
from ...datasets.stream import Stream
from .limits import check_shape

MAX_OFFSET = 1.1  # in frames, between a row's time and its picture's


def frames_at(path: Path, times: np.ndarray, start: float, stop: float | None) -> Stream:
    """`times` are in seconds from `start`, where the episode begins in the file."""
    try:
        import av
    except ImportError:
        raise missing_extra("Reading video", "video") from None

    # Another container, such as a playlist, could name other files.
    with path.open("rb") as file, av.open(file, "r", "mp4") as container:
        video = container.streams.video[0]
        shape, tick = (len(times), video.height, video.width, 3), float(video.time_base or 0)
        period, origin = 1 / float(video.average_rate or 30), (video.start_time or 0) * tick
        length = stop - start if stop else (video.duration or np.inf) * tick
    check_shape(path.name, shape)
    if times[-1] > length - period / 2:  # the rows' clock ran before the camera did
        times = times - times[0]
    wanted = origin + start + times

    def blocks() -> Iterator[np.ndarray]:
        with path.open("rb") as file, av.open(file, "r", "mp4") as container:
            video = container.streams.video[0]
            container.seek(int(max(0, wanted[0] - period) / tick), stream=video)
            frames = container.decode(video)
            now, following = next(frames, None), next(frames, None)
            for time in wanted:
                while now and following and following.time - time < time - now.time:
                    now, following = following, next(frames, None)
                if now is None or abs(now.time - time) > MAX_OFFSET * period:
                    raise DamagedError(f"{path.name} has no frame at {time - origin:.2f} s.")
                yield now.to_ndarray(format="rgb24")[None]

    return Stream(shape, np.dtype(np.uint8), blocks)
