"""ALOHA's recordings: one `episode_N.hdf5` each, with no rewards or flags."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import DamagedError
from ....rl_core.base.schema import Schema
from ...datasets.stream import Values
from ..formats import aloha_files
from ..reading import hdf5
from ..reading.features import as_action, as_reward, choose
from ..reading.images import depth_parts, still_frames
from ..reading.source import Request, Source, name_episodes, what_is_there

OBSERVED = "observations/"


def read(path: Path, request: Request) -> Source:
    files, options = aloha_files(path) if path.is_dir() else {0: path}, request.options
    if gaps := set(range(min(files), min(max(files), min(files) + 10**5))) - set(files):
        request.warn(f"it has no file for {name_episodes(gaps)}.")  # labs delete failed takes
    lengths = {n: _lengths(file) for n, file in files.items() if file not in request.repeated}
    names = sorted(set().union(*lengths.values()))
    default = ["action", "base_action"] if "base_action" in names else "action"  # Mobile ALOHA
    action = choose(names, options.action_key or default, "action_key")
    reward = choose(names, options.reward_key or (), "reward_key")
    observed = {
        number: {name.removeprefix(OBSERVED) for name in own if name.startswith(OBSERVED)}
        for number, own in lengths.items()
    }
    wanted = request.wanted(sorted(set().union(*observed.values())))
    numbers, keys = what_is_there(request, wanted, observed)
    for key in (feature.key for feature in (*action, *reward)):
        if without := [number for number in numbers if key not in lengths[number]]:
            raise DamagedError(f"{key} is missing in {name_episodes(without)}.")

    def episodes() -> Iterator[Episode]:
        for number in numbers:
            with h5py.File(files[number], "r") as file:  # until its images have been streamed
                arrays = hdf5.arrays_in(file)
                observations = {key: _observed(number, arrays[OBSERVED + key]) for key in keys}
                steps = {f.key: hdf5.values(arrays[f.key]) for f in (*action, *reward)}
                actions, rewards = as_action(action, steps), as_reward(reward, steps)
                yield Episode(observations, actions, rewards, task=_task(file))

    schema = Schema(depth_parts(next(episodes()).observations), ())
    total = sum(lengths[number][action[0].key] for number in numbers)
    return Source("aloha", episodes, total, schema=schema, facts={"observation_keys": keys})


def _lengths(path: Path) -> dict[str, int]:
    try:
        with h5py.File(path, "r") as file:
            return {name: len(array) for name, array in hdf5.arrays_in(file).items()}
    except OSError as error:
        raise DamagedError(f"{path.name} cannot be read: {error}.") from error


def _task(file: h5py.File) -> str | None:
    """ALOHA records none, but RDT and TinyVLA add one under these names."""
    for name in ("instruction", "language_raw"):
        text = hdf5.member(file, name) if name in file else None
        if isinstance(text, h5py.Dataset) and text.size == 1 and text.dtype.kind in "SO":
            return str(np.ravel(hdf5.check_stored(text).asstr("utf-8")[()])[0]) or None
    return None


def _observed(episode: int, array: h5py.Dataset) -> Values:
    if "/images" not in str(array.name) or array.ndim != 2 or array.dtype != np.uint8:
        return hdf5.values(array)
    # Zeros pad each row. Neither a JPEG nor a PNG ends in one.
    frames = still_frames(
        str(array.name), episode, len(hdf5.rows(array)), lambda r: array[r].tobytes().rstrip(b"\0")
    )
    # OpenCV wrote them, and took the camera's RGB for BGR.
    encoding = replace(frames.clip.encoding, bgr=True)
    return replace(frames, clip=replace(frames.clip, encoding=encoding))
