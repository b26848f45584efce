"""imitation's `.npz`, which it wrote before its version 0.4."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import DamagedError
from ..reading.arrays import (
    Rows,
    blocks,
    check_ends,
    check_rows,
    check_sizes,
    one_per_row,
    read_whole,
    row_count,
    split,
)
from ..reading.npz import Npz
from ..reading.source import Request, Source, flagged_ending


def read(path: Path, request: Request) -> Source:
    file = Npz(path, request)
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
                flagged_ending(index, length, request) if finished[index] else "unknown",
            )

    return Source(
        "imitation",
        episodes,
        steps,
        actions=lambda: blocks(file["acts"]),
        single_flag=bool(request.step_limit),
    )
