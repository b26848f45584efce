"""Export a dataset to LeRobot: which features its parts become, and what they hold."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from ....rl_core.base.alignment import RATE_TOLERANCE
from ....rl_core.base.episode import INTERVENTION, Episode
from ....rl_core.base.errors import InputError
from ....rl_core.base.monitor import Monitor
from ....rl_core.base.schema import Part
from ....rl_core.base.spaces import Tree, leaf_at, text_paths
from ...datasets.frames import Frames
from ...datasets.implied import original_sources
from ...datasets.reader import Dataset
from ...store.files import room_for
from ...store.new_folder import new_folder
from ..reading.features import joined
from .lerobot_cameras import is_video, notes
from .lerobot_writer import Writer


def export_lerobot(
    dataset: Dataset, destination: Path, fps: int | None, lossless: bool, monitor: Monitor
) -> dict[str, Any]:
    """Returns the counts. LeRobot has no place for an episode's last observation."""
    rate, schema = _frame_rate(dataset, fps), dataset.schema
    observed = _observation_features(schema.observations)
    # LeRobot's own column is written from these sentences, in place of the episode's one.
    (task,) = observed.pop("task_index", [None])
    features = observed | {"action": list(schema.actions)}
    texts = text_paths(dataset.observation_space)
    videos = set() if lossless else _videos(dataset, observed, monitor)
    with new_folder(destination) as folder:
        writer = Writer(folder, rate, videos, {k: _described(v) for k, v in features.items()})
        for index in range(len(dataset)):
            episode = dataset.episode(index, decode=False)
            steps, seen = len(episode), episode.observations
            columns = {key: _values(parts, seen)[:steps] for key, parts in observed.items()}
            columns["action"] = _values(features["action"], episode.actions)
            tasks = [episode.task or ""] * steps  # LeRobot requires one
            if task and task.categories:
                tasks = [task.categories[code] for code in leaf_at(seen, task.path)[:steps]]
            elif texts and not episode.task:
                tasks = leaf_at(seen, texts[0])[:steps].tolist()
            with room_for(f"episode {index}"):
                writer.add(columns | _outcomes(episode, dataset), tasks, episode.success)
            monitor.progress(index + 1, len(dataset))
        with room_for(f"episode {len(dataset) - 1}"):
            writer.finish(schema.robot)
    return {"episodes": len(dataset), "steps": writer.frames}


def _videos(dataset: Dataset, observed: dict[str, list[Part]], monitor: Monitor) -> set[str]:
    """The features that become video. One never holds depth, which it would quantise."""
    videos = set()
    for key, (part, *_) in observed.items():
        if _camera(part) == "rgb":
            episodes = [dataset.images(index, part.path) for index in range(len(dataset))]
            if is_video(episodes, part.shape):
                videos.add(key)
                for note in notes(episodes):
                    monitor.warn(f"{key} {note}")
    return videos


def _frame_rate(dataset: Dataset, given: int | None) -> float:
    """LeRobot's tools replay actions at this rate, so it is neither invented nor changed."""
    # Earlier releases merged sources of different rates, and such a dataset has none of its own.
    rates = {dataset.schema.rate or s.get("fps") for s in original_sources(dataset.provenance)}
    known = sorted(rate for rate in rates if isinstance(rate, int | float) and rate > 0)
    if len(known) > 1:
        listed = " and ".join(f"{rate:g}" for rate in known)
        raise InputError(f"Its sources were recorded at {listed} fps. Export them apart.")
    if given and known and abs(given / known[0] - 1) > RATE_TOLERANCE:
        raise InputError(f"It was recorded at {known[0]:g} fps, not {given}. Leave out --fps.")
    if not (rate := dataset.schema.rate or given):
        raise InputError("LeRobot needs the steps a second, which were not recorded. Give --fps.")
    return int(rate) if rate == int(rate) else rate


def _observation_features(parts: tuple[Part, ...]) -> dict[str, list[Part]]:
    """LeRobot's policies look for `observation.state` and `observation.images.*`."""
    features: dict[str, list[Part]] = {}
    for part in parts:
        key = re.sub(r"[^\w.-]", "_", part.name.replace("/", "."))
        if key.startswith("observation.") or (key == "task_index" and part.categories):
            name = key
        elif part.kind == "text":  # LeRobot's policies take all of `observation.*` for numbers
            name = f"text.{key}"
        elif _camera(part):
            camera = "camera" if key == "observation" else key.removeprefix("images.")
            name = f"observation.images.{camera}"
        else:
            name = f"observation.{key}" if part.categories and part.path else "observation.state"
        if name in features and (name != "observation.state" or _camera(part)):
            name = f"{name}_{len(features)}"
        features.setdefault(name, []).append(part)
    return features


def _camera(part: Part) -> str | None:
    """Its kind, if it is one. Earlier releases stored 16-bit depth as plain numbers."""
    if part.dtype == np.uint16 and len(sides := [n for n in part.shape if n > 1]) == 2:
        return "depth" if part.kind == "depth" or min(sides) >= 8 else None
    return part.kind if part.kind in ("rgb", "depth") else None


def _described(parts: list[Part]) -> dict[str, Any]:
    """A feature's `names` and `info`. The writer adds its type and shape."""
    part, *others = parts
    if kind := _camera(part):
        info = {"is_depth_map": kind == "depth"} | ({"depth_unit": part.unit} if part.unit else {})
        return {"names": ["height", "width", "channels"], "info": info}
    if not others:
        # LeRobot has no place for these. It ignores them, and `data import` reads them.
        info = {"categories": part.categories, "angles": part.kind == "angles", "unit": part.unit}
        info = {name: value for name, value in info.items() if value}
        return {"names": part.names} | ({"info": info} if info else {})
    names = [name for part in parts for name in part.names or ()]
    if len(set(names)) < sum(math.prod(part.shape) for part in parts):
        names = [f"{p.name}.{n}" for p in parts for n in p.names or range(math.prod(p.shape))]
    return {"names": names}


def _values(parts: list[Part], tree: Tree) -> np.ndarray | Frames:
    part, *others = parts
    values = leaf_at(tree, part.path)
    channels = (3,) if _camera(part) == "rgb" else (1,)
    if isinstance(values, Frames) and _camera(part) and part.shape[2:] == channels:
        return values
    values = np.asarray(values)
    if _camera(part) == "rgb" and len(part.shape) == 3 and 3 in part.shape[::2]:
        return values if part.shape[2] == 3 else np.moveaxis(values, 1, 3)
    if _camera(part) == "depth" and len(sides := [n for n in part.shape if n > 1]) == 2:
        return values.reshape(-1, *sides, 1).astype("u2" if part.dtype == np.uint16 else "f4")
    if _camera(part):
        raise InputError(
            f"LeRobot holds single RGB and depth images, and '{part.name}' has shape {part.shape}."
        )
    if part.categories or part.kind == "text":
        return values
    if part.name.startswith(("observation.", "action")) and not others:
        return values
    return joined(tuple(leaf_at(tree, part.path) for part in parts)).astype(np.float32)


def _outcomes(episode: Episode, dataset: Dataset) -> dict[str, np.ndarray]:
    """The columns that are known for the whole dataset."""
    columns, extras = {}, episode.extras
    last = np.arange(len(episode)) == len(episode) - 1
    if episode.rewards is not None:
        columns["next.reward"] = episode.rewards.astype(np.float32)
    if "done" in extras or (dataset.endings != "unknown").any():
        columns["next.done"] = extras.get("done", last).astype(bool)
    if None not in dataset.successes:
        flags = extras.get("success", last).astype(bool)
        columns["next.success"] = (flags if flags.any() else last) & bool(episode.success)
    if INTERVENTION in dataset.extras:
        columns["intervention"] = extras.get(INTERVENTION, np.zeros(len(episode))).astype(bool)
    return columns
