"""What is valid in a dataset but likely to be a mistake, or to hurt a student."""

from collections.abc import Iterator

import numpy as np
from gymnasium.spaces import Box

from ...rl_core.base.schema import Part
from ...rl_core.base.spaces import bounds, leaf_at, unit_scale
from .frames import Frames
from .reader import Dataset
from .wording import listed, matched_by_position, part_label

SATURATED_SHARE = 0.5


def find_warnings(dataset: Dataset) -> Iterator[str]:
    if unnamed := dataset.provenance.get("unnamed_sources"):
        yield matched_by_position(unnamed)
    # A mask is no measurement: an action that is always allowed is no mistake. Nor is one sentence.
    observed = [part for part in dataset.schema.observations if part.kind not in ("mask", "text")]
    varies = {part.path: np.zeros(part.shape, bool) for part in observed}
    first = dataset.episode(0, decode=False).observations
    first = {path: leaf_at(first, path)[0] for path in varies}
    first_with_id: dict[str, int] = {}
    copies = []
    for index in range(len(dataset)):
        episode = dataset.episode(index, decode=False)
        for path in varies:
            values, start = leaf_at(episode.observations, path), first[path]
            if not isinstance(values, Frames):
                varies[path] |= (values != start).any(0)
            elif not varies[path].any():  # one change is enough, so nearly nothing is decoded
                varies[path] |= any((image != start).any() for image in values)
        if (original := first_with_id.setdefault(episode.id, index)) != index:
            copies.append(f"{index} repeats {original}")

    for part in observed:
        yield from _constant("observations", part, varies[part.path])
    returns = dataset.returns()
    if returns is not None and len(returns) > 1 and not returns.any():
        yield "Every episode's return is 0."
    if copies:
        yield (
            f"Duplicate episodes: {len(copies):,} of {len(dataset):,} ({listed(copies)}). Students "
            "weigh them more."
        )
    actions = dataset.actions()
    for part in dataset.schema.actions:
        values = leaf_at(actions, part.path)
        yield from _constant("actions", part, (values != values[0]).any(0))
        if isinstance(part.space, Box):
            yield from _saturated(part, values)


def _constant(whole: str, part: Part, varies: np.ndarray) -> Iterator[str]:
    """An image's borders never change, so it counts as one column."""
    label = part_label(whole, part.path)
    if varies.size == 1 or part.kind in ("rgb", "depth"):
        if not varies.any():
            yield f"Constant column: {label} never changes."
    elif not varies.all():
        names = part.names or [str(list(place)) for place in np.ndindex(part.shape)]
        yield f"Constant columns in {label}: {listed([names[i] for i in np.flatnonzero(~varies)])}."


def _saturated(part: Part, actions: np.ndarray) -> Iterator[str]:
    low, high = bounds(part.space)
    centre, half_range, bounded = unit_scale(low, high)
    on_bound = (np.abs(actions - centre) >= 0.999 * half_range) & bounded & (high > low)
    shares = enumerate(on_bound.mean(0).flat)
    if columns := [f"{share:.0%} of column {i}" for i, share in shares if share >= SATURATED_SHARE]:
        yield (
            f"Saturated {part_label('actions', part.path)}: {listed(columns)} lie on a bound. "
            "They may be clipped or badly scaled."
        )
