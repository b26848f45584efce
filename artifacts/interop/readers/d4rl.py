"""D4RL's flat HDF5, which d3rlpy also wrote before its version 2."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from ....rl_core.base.episode import Ending, Episode
from ..reading import hdf5
from ..reading.arrays import (
    Array,
    Flags,
    Rows,
    block_rows,
    blocks,
    check_rows,
    locate,
    one_per_row,
    row_count,
    split,
    with_last_end,
)
from ..reading.source import Request, Source, damage


def read(path: Path, request: Request) -> Source:
    file = hdf5.open_file(path, request)
    timeouts_name = next((name for name in ("timeouts", "episode_terminals") if name in file), None)
    names = ["observations", "actions", "rewards"]
    if "next_observations" in file:
        names.append("next_observations")
    columns = {name: hdf5.array(file, name) for name in names}
    flag_columns = {name: hdf5.array(file, name) for name in ("terminals", timeouts_name) if name}
    flags = {name: Flags(name, array) for name, array in flag_columns.items()}
    steps = max(row_count(name, array) for name, array in (columns | flag_columns).items())
    ends = with_last_end(np.concatenate([flag.rows for flag in flags.values()]) + 1, steps)
    check_rows(columns | flag_columns, ends)

    limit = None if timeouts_name else request.step_limit
    if "next_observations" in columns:
        jumps = np.setdiff1d(
            _jumps(columns["observations"], columns["next_observations"]), ends - 1
        )
        if len(jumps) and timeouts_name:
            what = "next_observations is not the next row of observations, yet no flag is set"
            raise damage(*locate(int(jumps[0]), ends), what)
        ends = np.union1d(ends, jumps + 1)
    elif not timeouts_name and limit is None:
        request.warn(
            "it has no `timeouts`, so episodes are cut only where they terminate. If they had a "
            "step limit, give the env or max_episode_steps."
        )
    if limit:
        cuts = [np.arange(start + limit, stop, limit) for start, stop in pairwise([0, *ends])]
        ends = np.union1d(ends, np.concatenate(cuts))
    for flag in flags.values():
        flag.check(ends)

    def ending(last_row: int, length: int) -> Ending:
        if last_row in flags["terminals"]:
            return "terminated"
        timed_out = last_row in flags[timeouts_name] if timeouts_name else length == limit
        return "truncated" if timed_out else "unknown"

    def episodes() -> Iterator[Episode]:
        for end, part in zip(ends.tolist(), split(columns, ends), strict=True):
            observations, actions = part["observations"], part["actions"]
            if "next_observations" in part:
                observations = np.concatenate([observations, part["next_observations"][-1:]])
            rewards = one_per_row("rewards", part["rewards"])
            yield Episode(observations, actions, rewards, ending(end - 1, len(actions)))

    if ending(steps - 1, int(np.diff(ends, prepend=0)[-1])) == "unknown":
        request.warn(
            "it stops in the middle of an episode. That one is kept; its return is partial."
        )
    name = "d3rlpy" if "discrete_action" in file or "episode_terminals" in file else "d4rl"
    return Source(name, episodes, steps, actions=lambda: blocks(columns["actions"]))


def _jumps(observations: Array, following: Array) -> np.ndarray:
    """The rows whose next observation is not the next row's observation."""
    if observations.shape != following.shape:
        raise damage(0, None, f"next_observations has shape {following.shape}, unlike observations")
    now, after = Rows(observations), Rows(following)
    now.take(1)
    found, pairs, size = [np.empty(0, np.int64)], observations.shape[0] - 1, block_rows(following)
    for start in range(0, pairs, size):
        count = min(size, pairs - start)
        actual, said = now.take(count).reshape(count, -1), after.take(count).reshape(count, -1)
        # A NaN among the observations is left for the writer to name.
        same = np.isclose(actual, said, rtol=1e-5, atol=1e-6) | ~np.isfinite(actual)
        found.append(start + np.flatnonzero(~same.all(axis=1)))
    return np.concatenate(found)
