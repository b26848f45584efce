"""The `.npz` files of imitation and of the older Stable Baselines."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import DamagedError, InputError
from .arrays import (
    Flags,
    NpyArray,
    Rows,
    blocks,
    check_ends,
    check_rows,
    check_sizes,
    one_per_row,
    read_whole,
    row_count,
    split,
    with_last_end,
)
from .layouts import KNOWN
from .source import Request, Source, damage, ending_by_limit


class Npz:
    def __init__(self, path: Path, request: Request) -> None:
        self._files = request.files
        self._archive = request.files.enter_context(zipfile.ZipFile(path))
        self.names = {name.removesuffix(".npy") for name in self._archive.namelist()}

    def __getitem__(self, name: str) -> NpyArray:
        """A new stream each time: one that is read straight through has its checksum compared."""
        if name not in self.names:
            raise DamagedError(f"{name} is missing.")
        entry = self._archive.getinfo(f"{name}.npy")
        array = NpyArray(name, self._files.enter_context(self._archive.open(entry)))
        if array.file_bytes != entry.file_size:
            raise DamagedError(f"{name} does not hold the shape that it states, {array.shape}.")
        return array

    def columns(self, *names: str) -> dict[str, NpyArray]:
        return {name: self[name] for name in names}


def read_npz(path: Path, request: Request) -> Source:
    file = Npz(path, request)
    if file.names & {"acts", "indices"}:
        return _imitation(file, request.options.max_episode_steps)
    if file.names & {"episode_starts", "episode_returns"}:
        return _stable_baselines(file, request.options.max_episode_steps)
    raise InputError(f"Its arrays, {', '.join(sorted(file.names)[:20])}, fit no format. {KNOWN}")


def _imitation(file: Npz, limit: int | None) -> Source:
    names = ("acts", "rews") if "rews" in file.names else ("acts",)
    steps = row_count("acts", file["acts"])
    cuts = check_ends("indices", read_whole("indices", file["indices"]))
    ends = check_ends("the length of acts", np.append(cuts, steps))
    check_rows(file.columns(*names), ends)
    check_rows(file.columns("obs"), ends + np.arange(1, len(ends) + 1))  # one more in each episode
    check_sizes(file.columns("obs", *names), np.diff(ends, prepend=0) + 1)
    finished = read_whole("terminal", file["terminal"])
    if len(finished) != len(ends):
        raise DamagedError(f"It has {len(ends):,} episodes but {len(finished):,} terminal flags.")

    def episodes() -> Iterator[Episode]:
        observations = Rows(file["obs"])
        for index, part in enumerate(split(file.columns(*names), ends)):
            length = len(part["acts"])
            yield Episode(
                observations.take(length + 1),
                part["acts"],
                one_per_row("rews", part["rews"]) if "rews" in part else None,
                ending_by_limit(index, length, limit) if finished[index] else "unknown",
            )

    return Source("imitation", episodes, steps, actions=lambda: blocks(file["acts"]))


def _stable_baselines(file: Npz, limit: int | None) -> Source:
    names = ("obs", "actions", "rewards")
    starts = Flags("episode_starts", file["episode_starts"])
    columns = file.columns(*names, "episode_starts")
    steps = max(row_count(name, array) for name, array in columns.items())
    ends = with_last_end(starts.rows[starts.rows > 0], steps)
    check_rows(columns, ends)
    starts.check(ends)
    if 0 not in starts:
        raise damage(0, 0, "episode_starts is not set, so the episode's start is missing")
    returns = read_whole("episode_returns", file["episode_returns"])
    if len(returns) != len(ends):
        what = f"episode_starts gives {len(ends):,} episodes, and episode_returns {len(returns):,}"
        raise damage(min(len(returns), len(ends)), None, what)

    def episodes() -> Iterator[Episode]:
        for index, part in enumerate(split(file.columns(*names), ends)):
            rewards = one_per_row("rewards", part["rewards"]).astype(np.float64)
            # The stated return may have been summed in float32.
            if abs(rewards.sum() - returns[index]) > 1e-4 * np.abs(rewards).sum() + 1e-4:
                what = f"its rewards sum to {rewards.sum():g}, not the stated {returns[index]:g}"
                raise damage(index, None, what)
            ending = ending_by_limit(index, len(rewards), limit)
            yield Episode(part["obs"], part["actions"], rewards, ending)

    return Source("stable-baselines", episodes, steps, actions=lambda: blocks(file["actions"]))
