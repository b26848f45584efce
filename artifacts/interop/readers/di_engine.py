"""DI-engine's `*_demos.hdf5`: transitions of several envs, interleaved, with no episode ids."""

from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import DamagedError
from ...datasets.scratch_rows import ScratchRows
from ..reading import hdf5
from ..reading.arrays import Array, blocks, check_sizes, one_per_row, read_whole, row_count
from ..reading.source import Request, Source, flagged_ending

MAX_ENVS = 4096  # for which a fixed interleaving is looked for


def read(path: Path, request: Request) -> Source:
    file = hdf5.open_file(path, request)
    columns = {n: hdf5.array(file, n) for n in ("obs", "next_obs", "action", "reward", "done")}
    steps = row_count("obs", columns["obs"])
    for name, array in columns.items():
        if (rows := row_count(name, array)) != steps:
            raise DamagedError(f"{name} has {rows:,} rows, but obs has {steps:,}.")
    if not steps:
        raise DamagedError("It holds no episodes.")
    flags = read_whole("done", columns.pop("done"))
    done = flags == 1
    for row in np.flatnonzero(~done & (flags != 0)):
        raise DamagedError(f"Row {row:,} of done holds {flags[row]}, which is not a flag.")

    now, after = (
        _fingerprints(columns[name], columns["obs"].dtype) for name in ("obs", "next_obs")
    )
    if envs := _envs_in_turn(now, after, done):
        owners = _owners_in_turn(done, envs)
    else:
        owners = _owners_by_chaining(now, after, done)
        if len(np.unique(now)) < steps:
            request.warn(
                "some observations repeat, and the rows follow no fixed order of envs. Every step "
                "is real, but episodes that met in one state may have swapped their remainders."
            )
    lengths = np.bincount(owners)
    rows_of = np.split(owners.argsort(kind="stable"), np.cumsum(lengths)[:-1])
    rows_of.sort(key=lambda rows: rows[-1])  # episodes come in the order that they end
    check_sizes(columns, np.array([len(rows) for rows in rows_of]))
    if unfinished := sum(not done[rows[-1]] for rows in rows_of):
        request.warn(
            f"{unfinished:,} of its {len(lengths):,} episodes are unfinished. They are kept; their "
            "returns are partial."
        )

    def episodes() -> Iterator[Episode]:
        unpacked = {name: ScratchRows(blocks(array), None) for name, array in columns.items()}
        for index, rows in enumerate(rows_of):
            ending = flagged_ending(index, len(rows), request)
            yield Episode(
                np.concatenate([unpacked["obs"][rows], unpacked["next_obs"][rows[-1:]]]),
                unpacked["action"][rows],
                one_per_row("reward", unpacked["reward"][rows]),
                ending if done[rows[-1]] else "unknown",
            )

    return Source(
        "di-engine",
        episodes,
        steps,
        actions=lambda: blocks(columns["action"]),
        single_flag=bool(request.step_limit),
    )


def _fingerprints(array: Array, dtype: np.dtype) -> np.ndarray:
    rows = (row for block in blocks(array) for row in block.astype(dtype, copy=False))
    return np.fromiter((hash(row.tobytes()) for row in rows), np.int64, array.shape[0])


def _envs_in_turn(now: np.ndarray, after: np.ndarray, done: np.ndarray) -> int | None:
    """How many envs there were, if they took strict turns. That holds where states repeat too."""
    going_on = np.flatnonzero(~done)
    for envs in range(1, min(MAX_ENVS, len(now) // 2) + 1):
        rows = going_on[: np.searchsorted(going_on, len(now) - envs)]
        if len(rows) and all((after[r] == now[r + envs]).all() for r in (rows[:64], rows)):
            return envs
    return None


def _owners_in_turn(done: np.ndarray, envs: int) -> np.ndarray:
    owners, count = np.empty(len(done), np.int64), 0
    for env in range(envs):
        own = done[env::envs]
        owners[env::envs] = count + np.cumsum(own) - own
        count = int(owners[env::envs][-1]) + 1
    return owners


def _owners_by_chaining(now: np.ndarray, after: np.ndarray, done: np.ndarray) -> np.ndarray:
    """A row continues the episode that has waited longest for its observation."""
    waiting: dict[int, deque[int]] = defaultdict(deque)
    owners, count = np.empty(len(done), np.int64), 0
    for row, (state, following, ended) in enumerate(zip(now, after, done, strict=True)):
        if state in waiting:
            owner = waiting[state].popleft()
            if not waiting[state]:
                del waiting[state]
        else:
            owner, count = count, count + 1
        owners[row] = owner
        if not ended:
            waiting[following].append(owner)
    return owners
