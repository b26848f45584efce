"""What is valid in a dataset but likely to be a mistake, or to hurt a student."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from ...rl_core.base.actions import option_counts
from ...rl_core.base.episode import Episode
from ...rl_core.base.errors import InputError
from ...rl_core.base.spaces import (
    MASK_KEY,
    ActionMask,
    SpaceCheck,
    Tree,
    bounds,
    is_image,
    is_masked,
    leaf_at,
    leaves,
    stack,
    tree_length,
    unit_scale,
)
from ...rl_core.envs.config import EnvConfig
from ...rl_core.envs.making import make_env
from .reader import Dataset
from .stream import blocks_of

SATURATED_SHARE = 0.5
# Envs overstep their own bounds now and then. Data that does so half of the time is not the env's.
STRAY_SHARE, FOREIGN_SHARE = 0.01, 0.5
PROBED_STEPS = 200
MAX_LISTED = 8


def find_warnings(dataset: Dataset) -> list[str]:
    """One pass over the episodes."""
    observed, acted = (
        {name + "".join(f"[{key!r}]" for key in place): (place, leaf) for place, leaf in leaves(of)}
        for name, of in (
            ("observations", dataset.observation_space),
            ("actions", dataset.action_space),
        )
    )
    # A mask is no measurement: an action that is always allowed is no mistake.
    measured = {name for name, (_, leaf) in observed.items() if not isinstance(leaf, ActionMask)}
    pictures = {name for name, (_, leaf) in observed.items() if is_image(leaf)}
    firsts: dict[str, np.ndarray] = {}
    varies: dict[str, np.ndarray] = {}
    alike: dict[bytes, list[int]] = defaultdict(list)
    saturations = {
        n: Saturation(n, leaf) for n, (_, leaf) in acted.items() if isinstance(leaf, Box)
    }
    forbidden: list[str] = []
    for index, episode in enumerate(dataset):
        if is_masked(dataset.observation_space):
            masks = episode.observations[MASK_KEY]
            steps = forbidden_steps(dataset.action_space, episode.actions, masks)
            forbidden += [f"episode {index} step {step}" for step in steps]
        seen = {name: leaf_at(episode.observations, at) for name, (at, _) in observed.items()}
        actions = {name: leaf_at(episode.actions, at) for name, (at, _) in acted.items()}
        for name, values in ({n: v for n, v in seen.items() if n in measured} | actions).items():
            first, image = firsts.setdefault(name, values[0].copy()), name in pictures
            known = varies.setdefault(name, np.zeros(() if image else first.shape, bool))
            if not known.all():  # a picture's borders never change, so it counts as one column
                known |= (values != first).any(axis=None if image else 0)
        for name, saturation in saturations.items():
            saturation.add(actions[name])
        alike[_hash([*actions.values(), *(values[-1] for values in seen.values())])].append(index)

    warnings = [_constant(name, ~known) for name, known in varies.items() if not known.all()]
    if forbidden:
        warnings.append(f"Actions that their mask forbids: {_listed(forbidden)}.")
    returns = dataset.returns()
    if returns is not None and len(returns) > 1 and not returns.any():
        warnings.append("Every episode's return is 0.")
    saturated = [text for saturation in saturations.values() for text in saturation.warnings()]
    return warnings + _duplicates(dataset, alike.values()) + saturated


class Saturation:
    """Counts the continuous actions that lie on their bounds."""

    def __init__(self, name: str, space: Box) -> None:
        low, high = bounds(space)
        self.centre, half_range, bounded = unit_scale(low.ravel(), high.ravel())
        self.edge = np.where(bounded & (high > low).ravel(), 0.999 * half_range, np.inf)
        self.name, self.counts, self.steps = name, np.zeros(low.size, np.int64), 0

    def add(self, actions: np.ndarray) -> None:
        self.counts += (np.abs(actions.reshape(len(actions), -1) - self.centre) >= self.edge).sum(0)
        self.steps += len(actions)

    def warnings(self) -> list[str]:
        shares = self.counts / self.steps
        if not len(columns := np.flatnonzero(shares >= SATURATED_SHARE)):
            return []
        listed = _listed([f"{shares[i]:.0%} of column {i}" for i in columns])
        cause = "They may be clipped or badly scaled."
        return [f"Saturated {self.name}: {listed} lie on a bound. {cause}"]


class Strays:
    """Counts the values that lie outside a space's bounds, column by column."""

    def __init__(self, space: Space, name: str = "observations") -> None:
        self.name = name
        self._checks = {place: SpaceCheck(leaf) for place, leaf in leaves(space)}
        self._counts = {place: np.zeros(c.shape, np.int64) for place, c in self._checks.items()}
        self._rows = 0

    def add(self, observations: Tree) -> None:
        self._rows += tree_length(observations)
        for place, check in self._checks.items():
            values = leaf_at(observations, place)
            if check.any_byte and values.dtype == np.uint8:
                continue
            for block in blocks_of(values):
                self._counts[place] += ((block < check.low) | (block > check.high)).sum(0)

    def excuse(self, other: "Strays") -> None:
        """Forget the columns in which the other's values stray too."""
        for place, counts in other._counts.items():
            self._counts[place] *= counts == 0

    def warnings(self, owner: str, least: float = STRAY_SHARE) -> list[str]:
        found = []
        for place, counts in self._counts.items():
            shares = counts.ravel() / max(1, self._rows)
            if len(columns := np.flatnonzero(shares >= least)):
                name = self.name + "".join(f"[{key!r}]" for key in place)
                listed = _listed([f"{shares[i]:.0%} of column {i}" for i in columns])
                found.append(
                    f"In {name}, {listed} lie outside the space of {owner}. They may be in other "
                    "units, in another order, or from another env."
                )
        return found


def check_strays(strays: Strays, config: EnvConfig, warn: Callable[[str], None]) -> None:
    """Refuse values that often lie outside the env's space, unless the env's own do."""
    owner = f"the env '{config.id}'"
    if strays.name == "observations" and strays.warnings(owner):
        strays.excuse(_own_strays(config))
    if foreign := strays.warnings(owner, FOREIGN_SHARE):
        raise InputError(f"{foreign[0]} If they are right, widen the env's space.")
    for warning in strays.warnings(owner):
        warn(warning)


def _own_strays(config: EnvConfig) -> Strays:
    """Under random actions. Some envs state bounds that are false, as Meta-World does."""
    with closing(make_env(config.for_student())) as env:
        strays, ended = Strays(env.observation_space), True
        env.action_space.seed(0)
        for step in range(PROBED_STEPS):
            if ended or is_masked(env.observation_space):  # a random action may be forbidden
                observation, ended = env.reset(seed=step)[0], False
            else:
                observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
                ended = terminated or truncated
            strays.add(stack([observation]))
    return strays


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
        f"Duplicate episodes: {len(copies):,} of {len(dataset):,} ({listed}). Students weigh them "
        "more."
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
