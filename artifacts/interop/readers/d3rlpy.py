"""d3rlpy's HDF5, from its version 2 on: a few arrays for each episode."""

from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from ....rl_core.base.episode import Episode
from ...datasets.wording import damage
from ..reading import hdf5
from ..reading.arrays import check_lengths, load, one_per_row
from ..reading.source import Request, Source


def read(path: Path, request: Request) -> Source:
    file = hdf5.open_file(path, request)
    count = int(_number(file, "num_episodes"))
    if f"actions_{count}" in file:
        raise damage(count, None, f"it is there, yet num_episodes is {count}")

    def episodes() -> Iterator[Episode]:
        return (_episode(file, index) for index in range(count))

    def actions() -> Iterator[np.ndarray]:
        return (load(f"Episode {i}", hdf5.array(file, f"actions_{i}")) for i in range(count))

    # Given `done` as its terminals, d3rlpy stores every episode as terminated.
    single_flag = all(_number(file, f"terminated_{index}") for index in range(count))
    return Source("d3rlpy", episodes, None, actions=actions, single_flag=single_flag)


def _episode(file: h5py.File, index: int) -> Episode:
    parts = []  # of a tuple observation
    while (name := f"observations_{index}_{len(parts)}") in file:
        parts.append(hdf5.array(file, name))
    arrays = {name: hdf5.array(file, f"{name}_{index}") for name in ("actions", "rewards")}
    observations = tuple(parts) or hdf5.array(file, f"observations_{index}")
    arrays = arrays | {"observations": observations}
    check_lengths(index, arrays, len(arrays["actions"]))
    if (terminated := _number(file, f"terminated_{index}")) not in (0, 1):
        raise damage(index, None, f"terminated_{index} is {terminated}, which is not a flag")
    actions, rewards, observations = load(f"Episode {index}", arrays).values()
    ending = "terminated" if terminated else "truncated"
    return Episode(observations, actions, one_per_row("rewards", rewards), ending)


def _number(file: h5py.File, name: str) -> float:
    return hdf5.check_stored(hdf5.member(file, name))[()].item()
