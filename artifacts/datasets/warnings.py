"""What is valid in a dataset but likely to be a mistake, or to hurt a student."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from gymnasium.spaces import Box

from ...rl_core.base.episode import Episode
from ...rl_core.base.spaces import bounds, is_image, leaf_at, leaves, unit_scale
from .reader import Dataset

SATURATED_SHARE = 0.5
MAX_LISTED = 8


def find_warnings(dataset: Dataset) -> list[str]:
    """One pass over the episodes."""
    parts = {
        "observations" + "".join(f"[{key!r}]" for key in place): (place, is_image(leaf))
        for place, leaf in leaves(dataset.observation_space)
    }
    firsts: dict[str, np.ndarray] = {}
    varies: dict[str, np.ndarray] = {}
    alike: dict[bytes, list[int]] = defaultdict(list)
    saturation = Saturation(dataset)
    for index, episode in enumerate(dataset):
        columns = {name: leaf_at(episode.observations, place) for name, (place, _) in parts.items()}
        for name, values in (columns | {"actions": episode.actions}).items():
            first = firsts.setdefault(name, values[0].copy())
            image = name in parts and parts[name][1]
            known = varies.setdefault(name, np.zeros(() if image else first.shape, bool))
            if not known.all():  # a picture's borders never change, so it counts as one column
                known |= (values != first).any(axis=None if image else 0)
        saturation.add(episode.actions)
        alike[_hash([episode.actions, *(values[-1] for values in columns.values())])].append(index)

    warnings = [_constant(name, ~known) for name, known in varies.items() if not known.all()]
    returns = dataset.returns()
    if returns is not None and len(returns) > 1 and not returns.any():
        warnings.append("Every episode's return is 0.")
    return warnings + _duplicates(dataset, alike.values()) + saturation.warnings()


class Saturation:
    """Counts the continuous actions that lie on their bounds."""

    def __init__(self, dataset: Dataset) -> None:
        space, self.steps = dataset.action_space, int(dataset.lengths.sum())
        low, high = bounds(space) if isinstance(space, Box) else (np.empty(0), np.empty(0))
        self.centre, half_range, bounded = unit_scale(low.ravel(), high.ravel())
        self.edge = np.where(bounded & (high > low).ravel(), 0.999 * half_range, np.inf)
        self.counts = np.zeros(low.size, np.int64)

    def add(self, actions: np.ndarray) -> None:
        if self.counts.size:
            self.counts += (
                np.abs(actions.reshape(len(actions), -1) - self.centre) >= self.edge
            ).sum(0)

    def warnings(self) -> list[str]:
        shares = self.counts / self.steps
        if not len(columns := np.flatnonzero(shares >= SATURATED_SHARE)):
            return []
        listed = _listed([f"{shares[i]:.0%} of column {i}" for i in columns])
        return [f"Saturated actions: {listed} lie on a bound. They may be clipped or badly scaled."]


def _constant(name: str, constant: np.ndarray) -> str:
    if constant.size == 1:
        return f"Constant column: {name} never changes."
    places = [",".join(map(str, place)) for place in np.argwhere(constant)]
    return f"Constant columns in {name}: {_listed([f'[{place}]' for place in places])}."


def _duplicates(dataset: Dataset, groups: Iterable[list[int]]) -> list[str]:
    """Only episodes with the same actions and last observation are hashed in full."""
    copies = []
    for group in (group for group in groups if len(group) > 1):
        originals: dict[bytes, int] = {}
        for index in group:
            if (
                original := originals.setdefault(_content(dataset, dataset[index]), index)
            ) != index:
                copies.append((index, original))
    if not copies:
        return []
    listed = _listed([f"{index} repeats {original}" for index, original in sorted(copies)])
    return [
        f"Duplicate episodes: {len(copies):,} of {len(dataset):,} ({listed}). Held-out scores will "
        "look better than they are."
    ]


def _content(dataset: Dataset, episode: Episode) -> bytes:
    parts = [leaf_at(episode.observations, place) for place, _ in leaves(dataset.observation_space)]
    return _hash([*parts, *([] if episode.rewards is None else [episode.rewards])])


def _hash(arrays: list[np.ndarray]) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return digest.digest()


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - MAX_LISTED:,} more" if len(items) > MAX_LISTED else ""
    return ", ".join(items[:MAX_LISTED]) + more
