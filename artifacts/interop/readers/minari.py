"""Minari datasets. The code that `env_spec` names is never imported."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Tuple

from ....rl_core.base.episode import INTERVENTION, Episode, tree_leaves
from ....rl_core.base.errors import DamagedError, InputError
from ....rl_core.base.schema import Schema
from ....rl_core.base.spaces import MASK_KEY
from ...datasets.frames import Frames
from ...datasets.stream import Values
from ...datasets.wording import damage, part_label
from ..formats import minari_folder
from ..reading import hdf5
from ..reading.arrays import check_lengths, load, one_per_row
from ..reading.features import with_mask
from ..reading.fitting import fitted, outline
from ..reading.minari_spaces import space_from_minari
from ..reading.minari_storage import StoredEpisode, arrow_episode, hdf5_episode, read_metadata
from ..reading.source import Request, Source, success_of

FACTS = ("dataset_id", "algorithm_name", "author", "code_permalink", "minari_version")


def read(path: Path, request: Request) -> Source:
    metadata, numbers, stored_episode = _open(path, request)
    spaces = {
        "observations": space_from_minari(metadata.get("observation_space"), request),
        "actions": space_from_minari(metadata.get("action_space")),
    }
    count, total = metadata.get("total_episodes", len(numbers)), metadata.get("total_steps")
    # One more than there are is enough to find the first that is missing.
    for index in sorted(numbers ^ set(range(min(count, len(numbers) + 1)))):
        what = "it is there" if index in numbers else "it is missing"
        raise damage(index, None, f"{what}, yet the metadata counts {count:,} episodes")

    facts: dict[str, Any] = {
        name: ", ".join(map(str, value)) if isinstance(value, list) else str(value)
        for name in FACTS
        if (value := metadata.get(name))
    }
    if isinstance(spec := metadata.get("env_spec"), str):
        facts["env_id"] = str(json.loads(spec).get("id"))

    def episodes() -> Iterator[Episode]:
        steps = 0
        for index in range(count):
            columns, infos, about = stored_episode(index)
            columns = _wanted(index, columns, spaces, request)
            if any(isinstance(column, Frames) for _, column in tree_leaves(columns)):
                facts["jpeg"] = True  # they have lost detail, so a replay cannot compare them
            columns = load(f"Episode {index}", columns)
            for name, space in spaces.items():  # Arrow holds each row flat
                shaped = columns[name] if space is None else fitted(columns[name], space)
                if shaped is None:
                    what = f"its {name} have shape {outline(columns[name])}, unlike {space}"
                    raise damage(index, None, what)
                columns[name] = shaped
            episode = _episode(index, columns, infos, about, request.masked)
            steps += len(episode)
            yield episode
        if total is not None and steps != total:
            raise DamagedError(f"It holds {steps:,} steps, yet the metadata counts {total:,}.")

    ours = metadata.get("demoflow_schema")  # which our own export adds
    schema = Schema.from_json(ours) if ours else None
    recorded = spaces["observations"], spaces["actions"]
    return Source("minari", episodes, total, *recorded, schema=schema, facts=facts)


def _open(
    path: Path, request: Request
) -> tuple[dict[str, Any], set[int], Callable[[int], StoredEpisode]]:
    """Its metadata, the numbers of its episodes, and the function that reads one."""
    folder = path if path.is_file() else minari_folder(path) or path
    metadata, main = read_metadata(folder), path if path.is_file() else folder / "main_data.hdf5"
    if main.is_file():
        file = hdf5.open_file(main, request)
        if not metadata and "total_episodes" in file.attrs:  # before version 0.5
            metadata = {name: np.asarray(value).tolist() for name, value in file.attrs.items()}
        names = [name.removeprefix("episode_") for name in map(str, file)]
        stored_episode = partial(hdf5_episode, file)
    elif metadata.get("data_format") == "hdf5":
        raise DamagedError("main_data.hdf5 is missing.")
    else:
        names = [file.name for file in folder.iterdir()]
        stored_episode = partial(arrow_episode, folder)
    if not metadata:
        raise DamagedError("It is Minari's, and its metadata.json is missing.")
    if "data_format" not in metadata and "total_episodes" not in metadata:
        raise InputError("It has a metadata.json, but not Minari's, and is in no known format.")
    return metadata, {int(name) for name in names if re.fullmatch(r"\d+", name)}, stored_episode


def _wanted(
    index: int, columns: dict[str, Any], spaces: dict[str, Space | None], request: Request
) -> dict[str, Any]:
    """The columns to read, once they are known to hold numbers for each step."""
    columns = columns | {name: _with_tuples(columns[name], spaces[name]) for name in spaces}
    if isinstance(observations := columns["observations"], dict):
        columns["observations"] = {key: observations[key] for key in request.wanted(observations)}
    for (name, *path), column in tree_leaves(columns):
        if column is None:
            hint = " Leave it out with observation_keys." if name == "observations" else ""
            raise InputError(f"{part_label(str(name), tuple(path))} does not hold numbers.{hint}")
    _, actions = next(tree_leaves(columns["actions"]))
    for name, column in columns.items():
        rows = len(actions) + 1 if name == "observations" else len(actions)
        check_lengths(index, {name: column}, rows)
    return columns


def _with_tuples(node: Any, space: Space | None) -> Any:
    """Tuples are stored as dicts whose keys count up."""
    if not isinstance(node, dict):
        return node
    for prefix in () if isinstance(space, Dict) else ("_index_", ""):
        if set(node) == set(keys := [f"{prefix}{i}" for i in range(len(node))]):
            parts = dict(enumerate(space.spaces)) if isinstance(space, Tuple) else {}
            return tuple(_with_tuples(node[key], parts.get(i)) for i, key in enumerate(keys))
    parts = space.spaces if isinstance(space, Dict) else {}
    return {key: _with_tuples(part, parts.get(key)) for key, part in node.items()}


def _episode(
    index: int, columns: dict[str, Any], infos: dict[str, Any], about: dict[str, Any], masked: bool
) -> Episode:
    ends = {name: one_per_row(name, columns[name]) for name in ("terminations", "truncations")}
    for name, flags in ends.items():
        for step in np.flatnonzero(flags):
            if step < len(flags) - 1 or flags[step] != 1:
                what = f"{name} holds {flags[step]}, and may only be 1 at the episode's last step"
                raise damage(index, int(step), what)
    terminated, truncated = (flags.any() for flags in ends.values())
    observations, steps = columns["observations"], len(ends["terminations"])
    infos = load("infos", {name: v for name, v in infos.items() if isinstance(v, Values)})
    if masked and MASK_KEY in infos:
        check_lengths(index, {MASK_KEY: infos[MASK_KEY]}, steps + 1)
        observations = with_mask(observations, infos[MASK_KEY])
    seed, task, success, source = map(about.get, ("seed", "task", "success", "source"))
    return Episode(
        observations,
        columns["actions"],
        one_per_row("rewards", columns["rewards"]),
        "terminated" if terminated else "truncated" if truncated else "unknown",
        seed if isinstance(seed, int) and 0 <= seed < 2**64 else None,  # it may be the text "None"
        # Infos may start with a row for the reset.
        {INTERVENTION: infos[INTERVENTION][-steps:]} if INTERVENTION in infos else {},
        task if isinstance(task, str) else None,
        success if isinstance(success, bool) else success_of(infos),
        source if isinstance(source, str) else None,
    )
