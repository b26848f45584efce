"""What is valid in a dataset but likely to be a mistake, or to hurt a student."""

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from ...rl_core.base.actions import option_counts
from ...rl_core.base.schema import Part
from ...rl_core.base.spaces import (
    MASK_KEY,
    Tree,
    bounds,
    is_masked,
    leaf_at,
    leaves,
    tree_length,
    unit_scale,
)
from .reader import Dataset
from .wording import listed, part_label

SATURATED_SHARE = 0.5


def find_warnings(dataset: Dataset) -> list[str]:
    """One pass over the episodes."""
    schema, masked = dataset.schema, is_masked(dataset.observation_space)
    # A mask is no measurement: an action that is always allowed is no mistake.
    on_observations = [Constant("observations", p) for p in schema.observations if p.kind != "mask"]
    constant_actions = [Constant("actions", part) for part in schema.actions]
    saturations = [Saturation(part) for part in schema.actions if isinstance(part.space, Box)]
    first_with_id: dict[str, int] = {}
    copies, forbidden = [], []
    for index, episode in enumerate(dataset):
        for check in on_observations:
            check.add(leaf_at(episode.observations, check.part.path))
        for check in (*constant_actions, *saturations):
            check.add(leaf_at(episode.actions, check.part.path))
        if masked:
            masks = episode.observations[MASK_KEY]
            steps = forbidden_steps(dataset.action_space, episode.actions, masks)
            forbidden += [f"episode {index} step {step}" for step in steps]
        if (original := first_with_id.setdefault(episode.id, index)) != index:
            copies.append(f"{index} repeats {original}")

    warnings = [check.warning() for check in (*on_observations, *constant_actions)]
    if forbidden:
        warnings.append(f"Actions that their mask forbids: {listed(forbidden)}.")
    returns = dataset.returns()
    if returns is not None and len(returns) > 1 and not returns.any():
        warnings.append("Every episode's return is 0.")
    if copies:
        warnings.append(
            f"Duplicate episodes: {len(copies):,} of {len(dataset):,} ({listed(copies)}). Students "
            "weigh them more."
        )
    warnings += [saturation.warning() for saturation in saturations]
    return [warning for warning in warnings if warning]


class Constant:
    """Finds the columns that never change. An image's borders never do, so it counts as one."""

    def __init__(self, whole: str, part: Part) -> None:
        self.part, self.name, self.first = part, part_label(whole, part.path), None
        self.is_image = part.kind in ("rgb", "depth")
        self.varies = np.zeros(() if self.is_image else part.shape, bool)

    def add(self, values: np.ndarray) -> None:
        if self.first is None:
            self.first = values[0].copy()
        if not self.varies.all():
            self.varies |= (values != self.first).any(axis=None if self.is_image else 0)

    def warning(self) -> str | None:
        if self.varies.all():
            return None
        if self.varies.size == 1:
            return f"Constant column: {self.name} never changes."
        columns = [f"[{','.join(map(str, place))}]" for place in np.argwhere(~self.varies)]
        if self.part.names:
            columns = [self.part.names[i] for i in np.flatnonzero(~self.varies)]
        return f"Constant columns in {self.name}: {listed(columns)}."


class Saturation:
    """Counts the continuous actions that lie on their bounds."""

    def __init__(self, part: Part) -> None:
        low, high = bounds(part.space)
        self.centre, half_range, bounded = unit_scale(low.ravel(), high.ravel())
        self.edge = np.where(bounded & (high > low).ravel(), 0.999 * half_range, np.inf)
        self.part, self.counts, self.steps = part, np.zeros(low.size, np.int64), 0

    def add(self, actions: np.ndarray) -> None:
        self.counts += (np.abs(actions.reshape(len(actions), -1) - self.centre) >= self.edge).sum(0)
        self.steps += len(actions)

    def warning(self) -> str | None:
        shares = enumerate(self.counts / self.steps)
        if not (columns := [f"{s:.0%} of column {i}" for i, s in shares if s >= SATURATED_SHARE]):
            return None
        return (
            f"Saturated {part_label('actions', self.part.path)}: {listed(columns)} lie on a bound. "
            "They may be clipped or badly scaled."
        )


def forbidden_steps(space: Space, actions: Tree, masks: np.ndarray) -> np.ndarray:
    """The steps whose action the mask of that step does not allow."""
    steps = tree_length(actions)
    chosen = [
        (leaf_at(actions, place) - bounds(leaf)[0]).reshape(steps, -1)
        for place, leaf in leaves(space)
        if not isinstance(leaf, Box)
    ]
    counts = option_counts(space)
    flags = np.concatenate(chosen, axis=1).astype(np.int64) + np.cumsum(counts) - counts
    return np.flatnonzero(~np.take_along_axis(masks[:steps], flags, axis=1).all(axis=1))
