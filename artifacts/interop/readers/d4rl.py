"""D4RL's flat HDF5, which d3rlpy also wrote before its version 2."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np

from ....rl_core.base.endings import Flagged, find_time_limit, marks_a_goal
from ....rl_core.base.episode import Ending, Episode
from ....rl_core.base.errors import InputError
from ...datasets.wording import damage
from ..import_options import option
from ..reading import hdf5
from ..reading.arrays import (
    Array,
    Rows,
    block_rows,
    blocks,
    check_flags,
    check_rows,
    locate,
    one_per_row,
    read_whole,
    row_count,
    split,
    with_last_end,
)
from ..reading.features import choose
from ..reading.source import SUCCESS_KEYS, Request, Source, success_of

_STAYS_SET = "`terminals` stays set from step to step, as it does at AntMaze's goal"
NO_RESET = (
    f"{_STAYS_SET}, so episodes are cut only at time-outs. If the env was reset at each of those "
    f"steps, set {option('terminated_key')} to terminals."
)
UNCUT = (
    f"{_STAYS_SET}, which makes episodes of one step. If the env was not reset there, give its "
    f"step limit as {option('max_episode_steps')}. If it was, set {option('terminated_key')} to "
    "terminals."
)
NO_TIMEOUTS = (
    "It has no `timeouts`, so episodes that timed out would be joined. Give the env, or its step "
    f"limit as {option('max_episode_steps')}. If it had none, give any number above the longest "
    "episode."
)


def read(path: Path, request: Request) -> Source:
    file, options = hdf5.open_file(path, request), request.options
    choose(["terminals"], options.terminated_key or (), "terminated_key")
    timeouts_name = next((name for name in ("timeouts", "episode_terminals") if name in file), None)
    names = ["observations", "actions", "rewards"]
    if "next_observations" in file:
        names.append("next_observations")
    columns = {name: hdf5.array(file, name) for name in names}
    if "infos" in file and isinstance(infos := hdf5.member(file, "infos"), h5py.Group):
        columns |= {key: hdf5.array(infos, key) for key in SUCCESS_KEYS if key in infos}
    flag_columns = {name: hdf5.array(file, name) for name in ("terminals", timeouts_name) if name}
    flags = {name: read_whole(name, array) for name, array in flag_columns.items()}
    terminals = np.flatnonzero(flags["terminals"] == 1)
    timeouts = np.flatnonzero(flags[timeouts_name] == 1 if timeouts_name else [])
    steps = max(row_count(name, array) for name, array in (columns | flag_columns).items())
    ends = with_last_end(np.union1d(terminals, timeouts) + 1, steps)
    check_rows(columns | flag_columns, ends)

    limit = request.step_limit if not timeouts_name else None
    resets = True  # at each row of `terminals`
    if marks_a_goal(terminals, timeouts, steps) and not options.terminated_key:
        limit = None if len(timeouts) else request.step_limit
        resets = not (len(timeouts) or limit)
        if resets:
            raise InputError(UNCUT)
        request.warn(NO_RESET)
    flagged, ends = ends, ends if resets else with_last_end(timeouts + 1, steps)
    if "next_observations" in columns:
        jumps = _jumps(columns["observations"], columns["next_observations"])
        if len(unflagged := np.setdiff1d(jumps, flagged - 1)) and timeouts_name and not limit:
            what = "next_observations is not the next row of observations, yet no flag is set"
            raise damage(*locate(int(unflagged[0]), ends), what)
        ends = np.union1d(ends, jumps + 1)
    if limit:
        cuts = [np.arange(start + limit, stop, limit) for start, stop in pairwise([0, *ends])]
        ends = np.union1d(ends, np.concatenate(cuts))
    for name, values in flags.items():
        check_flags(name, values, ends)

    def ending(last_row: int, length: int) -> Ending:
        timed_out = length == limit or bool(timeouts_name and flags[timeouts_name][last_row])
        if flags["terminals"][last_row] and (resets or not timed_out):
            return "terminated"
        return "truncated" if timed_out else "unknown"

    def episodes() -> Iterator[Episode]:
        for end, part in zip(ends.tolist(), split(columns, ends), strict=True):
            observations, actions = part["observations"], part["actions"]
            if "next_observations" in part:
                observations = np.concatenate([observations, part["next_observations"][-1:]])
            rewards = one_per_row("rewards", part["rewards"])
            extras = (
                {} if resets else {"at_goal": flags["terminals"][end - len(actions) : end] == 1}
            )
            ended, success = ending(end - 1, len(actions)), success_of(part)
            yield Episode(observations, actions, rewards, ended, extras=extras, success=success)

    if not (timeouts_name or limit or "next_observations" in columns):
        flagged_episodes = [Flagged.of(episode) for episode in episodes() if episode.terminated]
        longest = int(np.diff(ends, prepend=0).max())
        if longest > 1 and find_time_limit(flagged_episodes, None) != longest:  # flagged as well
            raise InputError(NO_TIMEOUTS)
    if ending(steps - 1, int(np.diff(ends, prepend=0)[-1])) == "unknown":
        request.warn(
            "it stops in the middle of an episode. That one is kept; its return is partial."
        )
    name = "d3rlpy" if "discrete_action" in file or "episode_terminals" in file else "d4rl"
    # Some writers set `terminals` wherever an episode ends, whether or not they keep `timeouts`.
    covered = len(timeouts) > 1 and np.isin(timeouts, terminals).all()
    return Source(
        name,
        episodes,
        steps,
        actions=lambda: blocks(columns["actions"]),
        single_flag=bool(covered or not timeouts_name),
    )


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
