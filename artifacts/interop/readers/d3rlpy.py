"""d3rlpy's HDF5, from its version 2 on: a few arrays for each episode."""

from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import DamagedError
from ...datasets.wording import damage
from ..reading import hdf5
from ..reading.arrays import one_per_row, row_count
from ..reading.limits import MAX_PARTS, check_episode_size, check_limit
from ..reading.source import Request, Source


def read(path: Path, request: Request) -> Source:
    file = hdf5.open_file(path, request)
    count = int(_number(file, "num_episodes"))
    if f"actions_{count}" in file:
        raise damage(count, None, f"it is there, yet num_episodes is {count}")

    def episodes() -> Iterator[Episode]:
        return (_episode(file, index) for index in range(count))

    def actions() -> Iterator[np.ndarray]:
        return (_arrays(file, i, [f"actions_{i}"])[0] for i in range(count))

    # Given `done` as its terminals, d3rlpy stores every episode as terminated.
    flags = (f"terminated_{index}" for index in range(count))
    single_flag = all(name in file and _number(file, name) for name in flags)
    return Source("d3rlpy", episodes, None, actions=actions, single_flag=single_flag)


def _episode(file: h5py.File, index: int) -> Episode:
    parts = []  # of a tuple observation
    while (name := f"observations_{index}_{len(parts)}") in file:
        parts.append(name)
        check_limit("An observation", len(parts), MAX_PARTS, "parts")
    names = [f"actions_{index}", f"rewards_{index}", *(parts or [f"observations_{index}"])]
    actions, rewards, *observations = _arrays(file, index, names)
    if (terminated := _number(file, f"terminated_{index}")) not in (0, 1):
        raise damage(index, None, f"terminated_{index} is {terminated}, which is not a flag")
    return Episode(
        tuple(observations) if parts else observations[0],
        actions,
        one_per_row(f"rewards_{index}", rewards),
        "terminated" if terminated else "truncated",
    )


def _arrays(file: h5py.File, index: int, names: list[str]) -> list[np.ndarray]:
    if missing := [name for name in names if name not in file]:
        raise damage(index, None, f"{missing[0]} is missing")
    arrays = {name: hdf5.array(file, name) for name in names}
    check_episode_size(index, (array.nbytes for array in arrays.values()))
    steps = row_count(names[0], arrays[names[0]])
    for name, array in arrays.items():
        if (rows := row_count(name, array)) != steps:
            what = f"it has {steps:,} actions but {name} has {rows:,} rows"
            raise damage(index, min(rows, steps), what)
    return [array[()] for array in arrays.values()]


def _number(file: h5py.File, name: str) -> float:
    array = hdf5.array(file, name)
    if array.size != 1:
        raise DamagedError(f"{name} is not one number.")
    return np.asarray(array[()]).item()
