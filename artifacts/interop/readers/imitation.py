"""imitation's `.npz`, which it wrote before its version 0.4."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import DamagedError
from ..reading.arrays import one_per_row, split, stated_ends
from ..reading.npz import Npz
from ..reading.source import Request, Source, flagged_ending


def read(path: Path, request: Request) -> Source:
    file = Npz(path, request)
    actions, finished = file.array("acts"), one_per_row("terminal", file.array("terminal"))
    columns = {"acts": actions} | ({"rews": file.array("rews")} if "rews" in file.names else {})
    cuts = one_per_row("indices", file.array("indices"))
    ends = stated_ends("indices", np.append(cuts, len(actions)))
    if len(finished) != len(ends):
        raise DamagedError(f"It has {len(ends):,} episodes but {len(finished):,} terminal flags.")

    def episodes() -> Iterator[Episode]:
        # Each episode has one more observation than steps.
        observed = split({"obs": file.array("obs")}, ends + np.arange(1, len(ends) + 1))
        for index, part in enumerate(split(columns, ends)):
            yield Episode(
                next(observed)["obs"],
                part["acts"],
                one_per_row("rews", part["rews"]) if "rews" in part else None,
                flagged_ending(index, len(part["acts"]), request) if finished[index] else "unknown",
            )

    steps, has_limit = len(actions), bool(request.step_limit)
    return Source("imitation", episodes, steps, actions=actions.blocks, single_flag=has_limit)
