"""ALOHA's recordings: one `episode_N.hdf5` each, with no rewards or flags."""

from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import DamagedError
from ....rl_core.base.schema import Schema
from ...datasets.stream import Values, map_rows
from ..formats import aloha_files
from ..reading import hdf5
from ..reading.absent import listed, what_is_there
from ..reading.features import as_action, as_reward, choose
from ..reading.images import decode_images, depth_parts
from ..reading.source import Request, Source

OBSERVED = "observations/"


def read(path: Path, request: Request) -> Source:
    files, options = aloha_files(path) if path.is_dir() else {0: path}, request.options
    if gaps := set(range(min(files), min(max(files), min(files) + 10**5))) - set(files):
        request.warn(f"it has no file for {listed(gaps)}.")  # labs delete their failed takes
    files = {number: file for number, file in files.items() if file not in request.repeated}
    lengths = {}
    for number, file in files.items():
        with _open(file) as opened:
            lengths[number] = {name: len(array) for name, array in hdf5.arrays_in(opened).items()}
    names = sorted({name for known in lengths.values() for name in known})
    default = ["action", *(name for name in names if name == "base_action")]  # of Mobile ALOHA
    action = choose(names, options.action_key or default, "action_key")
    reward = choose(names, options.reward_key or (), "reward_key")
    observed = [name.removeprefix(OBSERVED) for name in names if name.startswith(OBSERVED)]
    lacking = {
        key: {n for n in files if OBSERVED + key not in lengths[n]}
        for key in request.wanted(observed)
    }
    numbers, keys = what_is_there(request, files, (), lacking)
    for key in (feature.key for feature in (*action, *reward)):
        if without := [number for number in numbers if key not in lengths[number]]:
            raise DamagedError(f"{key} is missing in {listed(without)}.")

    def episodes() -> Iterator[Episode]:
        for number in numbers:
            with _open(files[number]) as file:  # until its images have been streamed
                arrays = hdf5.arrays_in(file)
                seen = {key: _observed(arrays[OBSERVED + key]) for key in keys}
                steps = {f.key: hdf5.rows_of(arrays[f.key]) for f in (*action, *reward)}
                actions, rewards = as_action(action, steps), as_reward(reward, steps)
                yield Episode(seen, actions, rewards, task=_task(file))

    schema = Schema(depth_parts(next(episodes()).observations), ())
    total = sum(lengths[number][action[0].key] for number in numbers)
    return Source("aloha", episodes, total, schema=schema, facts={"observation_keys": keys})


def _open(path: Path) -> h5py.File:
    try:
        return h5py.File(path, "r")
    except PermissionError:
        raise
    except OSError as error:
        raise DamagedError(f"{path.name} is cut short or damaged: {error}.") from error


def _task(file: h5py.File) -> str | None:
    """ALOHA records none, but RDT and TinyVLA add one under these names."""
    for name in ("instruction", "language_raw"):
        text = hdf5.member(file, name) if name in file else None
        if isinstance(text, h5py.Dataset) and text.size == 1 and text.dtype.kind in "SO":
            return str(np.ravel(hdf5.checked(text).asstr("utf-8")[()])[0]) or None
    return None


def _observed(array: h5py.Dataset) -> Values:
    if "/images" not in str(array.name) or array.ndim != 2 or array.dtype != np.uint8:
        return hdf5.rows_of(array)
    # A JPEG ends at its own mark, so the zeros that pad each row do no harm.
    hdf5.checked(array)
    images = decode_images(str(array.name), len(array), lambda row: array[row].tobytes())
    # OpenCV wrote them, and took the camera's RGB for BGR.
    return map_rows(lambda rows: rows[..., ::-1], images)
