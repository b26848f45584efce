"""A table of logged steps: CSV, TSV, Parquet or plain .npz, in a file or a folder of shards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete

from ....rl_core.base.endings import Flagged, find_time_limit, find_unflagged_limit
from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import InputError
from ....rl_core.base.scales import check_precision
from ....rl_core.base.space_guess import guess_action_space
from ....rl_core.base.spaces import MASK_KEY, ActionMask, Tree, shape_of
from ...datasets.legend import Entry, assemble
from ..import_options import option
from ..reading.features import joined
from ..reading.source import Request, Source
from ..tables.cells import Reader
from ..tables.cutting import Cutter
from ..tables.files import Table
from ..tables.leaks import measured_leaks
from ..tables.masks import check_size, choices
from ..tables.names import usual
from ..tables.roles import Roles, find_roles, leak_refusal, starting_command, with_usual_names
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
    rows, legend = SortedRows(table, roles, options.missing != "refuse", request.warn), roles.legend
    if roles.units and not roles.time and len(table.shards) > 1:
        dates = [name for name in table.names if reader.kind(name) == "dates"]
        for name in (usual(dates, "time_key") or dates or usual(table.names, "time_key"))[:1]:
            rows.check_file_order(name, reader)
    if not options.observation_keys:
        first = (episode for episode, _ in Cutter(rows, request).episodes())
        if leaks := measured_leaks(legend["observations"], first):
            raise leak_refusal(path, options, [cells.name for cells in roles.observations], leaks)
    _check_precision(rows)
    single_flag = bool(roles.terminated and not (roles.truncated or rows.has_outcome))
    if single_flag and not (request.step_limit or roles.units or roles.time or roles.following):
        request = replace(request, env_step_limit=_unflagged_limit(rows, request))
    # Under Gymnasium's name, a flag is a time-out only at a known limit.
    named = all(cells.name.lower().startswith("terminat") for cells in roles.terminated)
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

    def actions() -> Iterator[Tree]:
        for series in rows.series(ordered=False):
            columns = rows.columns(series)["actions"]
            whole = np.isfinite(np.column_stack(columns)).all(axis=1)
            if whole.any():
                yield assemble(legend["actions"], [values[whole] for values in columns])

    observation_space, action_space = _spaces(roles, actions, request)
    return Source(
        "table",
        episodes,
        rows.count,
        observation_space,
        action_space,
        actions=actions,
        single_flag=single_flag,
        chosen=True,
        legend=legend,
    )


def _check_precision(rows: SortedRows) -> None:
    """Numbers are stored as float32. The first rows show whether that keeps their changes."""
    pieces, size = [], 0
    for series in rows.series():
        pieces.append(series[: SAMPLE_VALUES // series.values.shape[1]])
        if (size := size + len(pieces[-1])) > SAMPLE_ROWS:
            break
    if not pieces:
        return
    columns = rows.columns(joined_series(pieces, goes_on=False))
    named = {}
    for role in ("observations", "actions"):
        for entry, values in zip(rows.roles.legend[role], columns[role], strict=True):
            if "span" in entry:
                named |= {f"'{entry['name']}[{i}]'": values[:, i] for i in range(*entry["span"])}
            else:
                named[f"'{entry['name']}'"] = values
    values = np.column_stack(list(named.values()))
    targets = np.nan_to_num(np.column_stack([*columns["actions"], *columns["rewards"]]))
    whole = np.isfinite(values).all(axis=1)
    check_precision(values[whole], list(named), targets[whole])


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


def _spaces(
    roles: Roles, actions: Callable[[], Iterator[Tree]], request: Request
) -> tuple[Space, Space | None]:
    """Actions that are plain numbers are left to the importer's guess."""
    seen, acted = _parts(roles.legend["observations"]), _parts(roles.legend["actions"])
    numeric = [name for name, part in acted.items() if isinstance(part, Box)]
    masked, alone = bool(roles.masks and not request.has_env), len(acted) == 1
    if not masked and len(numeric) == len(acted):
        return _space(seen), None
    for name in numeric:
        blocks = (block if alone else block[name] for block in actions())
        kind = "discrete" if masked and alone else request.options.action_kind
        acted[name] = guess_action_space(blocks, kind)
    if masked:
        column, (size,) = roles.masks[0].name, shape_of(seen[MASK_KEY])
        if alone and numeric and isinstance(acted[numeric[0]], Discrete):
            acted[numeric[0]] = choices(actions(), column, size)
        check_size(_space(acted), column, size)
        seen[MASK_KEY] = ActionMask(size)
    return _space(seen), _space(acted)


def _parts(entries: Sequence[Entry]) -> dict[str, Space]:
    sizes, parts = dict.fromkeys((entry["part"] for entry in entries), 0), {}
    for entry in entries:
        start, stop = entry.get("span", (0, 1))
        sizes[entry["part"]] += stop - start
        if "categories" in entry:
            parts[entry["part"]] = Discrete(len(entry["categories"]))
    return {
        n: parts.get(n) or Box(-np.inf, np.inf, (size,), np.float32) for n, size in sizes.items()
    }


def _space(parts: dict[str, Space]) -> Space:
    return Dict(parts) if len(parts) > 1 else next(iter(parts.values()))
