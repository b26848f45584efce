"""A table of logged steps: CSV, TSV, Parquet or plain .npz, in a file or a folder of shards."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete

from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import InputError
from ....rl_core.base.spaces import Tree
from ...datasets.legend import Entry, assemble
from ..import_options import option
from ..reading.fitting import guess_action_space
from ..reading.source import Request, Source
from ..tables.cells import Reader
from ..tables.cutting import Cutter
from ..tables.files import FILE, Table
from ..tables.roles import find_roles, starting_command, with_usual_names
from ..tables.series import SortedRows


def read(path: Path, request: Request) -> Source:
    table = Table(path, request)
    options = with_usual_names(table.names, request.options)
    reader = Reader(table, options)
    if not options.action_key:
        raise starting_command(path, table.names, reader)
    if options.max_gap and not options.time_key:
        raise InputError(f"max_gap needs {option('time_key')}.")
    roles = find_roles(table.names, reader, options, request.warn)
    if len(table.files) > 1 and not (
        roles.units or roles.time or roles.terminated or roles.following
    ):
        request.warn(
            f"its files are read as one series. If each is an episode, set {option('episode_key')} "
            f"to {FILE}."
        )
    rows, legend = SortedRows(table, roles, options.missing != "refuse"), roles.legend

    def episodes() -> Iterator[Episode]:
        cutter = Cutter(rows, options, request.step_limit)
        for series in rows.series():
            yield from cutter.episodes(series)
        for note in cutter.notes():
            request.warn(note)

    def actions() -> Iterator[Tree]:
        for series in rows.series(ordered=False):
            columns = series.columns["actions"]
            whole = np.isfinite(np.column_stack(columns)).all(axis=1)
            if whole.any():
                yield assemble(legend["actions"], [values[whole] for values in columns])

    action_parts, action_space = _parts(legend["actions"]), None
    if any(isinstance(part, Discrete) for part in action_parts.values()):  # no guess can do those
        for name in (name for name, part in action_parts.items() if isinstance(part, Box)):
            blocks = (block[name] for block in actions())
            action_parts[name] = guess_action_space(blocks, options.action_kind)
        action_space = _space(action_parts)
    observation_space = _space(_parts(legend["observations"]))
    return Source(
        "table",
        episodes,
        rows.count,
        observation_space,
        action_space,
        actions=actions,
        chosen=True,
        legend=legend,
    )


def _parts(entries: Sequence[Entry]) -> dict[str, Space]:
    sizes, parts = dict.fromkeys((entry["part"] for entry in entries), 0), {}
    for entry in entries:
        start, stop = entry.get("span", (0, 1))
        sizes[entry["part"]] += stop - start
        numbers = Box(-np.inf, np.inf, (sizes[entry["part"]],), np.float32)
        parts[entry["part"]] = (
            Discrete(len(entry["categories"])) if "categories" in entry else numbers
        )
    return parts


def _space(parts: dict[str, Space]) -> Space:
    return Dict(parts) if len(parts) > 1 else next(iter(parts.values()))
