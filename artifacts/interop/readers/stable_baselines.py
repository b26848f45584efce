"""The `.npz` of the older Stable Baselines' expert trajectories."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ....rl_core.base.episode import Episode
from ...datasets.wording import damage
from ..reading.arrays import (
    blocks,
    check_flags,
    check_rows,
    one_per_row,
    read_whole,
    row_count,
    split,
    with_last_end,
)
from ..reading.npz import Npz
from ..reading.source import Request, Source, flagged_ending


def read(path: Path, request: Request) -> Source:
    file = Npz(path, request)
    names = ("obs", "actions", "rewards")
    starts = read_whole("episode_starts", file["episode_starts"])
    columns = file.columns(*names, "episode_starts")
    steps = max(row_count(name, array) for name, array in columns.items())
    ends = with_last_end(np.flatnonzero(starts[1:] == 1) + 1, steps)
    check_rows(columns, ends)
    check_flags("episode_starts", starts, ends)
    if not starts[0]:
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
            ending = flagged_ending(index, len(rewards), request)
            yield Episode(part["obs"], part["actions"], rewards, ending)

    return Source(
        "stable-baselines",
        episodes,
        steps,
        actions=lambda: blocks(file["actions"]),
        single_flag=bool(request.step_limit),
    )
