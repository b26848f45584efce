"""D4RL's flat HDF5, which d3rlpy also wrote before its version 2."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from ....rl_core.base.endings import Flagged, find_time_limit, marks_a_goal
from ....rl_core.base.episode import Ending, Episode
from ....rl_core.base.errors import InputError
from ...datasets.stream import Stream
from ...datasets.wording import damage
from ..import_options import option
from ..reading import hdf5
from ..reading.arrays import Rows, check_flags, check_rows, damage_at, one_per_row, split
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
    names = ["observations", "actions", "rewards", *({"next_observations"} & set(file))]
    columns = {name: hdf5.array(file, name) for name in names}
    for key in SUCCESS_KEYS:
        if f"infos/{key}" in file:
            columns[key] = hdf5.array(hdf5.member(file, "infos"), key)
    timeouts_name = next((name for name in ("timeouts", "episode_terminals") if name in file), None)
    flags = {n: one_per_row(n, hdf5.array(file, n)) for n in ("terminals", timeouts_name) if n}
    steps = max(map(len, (columns | flags).values()))
    terminals = np.flatnonzero(flags["terminals"] == 1)
    timeouts = np.flatnonzero(flags[timeouts_name] == 1 if timeouts_name else [])
    flagged = np.union1d(terminals, timeouts)
    ends = np.union1d(flagged + 1, [steps])  # it may stop in the middle of an episode
    check_rows(columns | flags, ends)

    limit = None if timeouts_name else request.step_limit
    stays_set = marks_a_goal(terminals, timeouts, steps) and not options.terminated_key
    if stays_set:
        limit = None if len(timeouts) else request.step_limit
        if not (len(timeouts) or limit):
            raise InputError(UNCUT)
        request.warn(NO_RESET)
        ends = np.union1d(timeouts + 1, [steps])
    if "next_observations" in columns:
        jumps = _jumps(columns["observations"], columns["next_observations"])
        if len(unflagged := np.setdiff1d(jumps, flagged)) and timeouts_name and not limit:
            what = "next_observations is not the next row of observations, yet no flag is set"
            raise damage_at(int(unflagged[0]), ends, what)
        ends = np.union1d(ends, jumps + 1)
    if limit:
        cuts = [np.arange(start + limit, stop, limit) for start, stop in pairwise([0, *ends])]
        ends = np.union1d(ends, np.concatenate(cuts))
    for name, values in flags.items():
        check_flags(name, values, ends)

    lengths = np.diff(ends, prepend=0)
    timed_out = (lengths == limit) | np.isin(ends - 1, timeouts)
    terminated = np.isin(ends - 1, terminals) & ~(timed_out & stays_set)
    endings: list[Ending] = np.select(
        [terminated, timed_out], ["terminated", "truncated"], "unknown"
    ).tolist()

    def episodes() -> Iterator[Episode]:
        for part, end, ending in zip(split(columns, ends), ends, endings, strict=True):
            observations, actions = part["observations"], part["actions"]
            if "next_observations" in part:
                observations = np.concatenate([observations, part["next_observations"][-1:]])
            rewards, extras = one_per_row("rewards", part["rewards"]), {}
            if stays_set:
                extras["at_goal"] = flags["terminals"][end - len(actions) : end] == 1
            success = success_of(part)
            yield Episode(observations, actions, rewards, ending, extras=extras, success=success)

    if not (timeouts_name or limit or "next_observations" in columns) and lengths.max() > 1:
        # Unless its time-outs are among the `terminals`, nothing shows where they are.
        ended = [Flagged.of(episode) for episode in episodes() if episode.terminated]
        if find_time_limit(ended, None) != lengths.max():
            raise InputError(NO_TIMEOUTS)
    if endings[-1] == "unknown":
        request.warn("it stops in the middle of an episode, which is kept with a partial return.")
    name = "d3rlpy" if "discrete_action" in file or "episode_terminals" in file else "d4rl"
    # Some writers set `terminals` wherever an episode ends, whether or not they keep `timeouts`.
    covered = len(timeouts) > 1 and np.isin(timeouts, terminals).all()
    single_flag = bool(covered or not timeouts_name)
    return Source(name, episodes, steps, actions=columns["actions"].blocks, single_flag=single_flag)


def _jumps(observations: Stream, following: Stream) -> np.ndarray:
    """The rows whose next observation is not the next row's observation."""
    if observations.shape != following.shape:
        raise damage(0, None, f"next_observations has shape {following.shape}, unlike observations")
    rows, same = Rows(following), []
    for index, block in enumerate(observations.blocks()):
        actual = block if index else block[1:]
        # A NaN among the observations is left for the writer to name.
        close = np.isclose(actual, rows.take(len(actual)), 1e-5, 1e-6) | ~np.isfinite(actual)
        same.append(close.all(axis=tuple(range(1, close.ndim))))
    return np.flatnonzero(~np.concatenate(same))
