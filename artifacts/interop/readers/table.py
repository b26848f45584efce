"""A table of logged steps: CSV, TSV, Parquet or plain .npz, in a file or a folder of shards."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from gymnasium import Space

from ....rl_core.base.endings import Flagged, find_time_limit, find_unflagged_limit
from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import InputError
from ....rl_core.base.scales import check_precision
from ....rl_core.base.schema import Schema
from ....rl_core.base.space_guess import as_space, guess_action_space
from ....rl_core.base.spaces import Tree, build_tree, leaf_at
from ..import_options import ImportOptions, option
from ..reading.features import joined
from ..reading.source import Request, Source
from ..tables.cells import Reader
from ..tables.columns import assemble, describe
from ..tables.cutting import Cutter
from ..tables.files import Table
from ..tables.leaks import SAMPLE_STEPS, leak_refusal, measured_leaks
from ..tables.masks import masked_space
from ..tables.overlaps import check_file_order
from ..tables.roles import find_roles
from ..tables.series import Steps

SAMPLE_VALUES, SAMPLE_ROWS = 2**21, 20_000
D4RL_NAMES = {
    "observation_keys": "observations",
    "next_observation_keys": "next_observations",
    "action_key": "actions",
    "reward_key": "rewards",
    "terminated_key": "terminals",
    "truncated_key": "timeouts",
}


def read(path: Path, request: Request) -> Source:
    if request.options.max_gap and not request.options.time_key:
        raise InputError(f"max_gap needs {option('time_key')}.")
    table = Table(path, request)
    options = _with_d4rl_names(table.names, request.options)
    request = replace(request, options=options)
    reader = Reader(table, request)
    roles = find_roles(path, table.names, reader, request)
    if others := table.files_without(roles.actions[0].name):
        raise InputError(
            f"{others[0]} has no column '{roles.actions[0].name}'. If it is no part of the table, "
            "move it out of the folder, or start its name with _."
        )
    steps = Steps(table, roles, request)
    if roles.units and not roles.time and len(table.shards) > 1:
        check_file_order(table, reader)
    if not options.observation_keys:
        episodes = list(_first_episodes(steps, request, SAMPLE_STEPS))
        if leaks := measured_leaks(roles.observations, episodes):
            raise leak_refusal(path, options, [column.name for column in roles.observations], leaks)
    _check_precision(steps)
    single_flag = bool(roles.terminated and not (roles.truncated or steps.has_outcome))
    if single_flag and not (
        request.step_limit or roles.units or roles.time or roles.next_observations
    ):
        request = replace(request, env_step_limit=_unflagged_limit(steps, request))
    # Under Gymnasium's name, a flag is a time-out only at a known limit.
    if all(column.name.lower().startswith("terminat") for column in roles.terminated):
        single_flag &= bool(request.step_limit)

    # No rate: time stamps tell how often a logger wrote, which need not be how often anyone acted.
    schema = Schema(
        describe(roles.observations, "observation"), describe(roles.actions, "action", "action.")
    )
    return Source(
        "table",
        partial(_episodes, steps, request, single_flag),
        table.one("SELECT count(*) FROM steps")[0],
        schema.observation_space,
        _action_space(steps, schema, request),
        actions=partial(_actions, steps),
        single_flag=single_flag,
        chosen=True,
        schema=schema,
    )


def _with_d4rl_names(names: Sequence[str], options: ImportOptions) -> ImportOptions:
    if options.action_key or not {"observations", "actions"} <= set(names):
        return options
    found = {role: (name,) for role, name in D4RL_NAMES.items() if name in names}
    if options.observation_keys:
        found.pop("next_observation_keys", None)
    return options.model_copy(update=found | options.model_dump(exclude_defaults=True))


def _episodes(steps: Steps, request: Request, single_flag: bool) -> Iterator[Episode]:
    @cache
    def time_limit() -> int | None:
        ended = ((e, elapsed) for e, elapsed in Cutter(steps, request).episodes() if e.terminated)
        flagged = [replace(Flagged.of(episode), length=elapsed) for episode, elapsed in ended]
        return request.options.max_episode_steps or find_time_limit(flagged, request.env_step_limit)

    cutter = Cutter(steps, request)
    for episode, elapsed in cutter.episodes():
        # The importer knows a time-out by its length, which a cut has made too short.
        was_cut = single_flag and episode.terminated and elapsed > len(episode)
        if was_cut and elapsed == time_limit():
            if elapsed != request.step_limit:
                request.warn(f"a flag {elapsed:,} rows after the last is taken as a time-out.")
            episode = replace(episode, ending="truncated")
        yield episode
    for note in cutter.notes():
        request.warn(note)


def _actions(steps: Steps) -> Iterator[Tree]:
    for rows in steps.batches():
        if (whole := np.isfinite(rows["actions"]).all(axis=1)).any():
            yield assemble(steps.roles.actions, rows["actions"][whole])


def _action_space(steps: Steps, schema: Schema, request: Request) -> Space | None:
    """None for plain numbers, which are left to the importer's guess."""
    masks = [] if request.has_env else steps.roles.masks
    if not masks and not any(part.categories for part in schema.actions):
        return None
    spaces = {}
    for part in schema.actions:
        kind = "discrete" if masks and not part.path else request.options.action_kind
        logged = (leaf_at(block, part.path) for block in _actions(steps))
        spaces[part.path] = part.space if part.categories else guess_action_space(logged, kind)
    space = as_space(build_tree(schema.action_space, spaces.__getitem__))
    numbered = None if schema.actions[0].categories else _actions(steps)
    return masked_space(space, masks, numbered) if masks else space


def _check_precision(steps: Steps) -> None:
    """Numbers are stored as float32. The first rows show whether that keeps their changes."""
    columns = (*steps.roles.observations, *steps.roles.actions)
    names = [f"'{name}'" for column in columns for name in column.elements]
    for rows in steps.batches(limit=min(SAMPLE_ROWS, SAMPLE_VALUES // len(names))):
        values = np.hstack([rows["observations"], rows["actions"]])
        targets = np.nan_to_num(np.hstack([rows["actions"], rows["rewards"]]))
        whole = np.isfinite(values).all(axis=1)
        check_precision(values[whole], names, targets[whole])


def _first_episodes(steps: Steps, request: Request, rows: int) -> Iterator[Episode]:
    for episode, _ in Cutter(steps, request).episodes():
        yield episode
        if (rows := rows - len(episode)) < 0:
            return


def _unflagged_limit(steps: Steps, request: Request) -> int | None:
    """For a log that marks no time-outs, the step limit that its first observations show."""
    episodes = _first_episodes(steps, request, SAMPLE_VALUES // len(steps.elements))
    runs = [joined(episode.observations) for episode in episodes]
    ends = np.cumsum([len(run) for run in runs]).tolist()
    if limit := find_unflagged_limit(np.concatenate(runs), ends) if runs else None:
        request.warn(
            f"its observations jump every {limit:,} steps, so episodes are taken to time out "
            f"there. If they do not, set {option('max_episode_steps')}."
        )
    return limit
