"""DI-engine's `*_demos.hdf5`: transitions of several envs, interleaved, with no episode ids."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import DamagedError
from ..reading import hdf5
from ..reading.arrays import (
    Array,
    Flags,
    Rows,
    block_rows,
    blocks,
    check_sizes,
    one_per_row,
    row_count,
)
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
    flags, done = Flags("done", columns.pop("done")), np.zeros(steps, bool)
    if flags.stray:
        raise DamagedError("Row {:,} of done holds {}, which is not a flag.".format(*flags.stray))
    done[flags.rows] = True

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
    # Episodes are numbered in the order that they end, so that each can be written as it does.
    last_rows = np.zeros(owners.max() + 1, np.int64)
    np.maximum.at(last_rows, owners, np.arange(steps))
    owners, last_rows = last_rows.argsort().argsort()[owners], np.sort(last_rows)
    lengths = np.bincount(owners)
    check_sizes(columns, lengths)
    if unfinished := int((~done[last_rows]).sum()):
        request.warn(
            f"{unfinished:,} of its {len(lengths):,} episodes are unfinished. They are kept; their "
            "returns are partial."
        )

    def episodes() -> Iterator[Episode]:
        for index, part in enumerate(_gather(columns, owners, last_rows)):
            ending = flagged_ending(index, len(part["action"]), request)
            yield Episode(
                np.concatenate([part["obs"], part["next_obs"][-1:]]),
                part["action"],
                one_per_row("reward", part["reward"]),
                ending if done[last_rows[index]] else "unknown",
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


def _gather(
    columns: Mapping[str, Array], owners: np.ndarray, last_rows: np.ndarray
) -> Iterator[dict[str, np.ndarray]]:
    """One pass over the file, holding only the episodes that are under way."""
    readers = {name: Rows(array) for name, array in columns.items()}
    pieces: dict[int, list[dict[str, np.ndarray]]] = defaultdict(list)
    size, finished = block_rows(columns["obs"]), 0
    for start in range(0, len(owners), size):
        here = owners[start : start + size]
        block = {name: reader.take(len(here)) for name, reader in readers.items()}
        order = here.argsort(kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(here[order])) + 1):
            pieces[int(here[rows[0]])].append({name: block[name][rows] for name in block})
        while finished < len(last_rows) and last_rows[finished] < start + size:
            parts = pieces.pop(finished)
            yield {name: np.concatenate([part[name] for part in parts]) for name in block}
            finished += 1
