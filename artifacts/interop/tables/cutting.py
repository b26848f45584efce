"""Cut one unit's rows into episodes: at flags, gaps, missing values and the step limit."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from ....rl_core.base.episode import Ending, Episode
from ....rl_core.base.errors import DamagedError
from ....rl_core.base.spaces import concatenate, take
from ...datasets.legend import assemble
from ..import_options import ImportOptions, option
from .series import ROLES, Series, SortedRows

# In usual steps. Where a logger keeps time, one lost row is a gap.
STEADY_GAP, UNSTEADY_GAP = 1.75, 20
NOTES = {
    "gaps": f"episodes are cut at {{:,}} gaps in time. To choose them, set {option('max_gap')}.",
    "jumps": "episodes are cut at {:,} rows whose next observation is not the next row's.",
    "dropped": "{:,} rows with missing values are left out, and episodes are cut there.",
    "held": "{:,} missing values are taken from the row before.",
    "unpaid": "{:,} last rows have a reward but no action. Those rewards are left out: a row's "
    "reward must be that of its own action.",
}


class Cutter:
    def __init__(self, rows: SortedRows, options: ImportOptions, limit: int | None) -> None:
        self._rows, self._roles, self._options, self._limit = rows, rows.roles, options, limit
        self.noted: Counter[str] = Counter()
        self.terminated_after: Counter[int] = Counter()

    def episodes(self, series: Series) -> Iterator[Episode]:
        columns, count = series.columns, len(series)
        terminated, truncated = (_is_set(columns[r], count) for r in ("terminated", "truncated"))
        gap = self._gaps(columns["time"], count)  # after each row
        idle = np.all([_missing(values) for values in columns["actions"]], axis=0)
        flagged = terminated | truncated
        # A row with no action closes an episode: it holds the last observation.
        closes = idle & (gap | flagged | np.append(False, (flagged & ~gap)[:-1]))
        ends = gap | closes | (flagged & ~np.append(closes[1:], False))  # after each row
        if self._options.missing == "previous":
            for values in (*columns["observations"], *columns["actions"]):
                self.noted["held"] += _hold_last(values, np.append(True, ends[:-1]), closes)
        bad = self._bad_rows(series, closes)
        ends |= bad | np.append(bad[1:], False)
        rewards = np.sum([values.reshape(count) for values in columns["rewards"]], axis=0)
        self.noted["unpaid"] += int(np.count_nonzero(np.nan_to_num(rewards * closes)))
        ends |= self._jumps(columns, ends)

        legend = self._roles.legend
        seen, actions, following = (
            assemble(legend[kind], [np.nan_to_num(v) for v in columns[role]])
            if columns[role]
            else None
            for kind, role in (
                ("observations",) * 2,
                ("actions",) * 2,
                ("observations", "following"),
            )
        )
        for first, end in pairwise([0, *np.flatnonzero(ends) + 1]):
            last = end - closes[end - 1]  # one past the last action
            for start in range(first, first if bad[first] else last, self._limit or count):
                stop = min(last, start + (self._limit or count))
                observations = take(seen, slice(start, min(stop + 1, end)))
                if following is not None and stop == end:
                    observations = concatenate([observations, take(following, slice(end - 1, end))])
                ending: Ending = "truncated"
                if stop == last:
                    ended, cut = (bool(f[last - 1 : end].any()) for f in (terminated, truncated))
                    cut |= bool(gap[end - 1] and end < count)  # the series goes on later
                    ending = self._ending(ended, cut, steps=stop - start)
                paid = rewards[start:stop] if columns["rewards"] else None
                yield Episode(observations, take(actions, slice(start, stop)), paid, ending)

    def notes(self) -> list[str]:
        notes = [NOTES[name].format(count) for name, count in self.noted.items() if count]
        longest = max(self.terminated_after, default=0)
        often = self.terminated_after[longest] >= max(3, self.terminated_after.total() / 4)
        if often and longest > 1 and not (self._limit or self._roles.truncated):
            notes.append(
                f"{self.terminated_after[longest]:,} episodes terminate after exactly {longest:,} "
                f"steps. If those are time-outs, set {option('max_episode_steps')} to {longest}."
            )
        return notes

    def _ending(self, terminated: bool, truncated: bool, steps: int) -> Ending:
        at_limit = steps == self._limit
        if terminated and (self._roles.truncated or not at_limit):  # one flag serves for both
            self.terminated_after[steps] += 1
            return "terminated"
        return "truncated" if truncated or at_limit else "unknown"

    def _gaps(self, time: Sequence[np.ndarray], count: int) -> np.ndarray:
        steps = np.diff(time[0]) if time else np.zeros(count - 1)
        largest, moving = self._options.max_gap, steps[steps > 0]
        if (
            largest is None
            and len(moving)
            and not (self._roles.terminated or self._roles.truncated)
        ):
            usual = np.median(moving)
            steady = np.mean(np.abs(moving / usual - 1) < 0.25) > 0.8
            largest = usual * (STEADY_GAP if steady else UNSTEADY_GAP)
            self.noted["gaps"] += int(np.sum(steps > largest))
        return np.append(steps > (largest or np.inf), True)

    def _bad_rows(self, series: Series, closes: np.ndarray) -> np.ndarray:
        bad, refuses = np.zeros(len(series), bool), self._options.missing == "refuse"
        for role in ROLES:
            for cells, values in zip(getattr(self._roles, role), series.columns[role], strict=True):
                bad |= (lacks := _missing(values) & (~closes | (role == "observations")))
                if refuses and lacks.any():
                    raise self._rows.refusal(cells, *series.places[lacks.argmax()])
        for time in series.columns["time"]:
            same = np.diff(time) == 0
            if refuses and same.any():
                one, other = series.places[same.argmax() :][:2]
                place = self._rows.table.place
                raise DamagedError(
                    f"It has one time in {place(*one)} and in {place(*other)}. If they are of "
                    f"different units or episodes, set {option('episode_key')}. If the clock was "
                    f"put back, leave out the time key, or set {option('missing')} to drop."
                )
            bad |= np.append(same, False) | np.append(False, same)
        self.noted["dropped"] += int(bad.sum())
        return bad

    def _jumps(self, columns: dict[str, list[np.ndarray]], ends: np.ndarray) -> np.ndarray:
        jumps = np.zeros(len(ends), bool)
        for now, after in zip(columns["observations"], columns["following"], strict=False):
            differs = ~np.isclose(now[1:], after[:-1], rtol=1e-5, atol=1e-6)
            jumps[:-1] |= differs.any(axis=tuple(range(1, now.ndim)))
        self.noted["jumps"] += int(np.sum(jumps & ~ends))
        return jumps


def _missing(values: np.ndarray) -> np.ndarray:  # [T] or [T, length] -> [T]
    return np.isnan(values).reshape(len(values), -1).sum(axis=1) > 0


def _is_set(columns: Sequence[np.ndarray], count: int) -> np.ndarray:
    return np.any([np.zeros(count, bool), *(values == 1 for values in columns)], axis=0)


def _hold_last(values: np.ndarray, starts: np.ndarray, closes: np.ndarray) -> int:
    """In place, and never from one episode into the next. Returns how many were filled."""
    missing, rows = _missing(values), np.arange(len(values))
    values[:] = values[np.maximum.accumulate(np.where(missing & ~starts, 0, rows))]
    return int(np.sum(missing & ~closes & ~_missing(values)))
