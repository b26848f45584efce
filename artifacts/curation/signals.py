"""A dataset as the checks see it: for each episode, one table of numbers and some thumbnails."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box

from ...rl_core.base.episode import Episode
from ...rl_core.base.schema import Part
from ...rl_core.base.spaces import leaf_at, tree_length
from ..datasets.reader import Dataset
from .sources import Sources
from .thumbnails import Thumbnails, image_features, is_camera, sampling_stride, thumbnails

TIMESTAMP = "timestamp"  # the extra column, in seconds
MAX_COLUMNS = 256  # of one part
MIN_PEERS = 5  # episodes that show what is usual
LARGEST = 1e15  # so that squares stay finite


class Finding(NamedTuple):
    episode: int
    severity: float  # 1 is about where a fault begins
    flag: str | None = None  # None if it only counts towards the ranking
    detail: str = ""


@dataclass(frozen=True)
class Track:
    """One episode. Its last action is repeated beside its last observation."""

    id: str
    values: np.ndarray  # [rows, columns]
    steps: int
    cameras: dict[str, Thumbnails]
    rewards: np.ndarray | None
    times: np.ndarray | None
    task: tuple[str | None, ...]  # its sentence, and any that it observes


@dataclass(frozen=True)
class Signals:
    tracks: list[Track]
    names: list[str]  # of the columns
    is_action: np.ndarray  # [columns] bool, as are the next two
    is_continuous: np.ndarray
    is_visual: np.ndarray  # a feature of the images, which stands in where there is no state
    min_steps: int  # the shortest stretch that is worth a flag
    groups: list[list[int]]  # episodes that can be compared: those of one task

    @cached_property
    def ranges(self) -> np.ndarray:  # [columns]
        """How far a column moves in an episode in which it moves."""
        ranges = np.array([np.ptp(track.values, axis=0) for track in self.tracks])
        return np.array([np.median(c[c > 0]) if c.any() else 1.0 for c in ranges.T], np.float32)

    @cached_property
    def tolerance(self) -> np.ndarray:  # [columns]
        """A change that is no movement: 2% of the range, or six deviations of the noise."""
        jitter = 6 * np.median([_noise(track.values) for track in self.tracks], axis=0)
        # Where no column is smooth, as in a log of separate decisions, the changes are no noise.
        for side in (self.is_action, ~self.is_action):
            if not ((jitter > 0) & (jitter < self.ranges / 4))[side & self.is_continuous].any():
                jitter[side] = 0
        return np.where(self.is_continuous, np.maximum(0.02 * self.ranges, jitter), 0)

    @cached_property
    def scales(self) -> np.ndarray:  # [E]
        """1, but for an episode that moves smoothly on another scale, as in other units."""
        ranges = np.array([np.ptp(track.values, axis=0) for track in self.tracks])
        if not (moving := self.is_continuous & ~self.is_visual & ranges.any(0)).any():
            return np.ones(len(self.tracks))
        smooth = ranges > 30 * np.array([_noise(track.values) for track in self.tracks])
        scales = np.quantile((ranges / self.ranges)[:, moving], 0.7, axis=1, method="lower")
        differs = (smooth[:, moving].mean(1) > 0.5) & ((scales < 0.1) | (scales > 10))
        return np.where(differs, scales, 1)

    @property
    def joints(self) -> np.ndarray:  # [columns] bool
        """The state's measured numbers."""
        return self.is_continuous & ~self.is_action & ~self.is_visual

    @cached_property
    def targets(self) -> np.ndarray:  # [columns] of columns, or -1
        """For each joint, the action that says where it should be: the one that it follows most
        closely, or if it never moves, the one of its name."""
        actions = np.flatnonzero(self.is_action & self.is_continuous)
        if not len(actions):
            return np.full(len(self.names), -1)
        correlations = []
        for track in self.tracks[:: 1 + len(self.tracks) // 50]:
            centred = track.values - track.values.mean(0, dtype=np.float64)
            unit = centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-20)
            correlations.append(unit.T @ unit[:, actions])
        typical = np.quantile(correlations, 0.6, axis=0, method="higher")  # some are stuck
        closest = actions[typical.argmax(1)]
        same_unit = np.abs(np.log(self.ranges / self.ranges[closest])) < 1
        follows = typical.max(1) > np.where(same_unit, 0.9, 0.99)
        elements = [name.partition("[")[2].removesuffix("]") for name in self.names]
        named = {elements[a]: a for a in actions if elements[a] and not elements[a].isdigit()}
        by_name = np.array([named.get(element, -1) for element in elements])
        dead = np.quantile([np.ptp(t.values, axis=0) for t in self.tracks], 0.75, axis=0) == 0
        return np.where(self.joints, np.where(follows, closest, np.where(dead, by_name, -1)), -1)

    @property
    def margin(self) -> float:
        """A factor on thresholds, as a few episodes do not show all that is usual."""
        return min(2.5, 1 + 5 / len(self.tracks))

    def usual(self, values: np.ndarray, quantile: float = 0.75) -> np.ndarray:  # [E, ...] both
        """For each episode, this quantile among its peers; 0 if there are too few to tell."""
        usual = np.zeros(values.shape)
        for group in self.groups:
            usual[group] = np.quantile(values[group], quantile, axis=0)
        return usual


def read_signals(dataset: Dataset | Sources) -> Signals:
    observed = [part for part in dataset.schema.observations if part.kind != "mask"]
    cameras = [part for part in observed if is_camera(part)]
    texts = [part for part in observed if part.kind == "text"]
    states = [part for part in observed if part not in (*cameras, *texts)]
    stride = sampling_stride(cameras, dataset.lengths)
    tracks, origin = [], None
    for index in range(len(dataset)):
        episode = dataset.episode(index, decode=False)
        values = _numbers(episode, states, dataset.schema.actions)
        origin = values[0] if origin is None else origin  # float32 would round a large offset
        images = {part.name: leaf_at(episode.observations, part.path) for part in cameras}
        said = (str(leaf_at(episode.observations, part.path)[0]) for part in texts)
        tracks.append(
            Track(
                episode.id,
                (values - origin).astype(np.float32),
                len(episode),
                {name: thumbnails(frames, stride, values) for name, frames in images.items()},
                episode.rewards,
                _times(episode.extras.get(TIMESTAMP)),
                (episode.task, *said),
            )
        )
    columns = [
        (name, is_action, isinstance(part.space, Box), False)
        for is_action, parts in ((False, states), (True, dataset.schema.actions))
        for part in parts
        for name in _names(part)
    ]
    for camera in cameras if not states else ():
        features = image_features([track.cameras[camera.name] for track in tracks])
        columns += [(camera.name, False, True, True)] * features[0].shape[1]
        for index, (track, more) in enumerate(zip(tracks, features, strict=True)):
            tracks[index] = replace(track, values=np.hstack([track.values, more]))
    names, *kinds = zip(*columns, strict=True)
    is_action, is_continuous, is_visual = np.array(kinds)
    min_steps = max(8, round((dataset.schema.rate or 0) / 2))
    return Signals(
        tracks, list(names), is_action, is_continuous, is_visual, min_steps, _groups(tracks)
    )


def longest_runs(flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:  # [T, C] -> [C], [C]
    """The length of each column's longest run of True, and the row after it."""
    rows = np.arange(1, len(flags) + 1)[:, None]
    lengths = rows - np.maximum.accumulate(np.where(flags, 0, rows), axis=0)
    lengths = np.vstack([np.zeros((1, flags.shape[1]), int), lengths])
    return lengths.max(0), lengths.argmax(0)


def _noise(values: np.ndarray) -> np.ndarray:  # [T, C] -> [C] deviations
    """Smooth motion has hardly any second difference. That of noise has 6 times its variance."""
    bends = np.diff(values, 2, axis=0)
    return np.sqrt((bends**2).sum(0) / max(1, 6 * len(bends)))


def _numbers(episode: Episode, states: list[Part], actions: tuple[Part, ...]) -> np.ndarray:
    rows = np.arange(tree_length(episode.observations))
    arrays = [np.asarray(leaf_at(episode.observations, part.path)) for part in states]
    arrays += [leaf_at(episode.actions, p.path)[rows.clip(max=len(episode) - 1)] for p in actions]
    flat = [array.reshape(len(rows), -1) for array in arrays]
    taken = [array[:, :: math.ceil(array.shape[1] / MAX_COLUMNS)] for array in flat]
    return np.hstack(taken, dtype=np.float64).clip(-LARGEST, LARGEST)


def _names(part: Part) -> list[str]:
    size = math.prod(part.shape)
    names = [f"{part.name}[{name}]" for name in part.names or range(size)]
    return names[:: math.ceil(size / MAX_COLUMNS)] if part.names or size > 1 else [part.name]


def _times(column: np.ndarray | None) -> np.ndarray | None:
    if column is None or column.size != len(column):
        return None
    return column.ravel().astype(np.float64)


def _groups(tracks: list[Track]) -> list[list[int]]:
    """The tasks that have few episodes form one group."""
    by_task = defaultdict(list)
    for index, track in enumerate(tracks):
        by_task[track.task].append(index)
    groups = [group for group in by_task.values() if len(group) >= MIN_PEERS]
    rest = [index for group in by_task.values() if len(group) < MIN_PEERS for index in group]
    if len(rest) >= MIN_PEERS:
        return [*groups, rest]
    return [groups[0] + rest, *groups[1:]] if groups else []
