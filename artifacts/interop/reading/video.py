"""An episode's frames in an MP4 file. Their packets are read, and are not decoded."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ....rl_core.base.errors import InputError
from ...datasets.clip import Clip, reader_of
from ...datasets.frames import Frames
from ...datasets.video import encoding_of, looks_whole, pyav
from ...datasets.wording import damage
from .limits import check_shape

MAX_OFFSET = 1.1  # in frames, between a row's time and its image's
MAX_UNUSED = 5  # frames before an episode's first row and after its last, that pass in silence
# A camera with no more pixels than this in all its episodes is decoded once, in a few seconds, to
# find any damage. That is 1,700 frames of 640×480.
MAX_CHECKED_PIXELS = 2**29


def video_frames(
    path: Path,
    name: str,  # in a message
    episode: int,
    times: np.ndarray,  # [T] of the rows, in seconds from the start of `span`
    span: tuple[float, float],  # the seconds of the file that hold the episode
    depths: np.ndarray | None,  # [4096] what each 12-bit code stands for, in a depth video
    warn: Callable[[str], None],
) -> Frames:
    """[T, height, width, 3] bytes, or [T, height, width, 1] depths."""
    (start, stop), av = span, pyav()
    try:
        # Another container, such as a playlist, could name other files.
        with path.open("rb") as file, av.open(file, "r", "mp4") as container:
            video: Any = container.streams.video[0]
            check_shape(name, (len(times), video.height, video.width, 3))
            tick, period = float(video.time_base), 1 / float(video.average_rate or 30)
            origin, bits = (video.start_time or 0) * tick, video.format.components[0].bits
            if bits == 8:  # even if it is marked as depth: it then shows colours, with no scale
                depths = None
            encoding, duration = encoding_of(video, depths), (video.duration or np.inf) * tick
            packets = _packets(container, origin + max(0, start - period), origin + stop)
    except PermissionError:
        raise
    except (av.FFmpegError, OSError, IndexError, AttributeError) as error:  # or it has no stream
        raise damage(episode, None, f"{name} {_fault(path)}") from error
    if start >= duration:
        what = f"its metadata starts it at {start:.1f} s of {name}, which lasts {duration:.1f} s"
        raise damage(episode, None, what)
    if depths is not None and bits != 12:
        raise InputError(f"{name} has {bits} bits, and LeRobot defines depth only for 12.")

    stamps = np.array([packet.pts for packet in packets], np.int64)
    is_key = np.array([packet.is_keyframe for packet in packets], bool)
    seconds = stamps * tick - origin - start
    shown = np.flatnonzero((seconds + period / 2 >= 0) & (seconds + period / 2 < stop - start))
    shown = shown[np.argsort(stamps[shown], kind="stable")]
    if len(shown) < len(times):
        raise damage(episode, None, f"it has {len(times)} rows, and {name} {len(shown)} images")
    if len(shown) > len(times):
        seconds = seconds[shown]
        if times[-1] > seconds[-1] + period / 2:  # the rows' clock ran before the camera did
            times = times - times[0]
        nearest = np.searchsorted((seconds[:-1] + seconds[1:]) / 2, times)
        for step in np.flatnonzero(np.abs(seconds[nearest] - times) > MAX_OFFSET * period):
            raise damage(episode, int(step), f"{name} has no image at {times[step]:.2f} s")
        if (unused := nearest[0] + len(shown) - 1 - nearest[-1]) > MAX_UNUSED:
            warn(
                f"episode {episode} leaves {unused:,} of its {len(shown):,} images in {name} "
                "unused. Check that the video is of the same take, and at its stated rate."
            )
        shown = shown[nearest]
    if not (is_key & (stamps <= stamps[shown].min())).any():
        raise damage(episode, None, f"{name} has no keyframe before its first image")

    clip = Clip(encoding, stamps, is_key, reader_of(list(map(bytes, packets))), episode, name)
    dtype = np.dtype(np.uint8) if depths is None else depths.dtype
    return Frames(*clip.cut(shown), encoding.shape, dtype)


def check_video(frames: Frames, total_frames: int) -> None:
    """Raises if it is damaged, as far as can be seen without decoding much."""
    height, width, _ = frames.row_shape
    # A video that looks damaged may not be, so the decoder has the last word.
    if total_frames * height * width <= MAX_CHECKED_PIXELS or not looks_whole(frames.clip):
        for _ in frames:
            pass


def _fault(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(100)
    if head.startswith(b"version https://git-lfs"):
        return "is only a Git LFS pointer. Run `git lfs pull`"
    return "is cut short or damaged" if head else "is empty"


def _packets(container: Any, start: float, stop: float) -> list[Any]:
    """From a keyframe that is shown no later than `start`, up to where the file is cut short."""
    video = container.streams.video[0]
    wanted = before = int(start / video.time_base)
    while True:
        container.seek(before, stream=video)
        packets = []
        for packet in container.demux(video):
            if packet.pts is None or packet.is_corrupt or packet.dts * video.time_base > stop:
                break
            packets.append(packet)
        # A seek may land on an open GOP's keyframe that is decoded earlier, but shown later.
        if not packets or packets[0].pts <= wanted or packets[0].dts > before:
            return packets
        before = packets[0].dts - 1
