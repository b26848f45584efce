"""ALOHA's recordings: one `episode_N.hdf5` each, with no rewards or flags."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import DamagedError
from ...datasets.stream import Values, map_rows
from ..formats import aloha_files
from ..reading import hdf5
from ..reading.absent import listed, what_is_there
from ..reading.features import as_action, as_reward, choose
from ..reading.images import decode_images
from ..reading.source import Request, Source

OBSERVED = "observations/"


def read(path: Path, request: Request) -> Source:
    files, options = aloha_files(path) if path.is_dir() else {0: path}, request.options
    if gaps := set(range(min(files), min(max(files), min(files) + 10**5))) - set(files):
        request.warn(f"it has no file for {listed(gaps)}.")  # labs delete their failed takes
    files = {number: file for number, file in files.items() if file not in request.repeated}
    lengths = {}
    for number, file in files.items():
        with _arrays(file) as arrays:
            lengths[number] = {name: len(array) for name, array in arrays.items()}
    names = sorted({name for known in lengths.values() for name in known})
    action = choose(names, options.action_key or "action", "action_key")
    reward = choose(names, options.reward_key or (), "reward_key")
    observed = [name.removeprefix(OBSERVED) for name in names if name.startswith(OBSERVED)]
    lacking = {
        key: {n for n in files if OBSERVED + key not in lengths[n]}
        for key in request.wanted(observed)
    }
    numbers, keys = what_is_there(request, files, (), lacking)

    def steps(arrays: dict[str, h5py.Dataset]) -> dict[str, Values]:
        return {f.key: hdf5.rows_of(arrays[f.key]) for f in (*action, *reward)}

    def episodes() -> Iterator[Episode]:
        for number in numbers:
            with _arrays(files[number]) as arrays:  # open until its pictures have been streamed
                seen, rest = {k: _observed(arrays[OBSERVED + k]) for k in keys}, steps(arrays)
                yield Episode(seen, as_action(action, rest), as_reward(reward, rest))

    def actions() -> Iterator[np.ndarray]:
        for number in numbers:
            with _arrays(files[number]) as arrays:
                yield as_action(action, steps(arrays))

    total = sum(lengths[number].get(action[0].key, 0) for number in numbers)
    return Source("aloha", episodes, total, actions=actions, facts={"observation_keys": keys})


@contextmanager
def _arrays(path: Path) -> Iterator[dict[str, h5py.Dataset]]:
    try:
        file = h5py.File(path, "r")
    except PermissionError:
        raise
    except OSError as error:
        raise DamagedError(f"{path.name} is cut short or damaged: {error}.") from error
    with file:
        yield hdf5.arrays_in(file)


def _observed(array: h5py.Dataset) -> Values:
    if "/images/" not in str(array.name) or array.ndim != 2:
        return hdf5.rows_of(array)
    # A JPEG ends at its own mark, so the zeros that pad each row do no harm.
    hdf5.checked(array)
    pictures = decode_images(str(array.name), len(array), lambda row: array[row].tobytes())
    # OpenCV wrote them, and took the camera's RGB for BGR.
    return map_rows(lambda rows: rows[..., ::-1], pictures)
