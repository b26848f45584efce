"""Write a dataset in LeRobot's v3 layout, without LeRobot."""

import io
import json
import re
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import InputError, missing_extra
from ....rl_core.base.monitor import Monitor
from ....rl_core.base.spaces import TreePath, is_image, leaf_at, leaves, shape_of
from ...datasets.reader import Dataset
from ...store.new_folder import new_folder
from ..reading.features import joined

DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FILES_PER_CHUNK, FILE_MB = 1000, 100
QUANTILES = (1, 10, 50, 90, 99)
CODEC = {"crf": "18", "g": "2"}  # a key frame every other frame, as training reads at random


def export_lerobot(
    dataset: Dataset, destination: Path, fps: int | None, lossless: bool, monitor: Monitor
) -> dict[str, Any]:
    """Returns the counts. LeRobot has no place for an episode's last observation."""
    sources = dataset.provenance.get("sources", [])
    source = sources[0] if len(sources) == 1 else {}
    fps = _frame_rate(dataset, fps)
    vectors, cameras = _feature_names(dataset)
    with new_folder(destination) as folder:
        writer = Writer(folder, fps, lossless)
        for index, episode in enumerate(dataset):
            steps, seen = len(episode), episode.observations
            columns = {
                name: joined(tuple(leaf_at(seen, place) for place in places))[:steps]
                for name, places in vectors.items()
            }
            columns["action"] = joined(episode.actions)
            columns = {name: values.astype(np.float32) for name, values in columns.items()}
            pictures = {name: _rgb(leaf_at(seen, at)[:steps]) for name, at in cameras.items()}
            writer.add(columns | _outcomes(episode), pictures, _tasks(episode, source))
            monitor.progress(index + 1, len(dataset))
        writer.finish(source.get("robot_type"))
    return {"episodes": len(dataset), "steps": writer.frames}


def _frame_rate(dataset: Dataset, given: int | None) -> int:
    """LeRobot's tools replay actions at this rate, so it is neither invented nor changed."""
    rates = _recorded_rates(dataset.provenance)
    known = sorted(rate for rate in rates if rate)
    if len(known) > 1:
        listed = " and ".join(map(str, known))
        raise InputError(f"Its sources were recorded at {listed} fps. Export them apart.")
    if given and known and given != known[0]:
        raise InputError(f"It was recorded at {known[0]} fps, not {given}. Leave out --fps.")
    if not (rate := given or (0 if 0 in rates else known[0])):
        raise InputError("LeRobot needs the steps a second, which were not recorded. Give --fps.")
    return rate


def _recorded_rates(provenance: dict[str, Any]) -> set[int]:
    """Of the sources, and of theirs in turn. 0 stands for an unknown rate."""
    sources = [source for source in provenance.get("sources", ()) if isinstance(source, dict)]
    inner = (_recorded_rates(source.get("provenance", source)) for source in sources)
    return set().union(*inner) or {round(provenance.get("fps") or 0)}


def _feature_names(dataset: Dataset) -> tuple[dict[str, list[TreePath]], dict[str, TreePath]]:
    """LeRobot's policies look for `observation.state` and `observation.images.*`."""
    vectors, cameras = {}, {}
    for place, leaf in leaves(dataset.observation_space):
        key = re.sub(r"[^\w.-]", "_", ".".join(map(str, place)))
        own = key if key.startswith("observation.") else None
        if not is_image(leaf):
            vectors.setdefault(own or "observation.state", []).append(place)
            continue
        if len(shape := shape_of(leaf)) != 3 or 3 not in (shape[0], shape[2]):
            raise InputError(f"LeRobot holds RGB pictures, and these have shape {shape}.")
        name = own or f"observation.images.{key.removeprefix('images.') or 'camera'}"
        cameras[f"{name}_{len(cameras)}" if name in cameras else name] = place
    return vectors, cameras


def _rgb(pictures: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(pictures if pictures.shape[3] == 3 else np.moveaxis(pictures, 1, 3))


def _outcomes(episode: Episode) -> dict[str, np.ndarray]:
    columns = {}
    if episode.rewards is not None:
        columns["next.reward"] = episode.rewards.astype(np.float32)
    last = np.arange(len(episode)) == len(episode) - 1
    columns["next.done"] = episode.extras.get("done", last).astype(bool)
    if "success" in episode.extras:
        columns["next.success"] = episode.extras["success"].astype(bool)
    return columns


def _tasks(episode: Episode, source: dict[str, Any]) -> list[str]:
    indices = episode.extras.get("task_index", np.zeros(len(episode), int))
    return [source.get("tasks", {}).get(str(index), f"task {index}") for index in indices]


class Writer:
    """Episodes share a Parquet file until it is full. Each has its own video files."""

    def __init__(self, folder: Path, fps: int, lossless: bool) -> None:
        self.folder, self.fps, self.lossless = folder, fps, lossless
        self.frames = self.files = self.held_bytes = 0
        self.features: dict[str, dict[str, Any]] = {}
        self.tasks: dict[str, int] = {}
        self.episodes: list[dict[str, Any]] = []
        self.held: list[pa.Table] = []
        self.samples: dict[str, list[np.ndarray]] = {}  # [N, size] each, for the statistics

    def add(
        self, columns: dict[str, np.ndarray], pictures: dict[str, np.ndarray], tasks: list[str]
    ) -> None:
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
        arrays = {}
        for name, values in columns.items():
            flat, size = pa.array(values.reshape(-1)), values[0].size
            arrays[name] = pa.FixedSizeListArray.from_arrays(flat, size) if size > 1 else flat
            self.features[name] = {"dtype": values.dtype.name, "shape": [size], "names": None}
            self.samples.setdefault(name, []).append(values.reshape(len(steps), size))
        for name, frames in pictures.items():
            _, height, width, _ = frames.shape
            video = not (self.lossless or height % 2 or width % 2)  # H.264 needs even sides
            self.features[name] = {
                "dtype": "video" if video else "image",
                "shape": [height, width, 3],
                "names": ["height", "width", "channels"],
            }
            pixels = frames.reshape(-1, 3)
            drawn = np.random.default_rng(index).integers(len(pixels), size=1000)
            self.samples.setdefault(name, []).append(pixels[drawn] / 255)
            if video:
                about |= self._add_video(name, index, frames)
            else:
                arrays[name] = pa.array({"bytes": _png(frame), "path": ""} for frame in frames)
        self.episodes.append(about)
        self.frames += len(steps)
        self.held.append(pa.table(arrays))
        self.held_bytes += self.held[-1].nbytes
        if self.held_bytes > FILE_MB * 2**20:
            self._flush()

    def finish(self, robot_type: str | None) -> None:
        self._flush()
        listing = self._file("meta/episodes/chunk-000/file-000.parquet")
        pq.write_table(pa.Table.from_pylist(self.episodes), listing)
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
        statistics = {name: self._statistics(name) for name in self.features}
        self._file("meta/stats.json").write_text(json.dumps(statistics, indent=4))

    def _add_video(self, name: str, episode: int, frames: np.ndarray) -> dict[str, Any]:
        try:
            import av
        except ImportError:
            raise missing_extra("Writing video (--lossless writes none)", "video") from None

        file = self._file(VIDEO_PATH.format(video_key=name, **_place("", episode)))
        with file.open("wb") as opened, av.open(opened, "w", "mp4") as container:
            video: Any = container.add_stream("libx264", Fraction(self.fps), CODEC)
            codec = video.codec_context
            codec.height, codec.width, codec.pix_fmt = *frames.shape[1:3], "yuv420p"
            for frame in frames:
                container.mux(video.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
            container.mux(video.encode())
        about = {"height": codec.height, "width": codec.width, "codec": "h264", "channels": 3}
        about |= {"pix_fmt": "yuv420p", "is_depth_map": False, "fps": self.fps}
        self.features[name]["info"] = {f"video.{key}": value for key, value in about.items()}
        span = {"from_timestamp": 0.0, "to_timestamp": len(frames) / self.fps}
        return {f"videos/{name}/{k}": v for k, v in (_place("", episode) | span).items()}

    def _flush(self) -> None:
        if self.held:
            file = self._file(DATA_PATH.format(**_place("", self.files)))
            pq.write_table(pa.concat_tables(self.held), file)
            self.held, self.held_bytes, self.files = [], 0, self.files + 1

    def _statistics(self, name: str) -> dict[str, Any]:
        """LeRobot's policies normalise by these. A picture's are per channel, from a sample."""
        values = np.concatenate(self.samples[name], dtype=np.float64)
        found = {key: getattr(values, key)(axis=0) for key in ("min", "max", "mean", "std")}
        found |= {f"q{q:02}": np.percentile(values, q, axis=0) for q in QUANTILES}
        shape = (3, 1, 1) if len(self.features[name]["shape"]) == 3 else (-1,)
        return {k: v.reshape(shape).tolist() for k, v in found.items()} | {"count": [self.frames]}

    def _file(self, name: str) -> Path:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / name


def _place(prefix: str, file: int) -> dict[str, int]:
    chunk, index = divmod(file, FILES_PER_CHUNK)
    return {f"{prefix}chunk_index": chunk, f"{prefix}file_index": index}


def _png(frame: np.ndarray) -> bytes:
    Image.fromarray(frame).save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()
