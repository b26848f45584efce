"""Demos that a caller has in memory, as the table that students train on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Protocol, runtime_checkable

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from ..base.episode import Episode, EpisodeTable
from ..base.errors import InputError
from ..base.packing import Packer
from ..base.spaces import SpaceCheck, Tree, concatenate, leaf_at, map_tree, take, tree_length

ENDINGS = {"terminals": "terminated", "timeouts": "truncated"}


@runtime_checkable
class Stored(Protocol):
    """A Dataset."""

    def table(self) -> EpisodeTable: ...


def as_table(
    demos: Sequence[Episode] | Mapping[str, Any],
    observation_space: Space | None = None,
    action_space: Space | None = None,
) -> EpisodeTable:
    if isinstance(demos, Stored):
        table = demos.table()
        return replace(
            table,
            observation_space=observation_space or table.observation_space,
            action_space=action_space or table.action_space,
        )
    episodes: list[Any] = _split(demos) if hasattr(demos, "keys") else list(demos)
    if not episodes or not all(isinstance(episode, Episode) for episode in episodes):
        raise InputError("Give a Dataset, a list of Episode, or a dict of arrays, with some steps.")
    episodes = [_checked(episode, index) for index, episode in enumerate(episodes)]
    try:
        observations = concatenate([episode.observations for episode in episodes])
        actions = concatenate([episode.actions for episode in episodes])
    except (ValueError, LookupError) as error:
        raise InputError(
            f"The episodes' observations or actions differ in shape: {error}"
        ) from None
    spaces = observation_space or _space_of(observations), action_space or _space_of(actions, True)
    for name, space, values in zip(
        ("observations", "actions"), spaces, (observations, actions), strict=True
    ):
        for part in Packer(space).parts:
            if problem := SpaceCheck(part.space, False).problem(leaf_at(values, part.path)):
                raise InputError(f"{name}: row {problem[0]} {problem[1]}.")
    return EpisodeTable.of(episodes, *spaces)


def _split(arrays: Any) -> list[Episode]:
    """At `terminals` and `timeouts`. Without either, the rows are one episode."""
    if missing := [name for name in ("observations", "actions") if name not in arrays]:
        raise InputError(f"The arrays lack '{missing[0]}'. They have: {', '.join(arrays)}.")
    names = ("observations", "actions", "rewards", "next_observations", *ENDINGS)
    columns = {name: map_tree(np.asarray, arrays[name]) for name in names if name in arrays}
    lengths = {name: tree_length(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"The arrays should have one row for each step, but have {lengths}.")
    flags = {ending: columns[n].ravel() != 0 for n, ending in ENDINGS.items() if n in columns}
    ends = {int(row) + 1 for flagged in flags.values() for row in np.flatnonzero(flagged)}
    episodes = []
    for start, stop in pairwise(sorted({0, *ends, lengths["actions"]})):
        part = take(columns, slice(start, stop))
        observations = part["observations"]
        if "next_observations" in part:
            last = take(part["next_observations"], slice(-1, None))
            observations = concatenate([observations, last])
        ending: Any = next((name for name in flags if flags[name][stop - 1]), "unknown")
        rewards = part["rewards"].ravel() if "rewards" in part else None
        episodes.append(Episode(observations, part["actions"], rewards, ending))
    return episodes


def _checked(episode: Episode, index: int) -> Episode:
    observations, actions = (
        map_tree(np.asarray, x) for x in (episode.observations, episode.actions)
    )
    rewards = None if episode.rewards is None else np.asarray(episode.rewards, np.float64)
    steps, seen = len(episode), tree_length(observations)
    if not steps or seen not in (steps, steps + 1):
        raise InputError(f"Episode {index} has {steps} actions and {seen} observations.")
    if rewards is not None and not (rewards.shape == (steps,) and np.isfinite(rewards).all()):
        raise InputError(f"Episode {index} needs one finite reward for each of its {steps} steps.")
    return replace(episode, observations=observations, actions=actions, rewards=rewards)


def _space_of(values: Tree, are_actions: bool = False) -> Space:
    """Whole-numbered actions are choices. No bounds are made up for other numbers."""
    if isinstance(values, dict):
        return Dict({key: _space_of(part, are_actions) for key, part in values.items()})
    if isinstance(values, tuple):
        return Tuple([_space_of(part, are_actions) for part in values])
    shape, kind = values.shape[1:], values.dtype.kind
    if are_actions and kind in "biu":
        first = np.minimum(values.min(0).astype(np.int64), 0)
        counts = values.max(0).astype(np.int64) - first + 1
        if not shape:
            return Discrete(int(counts), start=int(first))
        return MultiBinary(shape) if kind == "b" else MultiDiscrete(counts, start=first)
    if values.dtype == np.uint8:
        return Box(0, 255, shape, np.uint8)
    return Box(-np.inf, np.inf, shape)
