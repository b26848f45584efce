"""Minari datasets. The code that `env_spec` names is never imported."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Tuple

from ....rl_core.base.episode import INTERVENTION, Episode, tree_leaves
from ....rl_core.base.errors import DamagedError, InputError
from ....rl_core.base.schema import Schema
from ....rl_core.base.spaces import MASK_KEY, Tree, map_tree
from ...datasets.stream import Stream
from ...datasets.wording import damage, part_label
from ..formats import minari_folder
from ..reading import hdf5
from ..reading.arrays import one_per_row
from ..reading.features import with_mask
from ..reading.fitting import fitted, outline
from ..reading.limits import check_episode_size
from ..reading.minari_spaces import space_from_minari
from ..reading.minari_storage import ArrowStorage, Hdf5Storage, Jpegs, StoredEpisode, read_metadata
from ..reading.source import Request, Source, success_of

FACTS = ("dataset_id", "algorithm_name", "author", "code_permalink", "minari_version")


def read(path: Path, request: Request) -> Source:
    if path.is_file():
        return _read_hdf5(hdf5.open_file(path, request), request, None)
    folder = minari_folder(path) or path
    metadata = read_metadata(folder)
    if (folder / "main_data.hdf5").is_file():
        return _read_hdf5(hdf5.open_file(folder / "main_data.hdf5", request), request, metadata)
    if metadata is None:
        raise DamagedError("metadata.json is missing.")
    if "data_format" not in metadata and "total_episodes" not in metadata:
        raise InputError("It has a metadata.json, but not Minari's, and is in no known format.")
    if metadata.get("data_format") == "hdf5":
        raise DamagedError("main_data.hdf5 is missing.")
    return _source(ArrowStorage(folder), metadata, request)


def _read_hdf5(file: h5py.File, request: Request, metadata: dict[str, Any] | None) -> Source:
    if metadata is None:  # before version 0.5 it was kept in the file
        if "total_episodes" not in file.attrs:
            raise DamagedError("It is Minari's, and its metadata.json is missing.")
        metadata = {name: np.asarray(value).tolist() for name, value in file.attrs.items()}
    return _source(Hdf5Storage(file), metadata, request)


def _source(
    storage: Hdf5Storage | ArrowStorage, metadata: dict[str, Any], request: Request
) -> Source:
    observation_space = space_from_minari(metadata.get("observation_space"), request)
    action_space = space_from_minari(metadata.get("action_space"))
    count, total = metadata.get("total_episodes", len(storage.ids)), metadata.get("total_steps")
    if len(storage.ids) != count or storage.ids != list(range(count)):
        gap = next((i for i, found in enumerate(storage.ids) if i != found), len(storage.ids))
        what = "it is missing" if gap < count else "it is there"
        raise damage(min(gap, count), None, f"{what}, yet the metadata counts {count:,} episodes")

    facts: dict[str, Any] = {
        name: ", ".join(map(str, value)) if isinstance(value, list) else str(value)
        for name in FACTS
        if (value := metadata.get(name))
    }
    if isinstance(spec := metadata.get("env_spec"), str):
        facts["env_id"] = str(json.loads(spec).get("id"))

    def episodes() -> Iterator[Episode]:
        steps = 0
        for index in storage.ids:
            stored = storage.episode(index)
            columns = _columns(index, stored, (observation_space, action_space), request)
            if any(isinstance(column, Jpegs) for _, column in tree_leaves(columns)):
                facts["jpeg"] = True
            read = map_tree(np.asarray, columns)
            for name, space in (("observations", observation_space), ("actions", action_space)):
                read[name] = _shaped(index, name, read[name], space)
            episode = _episode(index, read, stored)
            steps += len(episode)
            yield episode
        if total is not None and steps != total:
            raise DamagedError(f"It holds {steps:,} steps, yet the metadata counts {total:,}.")

    ours = metadata.get("demoflow_schema")  # which our own export adds
    spaces, schema = (observation_space, action_space), Schema.from_json(ours) if ours else None
    return Source("minari", episodes, total, *spaces, schema=schema, facts=facts)


def _columns(
    index: int, stored: StoredEpisode, spaces: tuple[Space | None, Space | None], request: Request
) -> dict[str, Any]:
    """The columns to read, once their lengths and sizes are known to be right."""
    observations = _nested(stored.columns["observations"], spaces[0])
    if isinstance(observations, dict):
        observations = {key: observations[key] for key in request.wanted(observations)}
    actions = _nested(stored.columns["actions"], spaces[1])
    columns = stored.columns | {"observations": observations, "actions": actions}
    if request.masked and stored.infos.get(MASK_KEY) is not None:
        columns[MASK_KEY] = stored.infos[MASK_KEY]
    if not isinstance(first := next(tree_leaves(actions), ((), None))[1], Stream):
        raise damage(index, None, "actions is not an array of numbers")
    for (name, *path), column in tree_leaves(columns):
        shown = part_label(str(name), tuple(path))
        if column is None and name == "observations":
            raise InputError(f"{shown} does not hold numbers. Leave it out with observation_keys.")
        if column is None:
            raise damage(index, None, f"{shown} is not an array of numbers")
        steps, rows = len(first), len(column)
        wanted = steps + 1 if name in ("observations", MASK_KEY) else steps
        if rows != wanted:
            what = f"it has {steps:,} actions, so {shown} needs {wanted:,} rows, not {rows:,}"
            raise damage(index, min(rows, wanted), what)
    check_episode_size(index, (column.nbytes for _, column in tree_leaves(columns)))
    return columns


def _shaped(index: int, name: str, values: Tree, space: Space | None) -> Tree:
    """Arrow holds each row flat."""
    if (shaped := values if space is None else fitted(values, space)) is None:
        raise damage(index, None, f"its {name} have shape {outline(values)}, unlike {space}")
    return shaped


def _nested(node: Any, space: Space | None) -> Any:
    """Tuples are stored as dicts whose keys count up."""
    if not isinstance(node, dict):
        return node
    for prefix in () if isinstance(space, Dict) else ("_index_", ""):
        if set(node) == set(keys := [f"{prefix}{i}" for i in range(len(node))]):
            parts = dict(enumerate(space.spaces)) if isinstance(space, Tuple) else {}
            return tuple(_nested(node[key], parts.get(i)) for i, key in enumerate(keys))
    parts = space.spaces if isinstance(space, Dict) else {}
    return {key: _nested(part, parts.get(key)) for key, part in node.items()}


def _episode(index: int, values: dict[str, Any], stored: StoredEpisode) -> Episode:
    ends = {name: one_per_row(name, values[name]) for name in ("terminations", "truncations")}
    for name, flags in ends.items():
        if len(early := np.flatnonzero(flags[:-1])):
            raise damage(index, int(early[0]), f"{name} is set before the episode's last step")
        if not np.isin(flags[-1:], (0, 1)).all():
            raise damage(index, len(flags) - 1, f"{name} holds {flags[-1]}, which is not a flag")
    seed, task, success, source = map(stored.metadata.get, ("seed", "task", "success", "source"))
    if seed is not None and not (isinstance(seed, int) and 0 <= seed < 2**64):
        raise damage(index, None, f"its seed, {seed}, is not a whole number of 64 bits")
    terminated, truncated = (flags.any() for flags in ends.values())
    seen, steps = values["observations"], len(ends["terminations"])
    # Infos may start with a row for the reset.
    infos = {n: np.asarray(v)[-steps:] for n, v in stored.infos.items() if isinstance(v, Stream)}
    return Episode(
        with_mask(seen, values[MASK_KEY]) if MASK_KEY in values else seen,
        values["actions"],
        one_per_row("rewards", values["rewards"]),
        "terminated" if terminated else "truncated" if truncated else "unknown",
        seed,
        {INTERVENTION: infos[INTERVENTION]} if INTERVENTION in infos else {},
        task if isinstance(task, str) else None,
        bool(success) if isinstance(success, bool | np.bool_) else success_of(infos),
        source if isinstance(source, str) else None,
    )
