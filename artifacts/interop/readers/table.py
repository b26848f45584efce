"""A table of logged steps: CSV, TSV, Parquet or plain .npz, in a file or a folder of shards."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict

from ....rl_core.base.endings import Flagged, find_time_limit, find_unflagged_limit
from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import InputError
from ....rl_core.base.scales import check_precision
from ....rl_core.base.schema import Schema
from ....rl_core.base.space_guess import guess_action_space
from ....rl_core.base.spaces import Tree, leaf_at
from ..import_options import option
from ..reading.features import joined
from ..reading.source import Request, Source
from ..tables.cells import Reader
from ..tables.columns import assemble, describe
from ..tables.cutting import Cutter
from ..tables.files import Table
from ..tables.leaks import measured_leaks
from ..tables.masks import masked_space
from ..tables.names import usual
from ..tables.roles import find_roles, leak_refusal, starting_command, with_usual_names
from ..tables.series import SortedRows
from ..tables.series import joined as joined_series

SAMPLE_VALUES, SAMPLE_ROWS = 2**21, 2000


def read(path: Path, request: Request) -> Source:
    table = Table(path, request)
    options = with_usual_names(table.names, request.options)
    request = replace(request, options=options)
    reader = Reader(table, request)
    if not options.action_key:
        raise starting_command(path, table.names, reader)
    if options.max_gap and not options.time_key:
        raise InputError(f"max_gap needs {option('time_key')}.")
    roles = find_roles(path, table.names, reader, request)
    if others := table.files_without(roles.actions[0].name):
        raise InputError(
            f"{others[0]} has no column '{roles.actions[0].name}'. If it is no part of the table, "
            "move it out of the folder, or start its name with _."
        )
    rows = SortedRows(table, roles, options.missing != "refuse", request.warn)
    if roles.units and not roles.time and len(table.shards) > 1:
        dates = [name for name in table.names if reader.kind(name) == "dates"]
        for name in (usual(dates, "time_key") or dates or usual(table.names, "time_key"))[:1]:
            rows.check_file_order(name, reader)
    if not options.observation_keys:
        first = (episode for episode, _ in Cutter(rows, request).episodes())
        if leaks := measured_leaks(roles.observations, first):
            raise leak_refusal(path, options, [column.name for column in roles.observations], leaks)
    _check_precision(rows)
    single_flag = bool(roles.terminated and not (roles.truncated or rows.has_outcome))
    if single_flag and not (request.step_limit or roles.units or roles.time or roles.following):
        request = replace(request, env_step_limit=_unflagged_limit(rows, request))
    # Under Gymnasium's name, a flag is a time-out only at a known limit.
    named = all(column.name.lower().startswith("terminat") for column in roles.terminated)
    single_flag &= bool(request.step_limit or not named)

    @cache
    def time_limit() -> int | None:
        ended = ((e, steps) for e, steps in Cutter(rows, request).episodes() if e.terminated)
        flagged = [replace(Flagged.of(episode), length=steps) for episode, steps in ended]
        return options.max_episode_steps or find_time_limit(flagged, request.env_step_limit)

    def episodes() -> Iterator[Episode]:
        cutter = Cutter(rows, request)
        for episode, steps in cutter.episodes():
            # The importer knows a time-out by its length, which a cut has made too short.
            cut = single_flag and episode.terminated and steps > len(episode)
            if cut and steps == time_limit():
                if steps != request.step_limit:
                    request.warn(f"a flag {steps:,} rows after the last is taken as a time-out.")
                episode = replace(episode, ending="truncated")
            yield episode
        for note in cutter.notes():
            request.warn(note)

    # No rate: time stamps tell how often a logger wrote, which need not be how often anyone acted.
    schema = Schema(
        describe(roles.observations, "observation"), describe(roles.actions, "action", "action.")
    )
    return Source(
        "table",
        episodes,
        rows.count,
        schema.observation_space,
        _action_space(rows, schema, request),
        actions=partial(_actions, rows),
        single_flag=single_flag,
        chosen=True,
        schema=schema,
    )


def _actions(rows: SortedRows) -> Iterator[Tree]:
    for series in rows.series(ordered=False):
        values = rows.by_role(series)["actions"]
        if (whole := np.isfinite(values).all(axis=1)).any():
            yield assemble(rows.roles.actions, values[whole])


def _action_space(rows: SortedRows, schema: Schema, request: Request) -> Space | None:
    """None for plain numbers, which are left to the importer's guess."""
    masks = [] if request.has_env else rows.roles.masks
    if not masks and not any(part.categories for part in schema.actions):
        return None
    spaces = {}
    for part in schema.actions:
        kind = "discrete" if masks and not part.path else request.options.action_kind
        logged = (leaf_at(block, part.path) for block in _actions(rows))
        spaces[part.path] = part.space if part.categories else guess_action_space(logged, kind)
    space = spaces[()] if () in spaces else Dict({str(key): s for (key,), s in spaces.items()})
    numbered = None if schema.actions[0].categories else _actions(rows)
    return masked_space(space, masks, numbered) if masks else space


def _check_precision(rows: SortedRows) -> None:
    """Numbers are stored as float32. The first rows show whether that keeps their changes."""
    pieces, size = [], 0
    for series in rows.series():
        pieces.append(series[: SAMPLE_VALUES // series.values.shape[1]])
        if (size := size + len(pieces[-1])) > SAMPLE_ROWS:
            break
    if not pieces:
        return
    sample = rows.by_role(joined_series(pieces, goes_on=False))
    columns = (*rows.roles.observations, *rows.roles.actions)
    names = [f"'{name}'" for column in columns for name in column.elements]
    values = np.hstack([sample["observations"], sample["actions"]])
    targets = np.nan_to_num(np.hstack([sample["actions"], sample["rewards"]]))
    whole = np.isfinite(values).all(axis=1)
    check_precision(values[whole], names, targets[whole])


def _unflagged_limit(rows: SortedRows, request: Request) -> int | None:
    """For a log that marks no time-outs, the step limit that its first observations show."""
    runs, size = [], 0
    for episode, _ in Cutter(rows, request).episodes():
        runs.append(joined(episode.observations))
        if (size := size + runs[-1].size) > SAMPLE_VALUES:
            break
    ends = np.cumsum([len(run) for run in runs]).tolist()
    if limit := find_unflagged_limit(np.concatenate(runs), ends) if runs else None:
        request.warn(
            f"its observations jump every {limit:,} steps, so episodes are taken to time out "
            f"there. If they do not, set {option('max_episode_steps')}."
        )
    return limit
