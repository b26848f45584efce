"""DI-engine's `*_demos.hdf5`: transitions of several envs, interleaved, with no episode ids."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import DamagedError
from ...datasets.scratch_rows import ScratchRows
from ...datasets.stream import Stream
from ..reading import hdf5
from ..reading.arrays import one_per_row, row_bytes
from ..reading.limits import MAX_EPISODE_BYTES, check_limit
from ..reading.source import Request, Source, flagged_ending

MAX_ENVS = 4096  # for which a fixed interleaving is looked for


def read(path: Path, request: Request) -> Source:
    file = hdf5.open_file(path, request)
    columns = {n: hdf5.array(file, n) for n in ("obs", "next_obs", "action", "reward", "done")}
    steps = len(columns["obs"])
    for name, array in columns.items():
        if len(array) != steps or not steps:
            raise DamagedError(f"{name} has {len(array):,} rows, and obs has {steps:,}.")
    flags = one_per_row("done", columns.pop("done"))
    done = flags == 1
    for row in np.flatnonzero(~done & (flags != 0)):
        raise DamagedError(f"Row {row:,} of done holds {flags[row]}, which is not a flag.")

    now, after = (_hashes(columns[name], columns["obs"].dtype) for name in ("obs", "next_obs"))
    if envs := _envs_in_turn(now, after, done):
        env = np.arange(steps) % envs
        owners = _chain(env, env, done)
    else:
        owners = _chain(now, after, done)
        if len(np.unique(now)) < steps:
            request.warn(
                "some observations repeat, and the rows follow no fixed order of envs. Every step "
                "is real, but episodes that met in one state may have swapped their remainders."
            )
    lengths = np.bincount(owners)
    rows_of = np.split(owners.argsort(kind="stable"), np.cumsum(lengths)[:-1])
    rows_of.sort(key=lambda rows: rows[-1])  # episodes come in the order that they end
    size = int(lengths.max()) * sum(map(row_bytes, columns.values()))
    check_limit("The longest episode", size, MAX_EPISODE_BYTES, "bytes")
    if unfinished := sum(not done[rows[-1]] for rows in rows_of):
        request.warn(
            f"{unfinished:,} of its {len(lengths):,} episodes are unfinished. They are kept; their "
            "returns are partial."
        )

    def episodes() -> Iterator[Episode]:
        unpacked = {name: ScratchRows(array.blocks(), None) for name, array in columns.items()}
        for index, rows in enumerate(rows_of):
            ending = flagged_ending(index, len(rows), request)
            yield Episode(
                np.concatenate([unpacked["obs"][rows], unpacked["next_obs"][rows[-1:]]]),
                unpacked["action"][rows],
                one_per_row("reward", unpacked["reward"][rows]),
                ending if done[rows[-1]] else "unknown",
            )

    actions, has_limit = columns["action"].blocks, bool(request.step_limit)
    return Source("di-engine", episodes, steps, actions=actions, single_flag=has_limit)


def _hashes(array: Stream, dtype: np.dtype) -> np.ndarray:
    rows = (row for block in array.blocks() for row in block.astype(dtype, copy=False))
    return np.fromiter((hash(row.tobytes()) for row in rows), np.int64, len(array))


def _envs_in_turn(now: np.ndarray, after: np.ndarray, done: np.ndarray) -> int | None:
    """How many envs there were, if they took strict turns. That holds where states repeat too."""
    going_on = np.flatnonzero(~done)
    for envs in range(1, min(MAX_ENVS, len(now) // 2) + 1):
        rows = going_on[: np.searchsorted(going_on, len(now) - envs)]
        if len(rows) and all((after[r] == now[r + envs]).all() for r in (rows[:64], rows)):
            return envs
    return None


def _chain(now: np.ndarray, after: np.ndarray, done: np.ndarray) -> np.ndarray:
    """Each row's episode. A row continues the one that has waited longest for its `now`."""
    waiting: dict[int, deque[int]] = defaultdict(deque)
    owners, new_episodes = np.empty(len(done), np.int64), itertools.count()
    for row, (state, following, ended) in enumerate(zip(now, after, done, strict=True)):
        owners[row] = waiting[state].popleft() if waiting[state] else next(new_episodes)
        if not waiting[state]:
            del waiting[state]
        if not ended:
            waiting[following].append(owners[row])
    return owners
