"""Write LeRobot's v3 layout, without LeRobot."""

import io
import json
from collections import defaultdict
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from ....rl_core.base.errors import missing_extra

DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FILES_PER_CHUNK, FILE_MB = 1000, 100
QUANTILES = (1, 10, 50, 90, 99)
CODEC = {"crf": "18", "g": "2"}  # a key frame every other frame, as training reads at random


class Writer:
    """Episodes share a Parquet file until it is full. Each has its own video files.

    `features` holds what is known of each beside its type and shape. Cameras have `is_depth_map`.
    """

    def __init__(
        self, folder: Path, fps: float, lossless: bool, features: dict[str, dict[str, Any]]
    ) -> None:
        self.folder, self.fps, self.lossless, self.features = folder, fps, lossless, features
        self.cameras = [key for key in features if "is_depth_map" in features[key].get("info", {})]
        self.frames = self.files = self.held_bytes = 0
        self.tasks: dict[str, int] = {}
        self.episodes: list[dict[str, Any]] = []
        self.held: list[pa.Table] = []
        self.samples: dict[str, list[np.ndarray]] = defaultdict(list)  # each [N, last axis]

    def add(self, columns: dict[str, np.ndarray], tasks: list[str], success: bool | None) -> None:
        index, steps = len(self.episodes), np.arange(len(tasks))
        columns = columns | {
            "timestamp": (steps / self.fps).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full(len(steps), index),
            "index": self.frames + steps,
            "task_index": np.array([self.tasks.setdefault(t, len(self.tasks)) for t in tasks]),
        }
        about = {"episode_index": index, "tasks": list(dict.fromkeys(tasks)), "length": len(steps)}
        about |= _place("data/", self.files) | _place("meta/episodes/", 0)
        about |= {"dataset_from_index": self.frames, "dataset_to_index": self.frames + len(steps)}
        about["success"] = success  # ours, as `next.success` cannot be unknown for some episodes
        arrays = {}
        for key, values in columns.items():
            shape = values.shape[1:] or (1,)
            feature = self.features.setdefault(key, {"names": None})
            feature |= {"dtype": values.dtype.name, "shape": shape}
            sample = values.reshape(-1, shape[-1])
            if key in self.cameras:
                sample = sample[np.random.default_rng(index).integers(len(sample), size=1000)]
                # H.264 needs even sides, and a video would quantise depth.
                if self.lossless or values.dtype != np.uint8 or any(n % 2 for n in shape[:2]):
                    feature["dtype"] = "image"
                    arrays[key] = pa.array({"bytes": _encoded(v), "path": ""} for v in values)
                else:
                    about |= self._add_video(key, index, values)
            else:
                arrays[key] = _lists(values, shape)
            self.samples[key].append(sample)
            # LeRobot's editing tools compute a new dataset's statistics from its episodes'.
            statistics = self._statistics(key, sample, len(steps))
            about |= {f"stats/{key}/{name}": value for name, value in statistics.items()}
        self.episodes.append(about)
        self.frames += len(steps)
        self.held.append(pa.table(arrays))
        self.held_bytes += self.held[-1].nbytes
        if self.held_bytes > FILE_MB * 2**20:
            self._flush()

    def finish(self, robot_type: str | None) -> None:
        self._flush()
        listing = pa.Table.from_pylist(self.episodes)
        if listing["success"].null_count in (0, len(listing)):
            listing = listing.drop_columns("success")
        pq.write_table(listing, self._file("meta/episodes/chunk-000/file-000.parquet"))
        names = pd.Index(list(self.tasks), name="task")
        tasks = pd.DataFrame({"task_index": list(self.tasks.values())}, index=names)
        tasks.to_parquet(self._file("meta/tasks.parquet"))
        info = {
            "codebase_version": "v3.0",
            "robot_type": robot_type,
            "total_episodes": len(self.episodes),
            "total_frames": self.frames,
            "total_tasks": len(self.tasks),
            "chunks_size": FILES_PER_CHUNK,
            "data_files_size_in_mb": FILE_MB,
            "video_files_size_in_mb": 2 * FILE_MB,
            "fps": self.fps,
            "splits": {"train": f"0:{len(self.episodes)}"},
            "data_path": DATA_PATH,
            "video_path": VIDEO_PATH,
            "features": self.features,
        }
        self._file("meta/info.json").write_text(json.dumps(info, indent=4))
        statistics = {
            key: self._statistics(key, np.concatenate(samples), self.frames)
            for key, samples in self.samples.items()
        }
        self._file("meta/stats.json").write_text(json.dumps(statistics, indent=4))

    def _add_video(self, key: str, episode: int, frames: np.ndarray) -> dict[str, Any]:
        try:
            import av
        except ImportError:
            raise missing_extra("Writing video (--lossless writes none)", "video") from None

        file = self._file(VIDEO_PATH.format(video_key=key, **_place("", episode)))
        with file.open("wb") as opened, av.open(opened, "w", "mp4") as container:
            rate = Fraction(self.fps).limit_denominator(1001)
            video: Any = container.add_stream("libx264", rate, CODEC)
            codec = video.codec_context
            codec.height, codec.width, codec.pix_fmt = *frames.shape[1:3], "yuv420p"
            for frame in map(np.ascontiguousarray, frames):
                container.mux(video.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
            container.mux(video.encode())
        info = {"height": codec.height, "width": codec.width, "codec": "h264", "channels": 3}
        info |= {"pix_fmt": "yuv420p", "fps": self.fps}
        self.features[key]["dtype"] = "video"
        self.features[key]["info"] |= {f"video.{name}": value for name, value in info.items()}
        span = {"from_timestamp": 0.0, "to_timestamp": len(frames) / self.fps}
        return {f"videos/{key}/{k}": v for k, v in (_place("", episode) | span).items()}

    def _flush(self) -> None:
        if self.held:
            file = self._file(DATA_PATH.format(**_place("", self.files)))
            pq.write_table(pa.concat_tables(self.held), file)
            self.held, self.held_bytes, self.files = [], 0, self.files + 1

    def _statistics(self, key: str, sample: np.ndarray, frames: int) -> dict[str, Any]:
        """LeRobot's policies normalise by these. A camera's are [channels, 1, 1], RGB in 0 to 1."""
        values = sample.astype(np.float64)
        if key in self.cameras:
            values = values[:, :, None, None] / (255 if sample.dtype == np.uint8 else 1)
        found = {name: getattr(values, name)(axis=0) for name in ("min", "max", "mean", "std")}
        quantiles = np.percentile(values, QUANTILES, axis=0)
        found |= {f"q{q:02}": value for q, value in zip(QUANTILES, quantiles, strict=True)}
        return {name: value.tolist() for name, value in found.items()} | {"count": [frames]}

    def _file(self, name: str) -> Path:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / name


def _place(prefix: str, file: int) -> dict[str, int]:
    chunk, index = divmod(file, FILES_PER_CHUNK)
    return {f"{prefix}chunk_index": chunk, f"{prefix}file_index": index}


def _lists(values: np.ndarray, shape: tuple[int, ...]) -> pa.Array:
    """A list for each axis of a row. LeRobot stores the shape (1,) as plain numbers."""
    array = pa.array(values.reshape(-1))
    for size in () if shape == (1,) else reversed(shape):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _encoded(image: np.ndarray) -> bytes:
    """PNG holds bytes and 16-bit depth, and TIFF holds floats."""
    pixels = np.ascontiguousarray(image[..., 0] if image.shape[2] == 1 else image)
    Image.fromarray(pixels).save(file := io.BytesIO(), "TIFF" if image.dtype.kind == "f" else "PNG")
    return file.getvalue()
