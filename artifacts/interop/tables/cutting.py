"""Cut one unit's rows into episodes: at flags, gaps, missing values and the step limit."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ....rl_core.base.episode import Ending, Episode
from ....rl_core.base.errors import DamagedError, InputError
from ....rl_core.base.spaces import MASK_KEY, Tree, concatenate, take
from ..import_options import option
from ..reading.source import Request
from .clock import largest_step, parallel_files
from .columns import assemble, by_element
from .series import Series, SortedRows, joined

NOTES = {
    "gaps": f"episodes are cut at {{:,}} gaps in time. To choose them, set {option('max_gap')}.",
    "resets": "episodes are cut at {:,} rows after which the clock goes back.",
    "files": "episodes are cut at the ends of {:,} files, as nothing shows that they go on. If "
    f"they do, set {option('episode_key')}, {option('time_key')} or "
    f"{option('next_observation_keys')}.",
    "jumps": "episodes are cut at {:,} rows whose next observation is not the next row's.",
    "limit": "episodes are cut at {:,} rows where they reach the env's step limit. To choose "
    f"another, set {option('max_episode_steps')}.",
    "dropped": "{:,} rows with missing values are left out, and episodes are cut there.",
    "held": "{:,} missing values are taken from the row before.",
    "late": "{:,} last rows have a reward but no action. It is added to the step before.",
}


@dataclass(frozen=True)
class Breaks:
    """Each is [T], and but for `closes`, says what follows a row."""

    terminated: np.ndarray
    truncated: np.ndarray
    causes: dict[str, np.ndarray]  # the cuts that no flag asks for, by their keys in NOTES
    closes: np.ndarray  # the row has no action, and holds its episode's last observation
    ends: np.ndarray


class Cutter:
    def __init__(self, rows: SortedRows, request: Request) -> None:
        self._rows, self._roles = rows, rows.roles
        self._options, self._limit = request.options, request.step_limit
        self._noted = Counter(dropped=len(rows.unnamed))
        self._rewarded: Counter[str] = Counter()  # rows with a reward, by their place in an episode
        # Some logs set `done` at time-outs too, and mark those in a second column.
        self._both_is_a_time_out = (
            bool(self._roles.terminated and self._roles.truncated) and not rows.truncates_alone()
        )

    def episodes(self) -> Iterator[tuple[Episode, int]]:
        """Each with the steps since the last flag, which are more than its own after a gap."""
        held = []
        for piece in self._rows.series():
            series = self._rows.in_true_order(joined([*held, piece], piece.goes_on))
            stop = self._last_end(series) if series.goes_on else len(series)
            yield from self._episodes(series[:stop])
            held = [series[stop:]]
        if self._noted["late"] and self._rewarded["between"] and not self._rewarded["first"]:
            raise InputError(
                "Its rewards are a row late: no episode's first row has one, and last rows with no "
                "action do. Move each to the row of the action that earned it."
            )

    def notes(self) -> list[str]:
        return [NOTES[name].format(count) for name, count in self._noted.items() if count]

    def _last_end(self, series: Series) -> int:
        """How many rows of a long series to take now. Its last episode waits for its other rows."""
        ends = np.flatnonzero(self._breaks(series).ends[:-2]) + 1
        stop = int(ends[-1]) if len(ends) else 0
        if self._limit:
            stop += (len(series) - 1 - stop) // self._limit * self._limit
        return stop if stop > len(series) / 2 else len(series)

    def _episodes(self, series: Series) -> Iterator[tuple[Episode, int]]:
        columns, count, breaks = self._rows.by_role(series), len(series), self._breaks(series)
        closes, ends = breaks.closes, breaks.ends.copy()
        flagged = breaks.terminated | breaks.truncated
        for cause, cuts in breaks.causes.items():
            if cause != "gaps" or not self._options.max_gap:  # else the user chose them
                self._noted[cause] += int(np.sum(cuts & ~flagged & ~closes))
        if self._options.missing == "previous":
            for values in (columns["observations"], columns["actions"]):
                self._noted["held"] += _hold_last(values, np.append(True, ends[:-1]), closes)
        # An episode goes on through a gap or a lost row, as far as its step limit is concerned.
        real_ends = ends & (flagged | closes | ~breaks.causes["gaps"])
        starts = np.append(0, np.flatnonzero(real_ends) + 1)
        bad = self._bad_rows(series, breaks)
        ends |= bad | np.append(bad[1:], False)

        seen = self._observations(columns["observations"], closes)
        following = self._observations(columns["following"], np.ones(count, bool))
        actions = assemble(self._roles.actions, columns["actions"])
        rewards = self._rewards(columns["rewards"], np.append(True, ends[:-1]), closes)
        for first, end in pairwise([0, *np.flatnonzero(ends) + 1]):
            last = end - closes[end - 1]  # one past the last action
            for start in range(first, first if bad[first] else last, self._limit or count):
                stop = min(last, start + (self._limit or count))
                observations = take(seen, slice(start, min(stop + 1, end)))
                if following is not None and stop == end:
                    observations = concatenate([observations, take(following, slice(end - 1, end))])
                ending: Ending = "truncated"
                if stop == last:
                    goes_on = breaks.causes["gaps"][end - 1] or (end == count and series.goes_on)
                    ending = self._ending(breaks, slice(last - 1, end), stop - start, goes_on)
                elif not self._options.max_episode_steps:
                    self._noted["limit"] += 1
                earned = None if rewards is None else rewards[start:stop]
                episode = Episode(observations, take(actions, slice(start, stop)), earned, ending)
                yield episode, int(stop - starts[starts.searchsorted(start, "right") - 1])

    def _ending(self, breaks: Breaks, rows: slice, steps: int, goes_on: bool) -> Ending:
        terminated, truncated = breaks.terminated[rows].any(), breaks.truncated[rows].any()
        at_limit = steps == self._limit
        timed_out = truncated and self._both_is_a_time_out if self._roles.truncated else at_limit
        if terminated and not timed_out:
            return "terminated"
        return "truncated" if truncated or at_limit or goes_on else "unknown"

    def _breaks(self, series: Series) -> Breaks:
        columns, count = self._rows.by_role(series), len(series)
        terminated, truncated = ((columns[r] == 1).any(axis=1) for r in ("terminated", "truncated"))
        flagged = terminated | truncated
        causes = {k: np.append(v, False) for k, v in self._cuts(series, flagged[:-1]).items()}
        cut = np.any(list(causes.values()), axis=0) | (np.arange(count) == count - 1)
        idle = np.isnan(columns["actions"]).all(axis=1)
        closes = idle & (cut | flagged | np.append(False, (flagged & ~cut)[:-1]))
        ends = cut | closes | (flagged & ~np.append(closes[1:], False))
        after = columns["following"][:-1]
        differs = np.abs(columns["observations"][1:, : after.shape[1]] - after)
        jumps = np.append((differs > 1e-6 + 1e-5 * np.abs(after)).any(axis=1), False)
        causes["jumps"] = jumps & ~ends
        return Breaks(terminated, truncated, causes, closes, ends | jumps)

    def _cuts(self, series: Series, flagged: np.ndarray) -> dict[str, np.ndarray]:
        """Where a row is not known to follow the one before it; each is [T - 1]."""
        shard, none = series.places[:, 0], np.zeros(len(series) - 1, bool)
        files = none if self._roles.units else np.diff(shard) != 0
        if not self._roles.time:
            # A row that names no unit may have been this one's.
            rows, unnamed = (p @ [2**40, 1] for p in (series.places, self._rows.unnamed))
            lost = np.diff(np.sort(unnamed).searchsorted(rows)) > 0
            return {"gaps": lost, "files": none if self._roles.following else files}
        time = series.values[:, -1]
        steps = np.diff(time)
        largest = self._options.max_gap or largest_step(steps[~flagged])
        stops = files & ~(steps > 0)
        stops[parallel_files(time, shard) if files.any() else []] = True
        return {"gaps": steps > largest, "resets": (steps < 0) & ~stops, "files": stops}

    def _observations(self, values: np.ndarray, last: np.ndarray) -> Tree:
        if not values.size:
            return None
        columns = self._roles.observations
        if lacking := len(by_element(columns)) - values.shape[1]:  # masks that have no next ones
            values = np.pad(values, [(0, 0), (0, lacking)])
        observations = assemble(columns, values)
        if self._roles.masks:
            # No action follows the last step, but a time-out's target looks ahead.
            masks = observations[MASK_KEY]
            masks[last & ~masks.any(axis=1)] = 1
        return observations

    def _rewards(
        self, terms: np.ndarray, first: np.ndarray, closes: np.ndarray
    ) -> np.ndarray | None:
        if not terms.size:
            return None
        rewards = np.nansum(terms, axis=1)
        self._rewarded["first"] += int(np.count_nonzero(rewards[first]))
        self._rewarded["between"] += int(np.count_nonzero(rewards[~first & ~closes]))
        late = np.flatnonzero(closes & ~first & (rewards != 0))
        rewards[late - 1] += rewards[late]
        self._noted["late"] += len(late)
        return rewards

    def _bad_rows(self, series: Series, breaks: Breaks) -> np.ndarray:
        missing, refuses = np.isnan(series.values), self._options.missing == "refuse"
        # A closing row needs only its observation, which comes first, and no mask.
        needed = len(by_element(self._roles.observations)) - len(by_element(self._roles.masks))
        missing[breaks.closes, needed:] = False
        if refuses and missing.any():
            element, row = np.argwhere(missing.T)[0]
            raise self._rows.refusal(self._rows.elements[element], *series.places[row])
        bad = np.count_nonzero(missing, axis=1) > 0
        if self._roles.time:
            same = (np.diff(series.values[:, -1]) == 0) & ~breaks.ends[:-1]
            if refuses and same.any():
                one, other = series.places[same.argmax() :][:2]
                place = self._rows.table.place
                raise DamagedError(
                    f"It has one time in {place(*one)} and in {place(*other)}. If they are of "
                    f"different units or episodes, set {option('episode_key')}. If the clock is "
                    f"coarse or a stamp is wrong, leave out the time key, or set "
                    f"{option('missing')} to drop."
                )
            bad |= np.append(same, False) | np.append(False, same)
        self._noted["dropped"] += int(bad.sum())
        return bad


def _hold_last(values: np.ndarray, starts: np.ndarray, closes: np.ndarray) -> int:  # [T, width]
    """In place, and never from one episode into the next. Returns how many were filled."""
    missing, rows = np.isnan(values), np.arange(len(values))[:, None]
    latest = np.maximum.accumulate(np.where(missing & ~starts[:, None], 0, rows))
    values[:] = np.take_along_axis(values, latest, axis=0)
    return int(np.sum((missing & ~np.isnan(values))[~closes]))
