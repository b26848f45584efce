"""Episodes that repeat another of their task: exactly, with a little noise, or in part."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
from scipy.spatial import KDTree

from ..datasets.wording import listed
from .signals import MIN_PEERS, Finding, Signals

POINTS = 16  # of a trajectory, by which it is compared
DIMENSIONS = 24  # of their random projection
NEIGHBOURS = 8


def find_duplicates(signals: Signals) -> Iterator[Finding]:
    for index, original in originals(signals).items():
        if signals.tracks[index].id == signals.tracks[original].id:
            yield Finding(index, 10, "duplicate", f"the same as episode {original}")
        else:  # which a deterministic expert gives from two starts that are close
            yield Finding(index, 2, "duplicate", f"much the same as episode {original}")


def find_shared_videos(signals: Signals) -> Iterator[Finding]:
    """Different movements with the same images, as when a merge mixed up its files. One of the
    episodes may be right, so all are flagged."""
    for name in signals.tracks[0].cameras:
        by_images = defaultdict(list)
        for index, track in enumerate(signals.tracks):
            if np.ptp(images := track.cameras[name].images, axis=0).any():
                by_images[len(track.values), hash(images.tobytes())].append(index)
        sharing = [same for same in by_images.values() if len(same) > 1]
        for same in sharing if 2 * sum(map(len, sharing)) <= len(signals.tracks) else ():
            first, *others = (signals.tracks[index].values for index in same)
            if any((np.abs(other - first) > signals.ranges / 4).any() for other in others):
                detail = f"{name}, in episodes {listed([*map(str, same)])}"
                yield from (Finding(index, 2, "shared video", detail) for index in same)


def originals(signals: Signals) -> dict[int, int]:
    """For each duplicate, the episode that it repeats: the longer, smoother or earlier one."""

    def preference(index: int) -> tuple[int, float]:
        track = signals.tracks[index]
        return -track.steps, np.abs(np.diff(track.values, 2, axis=0) / signals.ranges).sum()

    order, found = sorted(range(len(signals.tracks)), key=preference), {}
    for search in (_exact, _near, _partial):
        for index, original in search(signals, order):
            if signals.tracks[index].task == signals.tracks[original].task:
                found.setdefault(index, original)
    return found


def _exact(signals: Signals, order: list[int]) -> Iterator[tuple[int, int]]:
    firsts: dict[tuple, int] = {}
    for index in order:
        track = signals.tracks[index]
        if (first := firsts.setdefault((track.task, track.id), index)) != index:
            yield index, first


def _near(signals: Signals, order: list[int]) -> Iterator[tuple[int, int]]:
    """Far nearer to another episode than episodes usually are to their nearest."""
    indices = [i for i in order if signals.tracks[i].steps >= signals.min_steps]
    if len(indices) < 2:
        return
    size = POINTS * len(signals.names)
    projection = np.random.default_rng(0).normal(size=(size, DIMENSIONS))
    projection /= np.sqrt(size * DIMENSIONS)  # distances are then root mean squares
    scale = np.maximum(signals.ranges, 10 * signals.tolerance)
    points = np.array(
        [(_outline(signals.tracks[i].values) / scale).ravel() @ projection for i in indices]
    )
    tree = KDTree(points)
    distances = np.asarray(tree.query(points, min(NEIGHBOURS, len(indices)))[0])
    apart = np.where(distances > 0, distances, np.inf).min(1)
    usual = np.quantile(apart, 0.5, method="lower") if len(indices) >= MIN_PEERS else 0.05
    for index, point in zip(indices, points, strict=True):
        first = indices[min(tree.query_ball_point(point, min(0.02, usual / 25)))]
        if first != index and _look_alike(signals, index, first):
            yield index, first


def _partial(signals: Signals, order: list[int]) -> Iterator[tuple[int, int]]:
    """Most of its steps are in another. That says nothing in an env with few states."""
    firsts: dict[int, int] = {}
    repeats, total = [], 0
    for index in order if signals.joints.any() else ():
        track = signals.tracks[index]
        rows = {hash(row.tobytes()) for row in track.values[: track.steps]}
        owners = Counter(firsts.setdefault(row, index) for row in rows)
        first, count = owners.most_common(1)[0]
        total += len(rows)
        if first != index and count >= max(signals.min_steps, len(rows) / 2):
            repeats.append((index, first))
    if len(firsts) > total / 3:
        yield from (pair for pair in repeats if _look_alike(signals, *pair))


def _outline(values: np.ndarray) -> np.ndarray:  # [T, C] -> [POINTS, C]
    """Means of stretches, in which noise cancels."""
    starts = np.arange(POINTS) * len(values) // POINTS
    counts = np.maximum(np.diff(starts, append=len(values)), 1)
    return np.add.reduceat(values, starts) / counts[:, None]


def _look_alike(signals: Signals, one: int, other: int) -> bool:
    """A scripted robot may make the same movement in another scene."""
    ours, theirs = signals.tracks[one].cameras, signals.tracks[other].cameras
    for name, camera in ours.items():
        images = camera.images
        differences = np.abs(images[len(images) // 2] - theirs[name].images).max(1)
        if differences.min() > 0.05 * np.ptp(images):
            return False
    return True
