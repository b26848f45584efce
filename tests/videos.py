"""LeRobot sets with real video in them, in which every frame differs."""

import json
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

CAMERA = "observation.images.top"
FPS = 10
B_FRAMES = ("libx264", {"x264-params": "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"})
OPEN_GOP = ("libx264", {"x264-params": B_FRAMES[1]["x264-params"] + ":open-gop=1"})
FULL_RANGE = ("libx264", {"color_range": "pc", "colorspace": "bt709"})
ONE_KEYFRAME = ("libx264", {"x264-params": "keyint=1000:scenecut=0"})
AV1 = ("libsvtav1", {"g": "8", "preset": "12", "svtav1-params": "lp=1"})


def scene(count, size=(64, 64), seed=0):
    """A texture that slides by, under a bar whose length is the frame's number."""
    height, width = size
    cells = np.random.default_rng(seed).integers(0, 256, (height // 4 + 1, width + count, 3), "u1")
    texture = cells.repeat(4, 0).repeat(4, 1)
    for step in range(count):
        image = texture[:height, step : step + width].copy()
        image[:4, : step % width] = 255
        yield image


def write_video(path, images, codec=B_FRAMES, rate=FPS):
    # As root, SVT-AV1 gives its caller's thread real-time priority, which starves other tests.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_encode, path, images, codec, rate).result()


def _encode(path, images, codec, rate):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec[0], rate, codec[1])
        for index, image in enumerate(images):
            if not index:
                stream.height, stream.width = image.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        container.mux(stream.encode())


def frames_of(path):
    with av.open(path) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def video_set(path, codec=B_FRAMES, lengths=(11, 18, 14), size=(64, 64), rate=FPS, seed=0):
    """v3, with all its episodes in one video. Gives each one's images, as PyAV decodes them."""
    starts = np.cumsum([0, *lengths])
    write_video(path / "top.mp4", scene(starts[-1] * rate // FPS, size, seed), codec, rate)
    listing, rows = [], []
    for episode, length in enumerate(lengths):
        span = {"from_timestamp": starts[episode] / FPS, "to_timestamp": starts[episode + 1] / FPS}
        listing.append({f"videos/{CAMERA}/{name}": time for name, time in span.items()})
        listing[-1] |= {"episode_index": episode, "length": length}
        for step in range(length):
            action = [np.sin(0.3 * step + episode + seed), 0.1 * step]
            rows.append({"episode_index": episode, "timestamp": step / FPS, "action": action})
            rows[-1]["observation.state"] = [0.1 * step, episode]
    for name, table in (("data/chunk-000", rows), ("meta/episodes/chunk-000", listing)):
        (path / name).mkdir(parents=True)
        pq.write_table(pa.Table.from_pylist(table), path / name / "file-000.parquet")
    info = {"codebase_version": "v3.0", "fps": FPS, "features": {CAMERA: {"dtype": "video"}}}
    info |= {"total_episodes": len(lengths), "total_frames": len(rows), "video_path": "top.mp4"}
    (path / "meta/info.json").write_text(json.dumps(info))
    images = frames_of(path / "top.mp4")
    return np.split(images[np.arange(starts[-1]) * rate // FPS], starts[1:-1])


def spoil(file, start=0.45, stop=0.55, filler=b"\0"):
    """Overwrite this stretch of a file."""
    data = bytearray(file.read_bytes())
    first, last = int(start * len(data)), int(stop * len(data))
    data[first:last] = filler * (last - first)
    file.write_bytes(data)
