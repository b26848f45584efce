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
from .clock import largest_step, parallel_files, true_order
from .columns import assemble, by_element
from .files import MAX_LINES
from .series import ROLES, Steps

NOTES = {
    "gaps": f"episodes are cut at {{:,}} gaps in time. See {option('max_gap')}.",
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

    flagged: np.ndarray
    causes: dict[str, np.ndarray]  # the cuts that no flag asks for, by their keys in NOTES
    closes: np.ndarray  # the row has no action, and holds its episode's last observation
    ends: np.ndarray


class Cutter:
    def __init__(self, steps: Steps, request: Request) -> None:
        self._steps, self._roles = steps, steps.roles
        self._options, self._limit = request.options, request.step_limit
        self._noted = Counter(dropped=len(steps.unnamed))
        self._rewarded: Counter[str] = Counter()  # rows with a reward, by their place in an episode
        # Some logs set `done` at time-outs too, and mark those in a second column.
        self._both_is_a_time_out = bool(self._roles.truncated) and not steps.truncates_alone()

    def episodes(self) -> Iterator[tuple[Episode, int]]:
        """Each with the steps since the last flag, which are more than its own after a gap."""
        held = []
        for piece, goes_on in self._steps.series():
            rows = np.concatenate([*held, piece])
            if self._roles.time and self._steps.direction:
                time, shard = rows["time"][:, 0], rows["place"] // MAX_LINES
                rows = rows[true_order(time, shard, one_unit=bool(self._roles.units))]
            stop = self._last_end(rows) if goes_on else len(rows)
            yield from self._episodes(rows[:stop], goes_on)
            held = [rows[stop:]]
        if self._noted["late"] and self._rewarded["between"] and not self._rewarded["first"]:
            raise InputError(
                "Its rewards are a row late: no episode's first row has one, and last rows with no "
                "action do. Move each to the row of the action that earned it."
            )

    def notes(self) -> list[str]:
        return [NOTES[name].format(count) for name, count in self._noted.items() if count]

    def _last_end(self, rows: np.ndarray) -> int:
        """How many rows of a long series to take now. Its last episode waits for its other rows."""
        ends = np.flatnonzero(self._breaks(rows).ends[:-2]) + 1
        stop = int(ends[-1]) if len(ends) else 0
        if self._limit:
            stop += (len(rows) - 1 - stop) // self._limit * self._limit
        return stop if stop > len(rows) / 2 else len(rows)

    def _episodes(self, rows: np.ndarray, goes_on: bool) -> Iterator[tuple[Episode, int]]:
        breaks = self._breaks(rows)
        closes, gaps = breaks.closes, breaks.causes["gaps"]
        for cause, cuts in breaks.causes.items():
            self._noted[cause] += int(np.sum(cuts & ~breaks.flagged & ~closes))
        if self._options.missing == "previous":
            for role in ("observations", "actions"):
                self._noted["held"] += _hold_last(rows[role], np.roll(breaks.ends, 1), closes)
        bad = self._bad_rows(rows, breaks)
        ends = breaks.ends | bad | np.append(bad[1:], False)
        # An episode goes on through a gap or a lost row, as far as its step limit is concerned.
        resets = np.roll(breaks.ends & (breaks.flagged | closes | ~gaps), 1)
        index = np.arange(len(rows))
        elapsed = index - np.maximum.accumulate(np.where(resets, index, 0)) + 1

        observations = self._observations(rows["observations"], closes)
        next_observations = self._observations(rows["next_observations"], np.ones_like(closes))
        actions = assemble(self._roles.actions, rows["actions"])
        rewards = self._rewards(rows["rewards"], np.roll(ends, 1), closes)
        limit = self._limit or len(rows)
        for first, end in pairwise([0, *np.flatnonzero(ends) + 1]):
            if bad[first]:
                continue
            last = end - closes[end - 1]  # one past the last action
            for start in range(first, last, limit):
                stop = min(last, start + limit)
                observed = take(observations, slice(start, min(stop + 1, end)))
                if next_observations is not None and stop == end:
                    observed = concatenate([observed, take(next_observations, slice(end - 1, end))])
                ending: Ending = "truncated"
                if stop == last:
                    is_cut = gaps[end - 1] or (end == len(rows) and goes_on)
                    ending = self._ending(rows[last - 1 : end], stop - start, is_cut)
                elif not self._options.max_episode_steps:
                    self._noted["limit"] += 1
                steps = slice(start, stop)
                own_rewards = None if rewards is None else rewards[steps]
                episode = Episode(observed, take(actions, steps), own_rewards, ending)
                yield episode, int(elapsed[stop - 1])

    def _ending(self, last_rows: np.ndarray, steps: int, is_cut: bool) -> Ending:
        truncated, at_limit = 1 in last_rows["truncated"], steps == self._limit
        timed_out = truncated and self._both_is_a_time_out if self._roles.truncated else at_limit
        if 1 in last_rows["terminated"] and not timed_out:
            return "terminated"
        return "truncated" if truncated or at_limit or is_cut else "unknown"

    def _breaks(self, rows: np.ndarray) -> Breaks:
        flagged = (np.hstack([rows["terminated"], rows["truncated"]]) == 1).any(axis=1)
        causes = {k: np.append(v, False) for k, v in self._cuts(rows, flagged[:-1]).items()}
        cut = np.any(list(causes.values()), axis=0)
        cut[-1] = True
        idle = np.isnan(rows["actions"]).all(axis=1)
        closes = idle & (cut | flagged | np.roll(flagged & ~cut, 1))
        ends = cut | closes | (flagged & ~np.roll(closes, -1))
        after = rows["next_observations"][:-1]
        differs = np.abs(rows["observations"][1:, : after.shape[1]] - after)
        jumps = np.append((differs > 1e-6 + 1e-5 * np.abs(after)).any(axis=1), False)
        return Breaks(flagged, causes | {"jumps": jumps & ~ends}, closes, ends | jumps)

    def _cuts(self, rows: np.ndarray, flagged: np.ndarray) -> dict[str, np.ndarray]:
        """Where a row is not known to follow the one before it; each is [T - 1]."""
        shard, none = rows["place"] // MAX_LINES, np.zeros(len(rows) - 1, bool)
        files = none if self._roles.units else np.diff(shard) != 0
        if not self._roles.time:
            # A row that names no unit may have been this one's.
            lost = np.diff(np.searchsorted(self._steps.unnamed, rows["place"])) > 0
            return {"gaps": lost, "files": none if self._roles.next_observations else files}
        time = rows["time"][:, 0]
        steps = np.diff(time)
        largest = self._options.max_gap or largest_step(steps[~flagged])
        stops = files & ~(steps > 0)
        if files.any():
            stops[parallel_files(time, shard)] = True
        return {"gaps": steps > largest, "resets": (steps < 0) & ~stops, "files": stops}

    def _observations(self, values: np.ndarray, last: np.ndarray) -> Tree:
        if not values.size:
            return None
        columns = self._roles.observations
        if lacking := len(by_element(columns)) - values.shape[1]:  # masks that have no next ones
            values = np.pad(values, np.array([(0, 0), (0, lacking)]))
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

    def _bad_rows(self, rows: np.ndarray, breaks: Breaks) -> np.ndarray:
        missing = np.isnan(np.hstack([rows[role] for role in ROLES]))
        # A closing row needs only its observation, which comes first, and no mask.
        needed = len(by_element(self._roles.observations)) - len(by_element(self._roles.masks))
        missing[breaks.closes, needed:] = False
        same_time = (np.diff(rows["time"], axis=0) == 0).any(axis=1) & ~breaks.ends[:-1]
        if self._options.missing == "refuse" and missing.any():
            element, row = np.argwhere(missing.T)[0]
            raise self._steps.refusal(self._steps.elements[element], int(rows["place"][row]))
        if self._options.missing == "refuse" and same_time.any():
            one, other = map(self._steps.table.where, rows["place"][same_time.argmax() :][:2])
            raise DamagedError(
                f"It has one time in {one} and in {other}. If they are of different units or "
                f"episodes, set {option('episode_key')}. If the clock is coarse or a stamp is "
                f"wrong, leave out the time key, or set {option('missing')} to drop."
            )
        bad = missing.any(axis=1) | np.append(same_time, False) | np.append(False, same_time)
        self._noted["dropped"] += int(bad.sum())
        return bad


def _hold_last(values: np.ndarray, starts: np.ndarray, closes: np.ndarray) -> int:  # [T, width]
    """In place, and never from one episode into the next. Returns how many were filled."""
    missing, rows = np.isnan(values), np.arange(len(values))[:, None]
    latest = np.maximum.accumulate(np.where(missing & ~starts[:, None], 0, rows))
    values[:] = np.take_along_axis(values, latest, axis=0)
    return int(np.sum((missing & ~np.isnan(values))[~closes]))
