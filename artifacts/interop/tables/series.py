"""A table's rows in order, one unit at a time, as arrays with NaN for what is missing."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ....rl_core.base.errors import DamagedError, InputError
from ..import_options import option
from .cells import Reader
from .clock import direction, true_order
from .columns import Column, as_matrix, by_element, row_of
from .files import Table
from .flags import NOTES, settle_flag
from .names import EPISODE_ID
from .overlaps import DATED, drop_overlaps
from .roles import Roles

BATCH_ROWS = 2**16
MAX_BYTES = 64 * 2**20  # a longer series comes in pieces, so that memory does not follow its length
ROLES = ("observations", "following", "actions", "rewards", "terminated", "truncated", "time")


@dataclass(frozen=True)
class Series:
    places: np.ndarray  # [T, 2]: each row's shard and line
    values: np.ndarray  # [T, width]
    goes_on: bool = False  # the unit has more rows

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: slice | np.ndarray) -> "Series":
        return replace(self, places=self.places[rows], values=self.values[rows])


def joined(pieces: list[Series], goes_on: bool) -> Series:
    places, values = zip(*((piece.places, piece.values) for piece in pieces), strict=True)
    return Series(np.concatenate(places), np.concatenate(values), goes_on)


class SortedRows:
    """The table `steps` has `shard`, `line`, the units `u{i}`, and each row's values as `v`."""

    def __init__(
        self, table: Table, roles: Roles, drop_unnamed: bool, warn: Callable[[str], None]
    ) -> None:
        self.table, self.roles = table, roles
        self.elements: list[Column] = []  # the column of each value in `v`
        self._places: dict[str, slice] = {}  # of each role
        for role in ROLES:
            start = len(self.elements)
            self.elements += by_element(getattr(roles, role))
            self._places[role] = slice(start, len(self.elements))
        read = [column for role in ROLES for column in getattr(roles, role)]
        units = [f"u{i}" for i in range(len(roles.units))]
        # One file may hold the unit 3 as 3.0.
        named = [
            rf"regexp_replace({column.text}, '^(-?\d+)[.,]0$', '\1') AS {unit}"
            for unit, column in zip(units, roles.units, strict=True)
        ]
        texts = [
            column.text for column in (*roles.units, *roles.time, *roles.actions[:9], *read[:9])
        ]
        table.sql.execute(
            f"CREATE TABLE steps AS SELECT {', '.join(['shard', 'line', *named])}, "
            f"{row_of(read)} AS v, coalesce({', '.join(texts)}) ISNULL AS empty FROM cells; "
            "DELETE FROM steps WHERE empty AND list_count(v) = 0"
        )
        self.unnamed = np.empty((0, 2), int)  # the places of the rows that name no unit
        for unit, column in zip(units, roles.units, strict=True):
            query = f"DELETE FROM steps WHERE {unit} ISNULL RETURNING shard, line"
            if (places := table.sql.execute(query).fetchall()) and not drop_unnamed:
                raise self.refusal(column, *min(places))
            self.unnamed = np.array([*self.unnamed, *places], int).reshape(-1, 2)
        self._drop_copies(units, warn)
        if len(table.shards) > 1 and (repeats := drop_overlaps(table, units, bool(roles.time))):
            warn(f"{repeats:,} rows repeat those of another file, and are read once.")

        order = [
            key for unit in units for key in (f"TRY_CAST({unit} AS DOUBLE)", f"len({unit})", unit)
        ]
        self._unit = f"hash({', '.join(units) or 0})"
        if self._ids_start_again():
            warn(
                f"'{roles.units[0].name}' starts again in each file, so each has its own episodes."
            )
            self._unit, order = f"hash(shard, {self._unit})", ["shard", *order]
        self._direction = self._find_direction() if roles.time else 1
        if not self._direction:
            order.append("v[-1]")
        self._order = ", ".join([*order, "shard", "line DESC" if self._direction < 0 else "line"])
        self.has_outcome = False  # a flag tells how each unit ended, so it marks no time-outs
        self._settle_flags(warn)
        (self.count,) = table.one("SELECT count(*) FROM steps")

    def by_role(self, series: Series) -> dict[str, np.ndarray]:
        """Views of its values, each [T, the role's width]."""
        return {role: series.values[:, place] for role, place in self._places.items()}

    def refusal(self, column: Column, shard: int, line: int) -> DamagedError:
        query = f"SELECT {column.text} FROM cells WHERE shard = {shard} AND line = {line}"
        (text,), place = self.table.one(query), self.table.place(shard, line)
        what = "has no value" if text is None else f"holds '{text[:60]}', which cannot be read,"
        dates = f", or {option('date_format')}" if text and column in self.roles.time else ""
        return DamagedError(
            f"'{column.name}' {what} in {place}. Mend it, or set {option('missing')} to drop or "
            f"previous{dates}.{column.advice}"
        )

    def check_file_order(self, name: str, reader: Reader) -> None:
        """With no time key, a unit's files are joined by name, which these dates may belie."""
        try:
            time = reader.time([name])
        except InputError:  # dates that can be read two ways show nothing
            return
        if found := self.table.one(
            "SELECT arg_max(shard, start) OVER earlier, shard FROM ("
            f"SELECT {self._unit} AS unit, shard, min(time) AS start, max(time) AS stop FROM steps "
            f"JOIN (SELECT shard, line, ({row_of([time])})[1] AS time FROM cells) "
            f"USING (shard, line) WHERE time > {DATED} GROUP BY ALL) "
            "WINDOW earlier AS (PARTITION BY unit ORDER BY shard) "
            "QUALIFY stop < max(start) OVER earlier ORDER BY ALL LIMIT 1"
        ):
            first, second = (self.table.files[shard] for shard in found)
            raise InputError(
                f"By their names, {second} would follow {first}, but its '{time.name}' is "
                f"earlier. Set {option('time_key')} to {time.name}, or add file to "
                f"{option('episode_key')} if each file has its own episodes."
            )

    def truncates_alone(self) -> bool:
        """Whether any row is truncated and not terminated."""
        ended, cut = (f"(1 IN [{self._sql(role)}])" for role in ("terminated", "truncated"))
        alone = f"FROM steps WHERE {cut} AND {ended} IS NOT TRUE"
        return self.table.one(f"SELECT EXISTS ({alone})")[0]

    def series(self, ordered: bool = True) -> Iterator[Series]:
        """Without `ordered`, the rows come in pieces that mean nothing."""
        held, size, unit = [], 0, None
        query = f"SELECT {self._unit} AS unit, shard, line, v FROM steps ORDER BY {self._order}"
        if not ordered:
            query = "SELECT 0 AS unit, shard, line, v FROM steps"
        batch_rows = max(1, BATCH_ROWS * 16 // max(16, len(self.elements)))
        with self.table.sql.cursor() as cursor:
            for batch in cursor.sql(query).to_arrow_reader(batch_rows):
                places = np.stack([batch["shard"].to_numpy(), batch["line"].to_numpy()], axis=1)
                rows, units = Series(places, as_matrix(batch["v"])), batch["unit"].to_numpy()
                starts = np.flatnonzero(units[1:] != units[:-1]) + 1
                for start, stop in pairwise([0, *starts, len(units)]):
                    if held and (units[start] != unit or size > MAX_BYTES):
                        yield joined(held, goes_on=bool(units[start] == unit))
                        held, size = [], 0
                    held.append(rows[start:stop])
                    size, unit = size + held[-1].values.nbytes, units[start]
        if held:
            yield joined(held, goes_on=False)

    def in_true_order(self, series: Series) -> Series:
        if not (self.roles.time and self._direction):
            return series
        time, shard = series.values[:, -1], series.places[:, 0]
        return series[true_order(time, shard, one_unit=bool(self.roles.units))]

    def _sql(self, role: str) -> str:
        place = self._places[role]
        return ", ".join(f"v[{i + 1}]" for i in range(place.start, place.stop))

    def _settle_flags(self, warn: Callable[[str], None]) -> None:
        unit = self._unit if self.roles.units else "shard"
        acted = f"coalesce({self._sql('actions')}) NOTNULL"
        rewarded = f"list_bool_or([r != 0 FOR r IN [0, {self._sql('rewards')}]])"
        for i in range(self._places["terminated"].start, self._places["truncated"].stop):
            name = self.elements[i].name
            kind = settle_flag(self.table, name, i + 1, unit, self._order, acted, rewarded)
            if kind:
                self.has_outcome |= kind == "outcome"
                warn(NOTES[kind].format(name))

    def _find_direction(self) -> int:
        """From the table's first rows, as one unit may have too few to tell."""
        steps = self.table.sql.execute(
            "SELECT time - lag(time) OVER (PARTITION BY unit, shard ORDER BY line) AS step FROM "
            f"(SELECT {self._unit} AS unit, shard, line, v[-1] AS time FROM steps LIMIT 200000) "
            "QUALIFY step NOTNULL"
        ).fetchnumpy()
        return direction(np.asarray(steps["step"]))

    def _ids_start_again(self) -> bool:
        """Whether each file lists whole episodes one after another, from the same first id."""
        ids = all(re.fullmatch(EPISODE_ID, column.name, re.I) for column in self.roles.units)
        if self.roles.time or not (self.roles.units and ids and len(self.table.shards) > 1):
            return False
        (restarts,) = self.table.one(
            "SELECT bool_and(whole) AND count(DISTINCT first) = 1 AND max(ids) > 1 "
            "AND sum(size) >= 3 * sum(ids) FROM ("
            "SELECT bool_and(stop - start < size) AS whole, arg_min(unit, start) AS first, "
            "count(*) AS ids, sum(size) AS size FROM ("
            f"SELECT shard, {self._unit} AS unit, min(line) AS start, max(line) AS stop, "
            "count(*) AS size FROM steps GROUP BY ALL) GROUP BY shard)"
        )
        return bool(restarts)

    def _drop_copies(self, units: list[str], warn: Callable[[str], None]) -> None:
        """Such as `a.csv` beside `a.parquet` or `a (1).csv`, if it holds the same steps."""
        first: dict[str, int] = {}
        for shard, file in enumerate(self.table.files):
            stem = re.sub(r"(?i)(\.[a-z]\w*)+$|[ _-]*(\(\d+\)|\(?copy\)?)(?=\.)", "", file)
            if (other := first.setdefault(stem, shard)) != shard:
                sums = self.table.sql.execute(
                    f"SELECT sum(hash({', '.join(['line', 'v::FLOAT[]', *units])})) FROM steps "
                    f"WHERE shard IN ({other}, {shard}) GROUP BY shard"
                ).fetchall()
                if len(sums) == 2 and sums[0] == sums[1]:
                    self.table.sql.execute(f"DELETE FROM steps WHERE shard = {shard}")
                    warn(f"{file} is a copy of {self.table.files[other]}, and is left out.")
