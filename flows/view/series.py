"""What the page shows of one episode: each camera's images, and the numbers to plot."""

import base64
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...artifacts.datasets.frames import Frames
from ...rl_core.base.episode import Episode
from ...rl_core.base.schema import Part, Schema
from ...rl_core.base.spaces import leaf_at

MOST_PLOTS = 512  # of one part. A point cloud's numbers say nothing one by one


def cameras_of(
    episode: Episode, schema: Schema, frame_stack: int
) -> Iterator[tuple[str, Frames | np.ndarray]]:
    """Each as bytes, [T, height, width] or [T, height, width, 3]."""
    for part in schema.observations:
        if part.kind not in ("rgb", "depth"):
            continue
        images = leaf_at(episode.observations, part.path)[: len(episode)]
        if part.kind == "rgb" and images.shape[3:] == (3,):
            yield part.name, images  # which may still be encoded
            continue
        images = np.asarray(images)
        if frame_stack > 1 or images.ndim == 5:
            images = images[:, -1]
        if images.ndim == 4 and images.shape[3] >= images.shape[1]:  # channels first
            images = np.moveaxis(images, 1, 3)
        if images.ndim == 4:  # other than 3 channels are a stack, whose last is the newest
            images = images if images.shape[3] == 3 else images[..., -1]
        yield part.name, _depth_as_grey(images) if part.kind == "depth" else images


def plots_of(episode: Episode, schema: Schema) -> Iterator[dict[str, Any]]:
    """A group of plots for each part, and one for the reward and the further columns."""
    steps = len(episode)
    for part in schema.actions:
        yield _part_plots("action", part, leaf_at(episode.actions, part.path))
    for part in schema.observations:
        if part.kind not in ("rgb", "depth"):
            values = leaf_at(episode.observations, part.path)[:steps]
            yield _part_plots("observation", part, values)
    columns = {"reward": episode.rewards} | dict(episode.extras)
    single = {
        name: values
        for name, values in columns.items()
        if values is not None and values.size == steps and values.dtype.kind in "biuf"
    }
    if single:
        table = np.column_stack([values.reshape(steps) for values in single.values()])
        yield _plots("other", "each step", list(single), table)


def _part_plots(group: str, part: Part, values: np.ndarray) -> dict[str, Any]:
    labels = part.categories
    if part.kind == "text":
        sentences, values = np.unique(values, return_inverse=True)
        labels = sentences.tolist()
    table, title = np.asarray(values).reshape(len(values), -1), part.name
    if (count := table.shape[1]) > MOST_PLOTS:
        title = f"{title} (the first {MOST_PLOTS} of {count:,} numbers)"
    names = part.names or ([part.name] if count == 1 else [f"[{i}]" for i in range(count)])
    plots = _plots(group, title, names[:MOST_PLOTS], table[:, :MOST_PLOTS])
    return plots | {"named": bool(part.names), "labels": labels}


def _plots(group: str, title: str, names: Sequence[str], table: np.ndarray) -> dict[str, Any]:
    values = base64.b64encode(table.T.astype("<f4").tobytes()).decode()  # [elements, steps]
    return {"group": group, "name": title, "names": list(names), "values": values}


def _depth_as_grey(depths: np.ndarray) -> np.ndarray:
    """Near is dark. One scale for the episode, which a few far readings do not stretch."""
    low, high = np.percentile(depths[:, ::8, ::8], [1, 99])
    scale = 255 / ((high - low) or 1)
    return np.stack([((image - low) * scale).clip(0, 255).astype(np.uint8) for image in depths])
