"""robomimic's HDF5, which Isaac Lab and LIBERO also write: a group for each demo."""

import re
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import DamagedError, InputError, suggest
from ..reading import hdf5
from ..reading.absent import what_is_there
from ..reading.arrays import one_per_row
from ..reading.features import as_action, as_reward, choose
from ..reading.source import Request, Source


def read(path: Path, request: Request) -> Source:
    file, options = hdf5.open_file(path, request), request.options
    data = hdf5.group(file, "data")
    demos = {
        n: hdf5.group(data, name) for name in map(str, data) if (n := _number(name)) is not None
    }
    if not demos:
        raise DamagedError("It holds no demos.")
    chosen = _mask(file, options.filter_key) if options.filter_key else set(demos)
    first = demos[min(demos)]
    if "obs" not in first:
        raise InputError(
            "It holds the simulator's states, and no observations. Make them first with "
            "robomimic's dataset_states_to_obs.py."
        )
    others = [key for key in hdf5.arrays_in(first) if not key.startswith("next_obs/")]
    action = choose(others, options.action_key or "actions", "action_key")
    reward = choose(others, options.reward_key or ["rewards"] * ("rewards" in first), "reward_key")
    observed = {n: set(hdf5.arrays_in(hdf5.group(demos[n], "obs"))) for n in chosen & set(demos)}
    if not observed:
        raise DamagedError(f"It holds none of the demos that '{options.filter_key}' lists.")
    lacking = {
        key: {n for n in observed if key not in observed[n]}
        for key in request.wanted(sorted(set.union(*observed.values())))
    }
    numbers, keys = what_is_there(request, observed, chosen - set(demos), lacking)

    def columns(arrays: dict[str, h5py.Dataset], names: list[str]) -> dict[str, np.ndarray]:
        return {name: np.asarray(hdf5.rows_of(arrays[name])) for name in names}

    def episodes() -> Iterator[Episode]:
        for number in numbers:
            arrays = hdf5.arrays_in(demos[number])
            has_last = all(f"next_obs/{key}" in arrays for key in keys)
            observations = {
                key: hdf5.rows_of(
                    arrays[f"obs/{key}"],
                    hdf5.checked(arrays[f"next_obs/{key}"])[-1] if has_last else None,
                )
                for key in keys
            }
            steps = columns(arrays, [feature.key for feature in (*action, *reward)])
            # `dones` is set on every successful step, so it does not tell how a demo ended.
            flags = columns(arrays, ["dones"] * ("dones" in first))
            extras = {name: one_per_row(name, values) != 0 for name, values in flags.items()}
            yield Episode(
                observations, as_action(action, steps), as_reward(reward, steps), extras=extras
            )

    def actions() -> Iterator[np.ndarray]:
        names = [feature.key for feature in action]
        return (as_action(action, columns(hdf5.arrays_in(demos[n]), names)) for n in numbers)

    steps = sum(len(demos[number][action[0].key]) for number in numbers)  # type: ignore[arg-type]
    return Source("robomimic", episodes, steps, actions=actions, facts={"observation_keys": keys})


def _number(name: str | bytes | None) -> int | None:
    found = re.fullmatch(r"demo_(\d+)", name.decode() if isinstance(name, bytes) else str(name))
    return int(found[1]) if found else None


def _mask(file: h5py.File, name: str) -> set[int]:
    masks = list(map(str, hdf5.group(file, "mask"))) if "mask" in file else []
    if name not in masks:
        raise InputError(f"filter_key: it has no mask '{name}'. {suggest(name, masks)}".strip())
    if not isinstance(names := hdf5.member(hdf5.group(file, "mask"), name), h5py.Dataset):
        raise DamagedError(f"mask/{name} is not a list of demos.")
    return {number for text in hdf5.checked(names)[()] if (number := _number(text)) is not None}
