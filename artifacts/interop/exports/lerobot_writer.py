"""Write LeRobot's v3 layout, without LeRobot."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ...datasets.frames import Frames
from ...datasets.video import stream_format
from .lerobot_cameras import image_files, sampled_pixels, video_file

DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FILES_PER_CHUNK, FILE_MB = 1000, 100
QUANTILES = (1, 10, 50, 90, 99)


class Writer:
    """Episodes share a Parquet file until it is full. Each has its own video files.

    `features` holds what is known of each beside its type and shape. Cameras have `is_depth_map`.
    Those that are not among the `videos` are image files in the Parquet files.
    """

    def __init__(
        self, folder: Path, fps: float, videos: set[str], features: dict[str, dict[str, Any]]
    ) -> None:
        self.folder, self.fps, self.videos, self.features = folder, fps, videos, features
        self.cameras = [key for key in features if "is_depth_map" in features[key].get("info", {})]
        self.frames = self.files = self.held_bytes = 0
        self.tasks: dict[str, int] = {}
        self.episodes: list[dict[str, Any]] = []
        self.held: list[pa.Table] = []
        self.samples: dict[str, list[np.ndarray]] = defaultdict(list)  # each [N, last axis]

    def add(self, columns: dict[str, Any], tasks: list[str], success: bool | None) -> None:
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
            if values.dtype.kind == "U":  # which has no statistics
                feature["dtype"], arrays[key] = "string", pa.array(values.tolist())
                continue
            if key in self.videos:
                feature["dtype"] = "video"
                about |= self._add_video(key, index, values)
            elif key in self.cameras:
                feature["dtype"] = "image"
                arrays[key] = pa.array({"bytes": file, "path": ""} for file in image_files(values))
            else:
                arrays[key] = _lists(values, shape)
            is_camera = key in self.cameras
            sample = sampled_pixels(values, index) if is_camera else values.reshape(-1, shape[-1])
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

    def _add_video(self, key: str, episode: int, images: Frames | np.ndarray) -> dict[str, Any]:
        mp4, start = video_file(images, self.fps)
        self._file(VIDEO_PATH.format(video_key=key, **_place("", episode))).write_bytes(mp4)
        if not episode:
            _, height, width, channels = images.shape
            info = {"height": height, "width": width, "channels": channels, "fps": self.fps}
            info |= stream_format(mp4)
            self.features[key]["info"] |= {f"video.{name}": value for name, value in info.items()}
        span = {"from_timestamp": start, "to_timestamp": start + len(images) / self.fps}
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
