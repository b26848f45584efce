"""Decode a clip of video, put it in an MP4 file as it is, and encode a new one."""

import io
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from ...rl_core.base.errors import missing_extra
from .clip import Clip, Encoding

TICKS = 120  # of an MP4's clock, in one step
BITEXACT = {"fflags": "+bitexact"}  # leaves the library's version out of the file
H264 = {"crf": "18", "bf": "0", "preset": "veryfast"}


def pyav() -> Any:
    try:
        import av
    except ImportError:
        raise missing_extra("Video", "video") from None
    return av


def header_of(stream: Any) -> bytes:
    """The parameters of a stream that is being read, as a fragmented MP4 with no fragments."""
    options = {"movflags": "empty_moov+frag_custom", "write_btrt": "0"} | BITEXACT
    with pyav().open(file := io.BytesIO(), "w", "mp4", options) as container:
        container.add_stream_from_template(stream, opaque=True).time_base = Fraction(1, TICKS)
        container.start_encoding()
    return file.getvalue()


def decode_video(clip: Clip, packets: np.ndarray) -> Iterator[np.ndarray]:
    """These packets' images, in the given order. Each run of them is decoded in one pass."""
    av, starts, ranks = pyav(), clip.keyframes_of(packets), clip.ranks
    seeks = (np.diff(ranks[packets]) <= 0) | (starts[1:] > packets[:-1] + 1)
    converter, depths, step = av.video.reformatter.VideoReformatter(), clip.encoding.depths, 0
    with _open_header(clip) as container:
        decoder = container.streams.video[0].codec_context
        decoder.options = {"strict": "1"}  # or H.264 guesses how far frames are reordered
        decoder.thread_type = "NONE"  # in threads, it does not say that a frame is corrupt
        try:
            for run in np.split(np.arange(len(packets)), np.flatnonzero(seeks) + 1):
                first = int(starts[run[0]])
                for frame in _frames(decoder, clip, first, int(packets[run].max()) + 1):
                    is_broken = frame.is_corrupt and frame.pts >= ranks[first]
                    if is_broken or (frame.height, frame.width) != clip.encoding.shape[:2]:
                        break
                    if step <= run[-1] and frame.pts == ranks[packets[step]]:
                        if depths:
                            yield np.array(depths)[_depth_codes(frame)]
                        else:
                            yield converter.reformat(frame, format="rgb24").to_ndarray()
                        step += 1
                if step <= run[-1]:
                    break
        except av.FFmpegError as error:
            raise clip.damage(None, "is damaged, and cannot be decoded") from error
    if step < len(packets):
        raise clip.damage(None, "is damaged, and cannot be decoded")


def looks_whole(clip: Clip) -> bool:
    """By each packet's headers, and by the zeros that a failed copy leaves. It decodes nothing."""
    av = pyav()
    if any(bytes(min(len(packet), 256)) in packet for packet in clip.packets()):
        return False
    if (name := f"{clip.encoding.codec}_metadata") not in av.bitstream.bitstream_filters_available:
        return True
    with _open_header(clip) as container:
        try:
            parser = av.bitstream.BitStreamFilterContext(name, container.streams.video[0])
            for packet in _packets(clip, 0, len(clip)):
                parser.filter(packet)
        except av.FFmpegError:
            return False
    return True


def stream_format(mp4: bytes) -> dict[str, str]:
    with pyav().open(io.BytesIO(mp4), "r", "mp4") as container:
        context = container.streams.video[0].codec_context
        return {"codec": context.codec.canonical_name, "pix_fmt": context.pix_fmt}


def remux(clip: Clip, packets: np.ndarray, rate: float) -> tuple[bytes, float]:
    """An MP4 file of the clip, and an `offset`: it shows `packets[i]` at `offset + i / rate`.

    The packets must be in display order. Frames that lie between them are spaced evenly.
    """
    shown, steps = clip.ranks[packets], np.arange(len(packets))
    spacing = steps[-1] / (shown[-1] - shown[0]) if len(packets) > 1 else 1
    beyond = clip.ranks - clip.ranks.clip(shown[0], shown[-1])
    times = np.rint(TICKS * (np.interp(clip.ranks, shown, steps) + spacing * beyond)).astype(int)
    times, offset = times - times[0], -times[0] / TICKS / rate
    in_order = np.sort(times)
    decoding_times = in_order - (in_order - times).max()
    tick = 1 / (TICKS * Fraction(rate).limit_denominator(1001))
    with (
        _open_header(clip) as header,
        pyav().open(file := io.BytesIO(), "w", "mp4", BITEXACT) as container,
    ):
        template = header.streams.video[0]
        stream = container.add_stream_from_template(template, opaque=True)
        stream.time_base = tick
        if clip.encoding.codec == "vp9":  # whose pixel format FFmpeg reads only from a frame
            stream.pix_fmt = next(_frames(template.codec_context, clip, 0, 1)).format.name
        for index, packet in enumerate(_packets(clip, 0, len(clip))):
            packet.pts, packet.dts = int(times[index]), int(decoding_times[index])
            packet.stream, packet.time_base, packet.duration = stream, tick, round(TICKS * spacing)
            container.mux(packet)
    return file.getvalue(), float(offset)


class VideoEncoder:
    """Encodes images of bytes, [height, width] or [height, width, 3], as they are added.

    Browsers play the result, whose odd sides are padded to even ones; unless it is `lossless`.
    """

    def __init__(self, rate: float, lossless: bool = False, keyframe_interval: int = 10) -> None:
        self._file, self._lossless, self._count = io.BytesIO(), lossless, 0
        self._container = pyav().open(self._file, "w", "mp4", BITEXACT)
        codec = "libx264rgb" if lossless else "libx264"
        options = H264 | {"g": str(keyframe_interval)} | ({"crf": "0"} if lossless else {})
        fraction = Fraction(rate).limit_denominator(1001)
        self._stream = self._container.add_stream(codec, fraction, options)
        self._stream.pix_fmt = "rgb24" if lossless else "yuv420p"

    def add(self, image: np.ndarray) -> None:
        image = np.broadcast_to(np.atleast_3d(image), (*image.shape[:2], 3))
        if not self._lossless:
            padding = np.array([(0, len(image) % 2), (0, image.shape[1] % 2), (0, 0)])
            image = np.pad(image, padding, "edge")
        if not self._count:
            self._stream.height, self._stream.width = image.shape[:2]
        frame = pyav().VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
        frame.pts, self._count = self._count, self._count + 1
        self._container.mux(self._stream.encode(frame))

    def finish(self) -> bytes:
        """The MP4 file."""
        self._container.mux(self._stream.encode())
        self._container.close()
        return self._file.getvalue()


def encoding_of(stream: Any, depths: np.ndarray | None) -> Encoding:
    shape = (stream.height, stream.width, 3 if depths is None else 1)
    levels = () if depths is None else tuple(depths.tolist())
    return Encoding(stream.codec_context.codec.canonical_name, shape, header_of(stream), levels)


def _open_header(clip: Clip) -> Any:
    # Another container, such as a playlist, could name other files.
    return pyav().open(io.BytesIO(clip.encoding.header), "r", "mp4")


def _packets(clip: Clip, start: int, stop: int) -> Iterator[Any]:
    av = pyav()
    for index, data in enumerate(clip.packets(start, stop), start):
        packet = av.Packet(len(data))  # with the padding that decoders read into
        packet.update(data)
        packet.pts, packet.is_keyframe = int(clip.ranks[index]), bool(clip.is_key[index])
        yield packet


def _frames(decoder: Any, clip: Clip, start: int, stop: int) -> Iterator[Any]:
    for packet in _packets(clip, start, stop):
        yield from decoder.decode(packet)
    yield from decoder.decode(None)
    decoder.flush_buffers()


def _depth_codes(frame: Any) -> np.ndarray:
    """The first plane as it is stored. Converting the frame could rescale it."""
    return np.frombuffer(frame.planes[0], "<u2").reshape(frame.height, -1)[:, : frame.width, None]
