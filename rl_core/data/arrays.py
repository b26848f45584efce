"""Demos that a caller has in memory, as the table that students train on."""

from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Text

from ..base.alignment import align, merge_schemas
from ..base.endings import (
    Flagged,
    find_time_limit,
    find_unflagged_limit,
    marks_a_goal,
    with_time_limit,
)
from ..base.episode import Ending, Episode, EpisodeTable, tree_leaves
from ..base.errors import InputError
from ..base.monitor import warn
from ..base.schema import Part, Schema
from ..base.space_guess import as_space, describe_guess, guess_action_space
from ..base.spaces import (
    SpaceCheck,
    Tree,
    TreePath,
    build_tree,
    concatenate,
    leaf_at,
    leaves,
    map_tree,
    shape_of,
    take,
    tree_length,
)
from ..envs.config import EnvConfig
from ..envs.making import make_env

COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")


def as_table(
    demos: Any,  # a Dataset, a list of Episode, or a dict of flat arrays
    observation_space: Space | None = None,
    action_space: Space | None = None,
    env: EnvConfig | None = None,
    init: Schema | None = None,
) -> EpisodeTable:
    """A space that is not given is the dataset's, else the env's, else the init's, else a guess."""
    if hasattr(demos, "table"):
        return _with_spaces(demos.table(), observation_space, action_space)
    limit = None
    if env:
        with closing(make_env(env.for_student())) as made:
            limit = made.spec.max_episode_steps if made.spec else None
            observation_space = _given_or(observation_space, made.observation_space)
            action_space = _given_or(action_space, made.action_space)
    table = _joined(_split(demos, limit) if hasattr(demos, "keys") else list(demos))
    if known := table.schema or init:
        observation_space = _given_or(observation_space, known.observation_space)
        if action_space is None and _holds(known, table.actions):
            action_space = known.action_space
    if observation_space is None:
        observation_space = as_space(map_tree(_guess_observed, table.observations))
    if action_space is None:
        action_space = as_space(map_tree(_guess_actions, table.actions))
    table = replace(
        table,
        observation_space=observation_space,
        action_space=action_space,
        observations=_fitted("observations", table.observations, observation_space),
        actions=_fitted("actions", table.actions, action_space),
    )
    return _with_spaces(table, observation_space, action_space)


def _given_or(given: Space | None, other: Space) -> Space:
    """Not `or`, which asks a MultiDiscrete grid for its length."""
    return other if given is None else given


def _joined(episodes: list[Any]) -> EpisodeTable:
    """Its spaces are yet to be set."""
    if not episodes or not all(isinstance(episode, Episode) for episode in episodes):
        raise InputError("Give a Dataset, a list of Episode, or a dict of arrays, with some steps.")
    episodes, schema = [_checked(episode, index) for index, episode in enumerate(episodes)], None
    if all(episode.schema for episode in episodes):  # they were read from datasets
        schemas = {str(episode.schema.to_json()): episode.schema for episode in episodes}.values()
        schema = merge_schemas({f"dataset {i + 1}": each for i, each in enumerate(schemas)})
        episodes = [align(e.schema, schema, ("", "")).episode(e) for e in episodes]
    try:
        return replace(EpisodeTable.of(episodes, Space(), Space()), schema=schema)
    except (ValueError, LookupError) as error:
        raise InputError(f"The episodes differ in their columns or shapes: {error}") from None


def _with_spaces(
    table: EpisodeTable, observations: Space | None, actions: Space | None
) -> EpisodeTable:
    """Given spaces replace the table's own. A part that keeps its form keeps its names."""
    given = Schema.of(
        _given_or(observations, table.observation_space), _given_or(actions, table.action_space)
    )
    own = table.schema or given

    def named(parts: tuple[Part, ...], known: tuple[Part, ...]) -> tuple[Part, ...]:
        forms = {(part.path, part.shape, type(part.space)): part for part in known}
        return tuple(
            replace(forms.get((p.path, p.shape, type(p.space)), p), space=p.space) for p in parts
        )

    observed, acted = named(given.observations, own.observations), named(given.actions, own.actions)
    return replace(table, schema=replace(own, observations=observed, actions=acted))


def _holds(schema: Schema, actions: Tree) -> bool:
    try:
        problems = [SpaceCheck(p.space).problem(leaf_at(actions, p.path)) for p in schema.actions]
    except (LookupError, TypeError):
        return False
    return not any(problems)


def _split(arrays: Any, env_limit: int | None) -> list[Episode]:
    """At `terminals`, `timeouts` and resets. With none of them, the rows are one episode."""
    if missing := [name for name in COLUMNS[:2] if name not in arrays]:
        raise InputError(f"The arrays lack '{missing[0]}'. They have: {', '.join(arrays)}.")
    columns = {name: map_tree(np.asarray, arrays[name]) for name in COLUMNS if name in arrays}
    lengths = {name: tree_length(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"The arrays should have one row for each step, but have {lengths}.")
    if not (steps := lengths["actions"]):
        return []
    terminals, timeouts = (columns.get(name, np.zeros(steps)).ravel() != 0 for name in COLUMNS[4:])
    if "timeouts" in columns:
        single_flag = timeouts.sum() > 1 and terminals[timeouts].all()
    else:
        single_flag = "terminals" in columns
    resets = _resets(columns)
    if timeouts.any() and marks_a_goal(np.flatnonzero(terminals), np.flatnonzero(timeouts), steps):
        warn("`terminals` stays set from step to step, so episodes are cut only at `timeouts`.")
        terminals = np.zeros(steps, bool)
    if single_flag and not (timeouts | resets).any():
        timeouts = _unflagged_timeouts(columns["observations"], terminals, env_limit)
    timeouts |= resets
    episodes = []
    for start, stop in pairwise([0, *_ends(terminals | timeouts)]):
        part = take(columns, slice(start, stop))
        observations = part["observations"]
        if "next_observations" in part:
            last = take(part["next_observations"], slice(-1, None))
            observations = concatenate([observations, last])
        ending: Ending = "truncated" if timeouts[stop - 1] else "unknown"
        ending = "terminated" if terminals[stop - 1] else ending
        rewards = part["rewards"].ravel() if "rewards" in part else None
        episodes.append(Episode(observations, part["actions"], rewards, ending))
    if not single_flag:
        return episodes
    limit = find_time_limit([Flagged.of(e) for e in episodes if e.terminated], env_limit)
    if limit and limit != env_limit:
        warn(
            f"Many `terminals` come after exactly {limit:,} steps, and none later, so they are "
            "taken as time-outs. If they end the task, give `timeouts` that are all false."
        )
    return [with_time_limit(episode, limit) for episode in episodes]


def _ends(flags: np.ndarray) -> list[int]:
    return [*(np.flatnonzero(flags[:-1]) + 1).tolist(), len(flags)]


def _resets(columns: dict[str, Tree]) -> np.ndarray:
    """The rows whose next observation is not the next row's."""
    resets = np.zeros(tree_length(columns), bool)
    if "next_observations" in columns:
        seen, following = _numbers(columns["observations"]), _numbers(columns["next_observations"])
        if following.shape != seen.shape:
            raise InputError("next_observations and observations differ in shape.")
        resets[:-1] = ~np.isclose(seen[1:], following[:-1], 1e-5, 1e-6).all(axis=1)
    return resets


def _unflagged_timeouts(observations: Tree, terminals: np.ndarray, limit: int | None) -> np.ndarray:
    """The rows at which episodes reach the env's limit, or one that the observations show."""
    ends, timeouts = _ends(terminals), np.zeros(len(terminals), bool)
    if not limit and (limit := find_unflagged_limit(_numbers(observations), ends)):
        warn(
            f"The observations jump every {limit:,} steps, so episodes are taken to time out "
            "there. If they do not, give `timeouts`."
        )
    if limit:
        for start, stop in pairwise([0, *ends]):
            timeouts[start:stop][limit - 1 :: limit] = True
    return timeouts


def _numbers(observations: Tree) -> np.ndarray:  # [N, size]
    """Some values of each part, which is enough to tell a reset by."""
    parts = [np.zeros((tree_length(observations), 0), np.float32)]
    for _, values in tree_leaves(observations):
        if values.dtype.kind in "biuf":
            rows = values.reshape(len(values), -1)
            parts.append(rows[:, :: 1 + rows.shape[1] // 64].astype(np.float32))
    return np.nan_to_num(np.hstack(parts))


def _checked(episode: Episode, index: int) -> Episode:
    observations, actions = map_tree(np.asarray, (episode.observations, episode.actions))
    rewards = None if episode.rewards is None else np.asarray(episode.rewards, np.float64)
    steps, seen = len(episode), tree_length(observations)
    if not steps or seen not in (steps, steps + 1):
        raise InputError(f"Episode {index} has {steps} actions and {seen} observations.")
    if rewards is not None and not (rewards.shape == (steps,) and np.isfinite(rewards).all()):
        raise InputError(f"Episode {index} needs one finite reward for each of its {steps} steps.")
    return replace(episode, observations=observations, actions=actions, rewards=rewards)


def _fitted(name: str, values: Tree, space: Space) -> Tree:
    """In the space's shapes, as a column of one number may be [N] or [N, 1]."""
    spaces = dict(leaves(space))

    def part(path: TreePath) -> np.ndarray:
        try:
            rows, shape = leaf_at(values, path), shape_of(spaces[path])
        except (LookupError, TypeError):
            raise InputError(f"{name}: they lack the part {path[-1]!r} of {space}.") from None
        if {rows.shape[1:], shape} == {(), (1,)}:
            rows = rows.reshape(len(rows), *shape)
        check = SpaceCheck(spaces[path], float_bounds=False)
        if problem := check.problem(rows):
            raise InputError(f"{name}: row {problem[0]} {problem[1]}.")
        return rows.astype(check.dtype, copy=False) if check.whole else rows

    return build_tree(space, part)


def _guess_observed(values: np.ndarray) -> Space:
    """A policy takes numbers of any type as float32. Only bytes may be images."""
    if values.dtype.kind in "UO" and values.ndim == 1 and isinstance(values[0], str):
        return Text(256, min_length=0)  # neither its length nor its characters are enforced
    if values.dtype == np.uint8:
        return Box(0, 255, values.shape[1:], np.uint8)
    return Box(-np.inf, np.inf, values.shape[1:])


def _guess_actions(values: np.ndarray) -> Space:
    if values.dtype.kind not in "biuf":
        raise InputError("actions: row 0 is not numeric.")
    space = guess_action_space([values], None)
    if isinstance(space, Box):  # with no bounds, as `relative_to` goes where no demo did
        space = Box(-np.inf, np.inf, values.shape[1:])
    # Integers are plainly indices where they are few, and fractions are plainly amounts.
    if isinstance(space, Box) != (values.dtype.kind == "f"):
        warn(f"{describe_guess('action', space)} If that is wrong, give action_space.")
    return space
