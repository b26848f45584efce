"""A table's rows in order, one unit at a time, as arrays with NaN for what is missing."""

from collections.abc import Iterator
from dataclasses import fields
from itertools import pairwise

import numpy as np
import pyarrow as pa

from ....rl_core.base.errors import DamagedError, InputError
from ..import_options import option
from ..reading.source import Request
from .clock import direction
from .columns import Column, as_matrix, by_element, row_of
from .files import Table
from .overlaps import drop_overlaps, ids_start_again
from .roles import Roles

BATCH_ROWS = 2**16
MAX_BYTES = 64 * 2**20  # a longer series comes in pieces, so that memory does not follow its length
ROLES = [field.name for field in fields(Roles) if field.name != "units"]  # the time comes last
FEWEST_REPEATS = 3  # of a flag that stays set; fewer may well be episodes of one step


class Steps:
    """The table `steps` has `shard`, `place`, `unit`, the unit's names `u{i}` and the values `v`.

    Its rows come as structured arrays, with `place`, and a field [T, width] for each of ROLES.
    """

    def __init__(self, table: Table, roles: Roles, request: Request) -> None:
        self.table, self.roles, self._warn = table, roles, request.warn
        columns: list[Column] = []
        self._spans: dict[str, range] = {}  # of each role in `v`
        for role in ROLES:
            start = len(by_element(columns))
            columns += getattr(roles, role)
            self._spans[role] = range(start, len(by_element(columns)))
        self.elements = by_element(columns)  # the column of each value in `v`

        units = [f"u{i}" for i in range(len(roles.units))]
        names = "".join(f"{c.text} AS {unit}, " for unit, c in zip(units, roles.units, strict=True))
        # A few cells tell an empty row from one that cannot be read.
        texts = ", ".join(
            c.text for c in (*roles.units, *roles.time, *columns[:9], *roles.actions[:9])
        )
        table.sql.execute(
            f"CREATE TABLE steps AS SELECT shard, place, {names}hash({', '.join(units) or 0}) AS "
            f"unit, {row_of(columns)} AS v, coalesce({texts}) ISNULL AS empty FROM cells; "
            "DELETE FROM steps WHERE empty AND list_count(v) = 0"
        )
        self.unnamed: list[int] = []  # the places of the rows that name no unit
        for unit, column in zip(units, roles.units, strict=True):
            deleted = table.sql.execute(f"DELETE FROM steps WHERE {unit} ISNULL RETURNING place")
            self.unnamed = sorted([*self.unnamed, *deleted.fetchnumpy()["place"]])
            if self.unnamed and request.options.missing == "refuse":
                raise self.refusal(column, self.unnamed[0])

        order = [f"TRY_CAST({unit} AS DOUBLE), len({unit}), {unit}" for unit in units]
        if len(table.shards) > 1:
            drop_overlaps(table, roles, request.warn)
            if ids_start_again(table, roles):
                request.warn("episode ids start again in each file, so each has its own episodes.")
                table.sql.execute("UPDATE steps SET unit = hash(shard, unit)")
                order.insert(0, "shard")
        self.direction = self._find_direction() if roles.time else 1
        in_unit = {1: "place", -1: "shard, place DESC", 0: "v[-1], place"}[self.direction]
        self._order = ", ".join([*order, in_unit])

        self.has_outcome = False  # a flag tells how each unit ended, so it marks no time-outs
        for i in (*self._spans["terminated"], *self._spans["truncated"]):
            self._settle_flag(self.elements[i].name, i + 1)

    def refusal(self, column: Column, place: int) -> DamagedError:
        (text,) = self.table.one(f"SELECT {column.text} FROM cells WHERE place = {place}")
        what = "has no value" if text is None else f"holds '{text[:60]}', which cannot be read,"
        return DamagedError(
            f"'{column.name}' {what} in {self.table.where(place)}. Correct it, or set "
            f"{option('missing')} to drop or previous.{column.advice}"
        )

    def truncates_alone(self) -> bool:
        """Whether any row is truncated and not terminated."""
        ended, cut = (f"1 IN {self._values(role)}" for role in ("terminated", "truncated"))
        alone = f"FROM steps WHERE {cut} AND ({ended}) IS NOT TRUE"
        return self.table.one(f"SELECT EXISTS ({alone})")[0]

    def batches(self, limit: int | None = None) -> Iterator[np.ndarray]:
        """As the files hold them, or with a `limit`, the first ones in order."""
        rows = f"ORDER BY {self._order} LIMIT {limit}" if limit else ""
        return map(self._as_array, self._query(rows))

    def series(self) -> Iterator[tuple[np.ndarray, bool]]:
        """Each unit's rows, and whether it has more."""
        held, size, unit = [], 0, None
        for batch in self._query(f"ORDER BY {self._order}"):
            rows, units = self._as_array(batch), batch["unit"].to_numpy()
            starts = np.flatnonzero(units[1:] != units[:-1]) + 1
            for start, stop in pairwise([0, *starts, len(units)]):
                if held and (units[start] != unit or size > MAX_BYTES):
                    yield np.concatenate(held), bool(units[start] == unit)
                    held, size = [], 0
                held.append(rows[start:stop])
                size, unit = size + held[-1].nbytes, units[start]
        if held:
            yield np.concatenate(held), False

    def _query(self, clauses: str) -> Iterator[pa.RecordBatch]:
        size = max(1, BATCH_ROWS * 16 // max(16, len(self.elements)))
        with self.table.sql.cursor() as cursor:
            rows = cursor.sql(f"SELECT unit, place, v FROM steps {clauses}")
            yield from rows.to_arrow_reader(size)

    def _as_array(self, batch: pa.RecordBatch) -> np.ndarray:
        roles = [(role, float, (len(span),)) for role, span in self._spans.items()]
        rows, values = np.empty(len(batch), [("place", int), *roles]), as_matrix(batch["v"])
        rows["place"] = batch["place"]
        for role, span in self._spans.items():
            rows[role] = values[:, span.start : span.stop]
        return rows

    def _values(self, role: str) -> str:
        return f"v[{self._spans[role].start + 1}:{self._spans[role].stop}]"

    def _find_direction(self) -> int:
        """From the table's first rows, as one unit may have too few to tell."""
        steps = self.table.sql.execute(
            "SELECT time - lag(time) OVER (PARTITION BY unit, shard ORDER BY place) AS step FROM "
            "(SELECT *, v[-1] AS time FROM steps LIMIT 200000) QUALIFY step NOTNULL"
        ).fetchnumpy()
        return direction(np.asarray(steps["step"]))

    def _settle_flag(self, name: str, at: int) -> None:
        """Where `v[at]` stays set to the end of a unit's rows, it ends one episode, and not many.

        A log of one-step episodes stays as it is: its flag is set everywhere, or is cleared again.
        """
        sql, unit = self.table.sql, "unit" if self.roles.units else "shard"
        sql.execute(
            f"CREATE OR REPLACE TABLE flags AS SELECT place, v[{at}] = 1 AS flag, "
            f"list_bool_or([r != 0 FOR r IN {self._values('rewards')}]) AS rewarded, "
            "lag(flag) OVER series AS before, lead(place) OVER series NOTNULL AS goes_on "
            f"FROM steps WHERE flag NOTNULL AND list_count({self._values('actions')}) > 0 "
            f"WINDOW series AS (PARTITION BY {unit} ORDER BY {self._order})"
        )
        repeats, unset, rises, falls, late_reward = self.table.one(
            "SELECT count(*) FILTER (flag AND before), bool_or(NOT flag), bool_or(flag > before), "
            "bool_or(flag < before), min(place) FILTER (before AND rewarded) FROM flags"
        )
        if repeats < FEWEST_REPEATS or falls or not unset:
            return
        if not rises:
            self.has_outcome = True
            sql.execute(
                f"UPDATE steps SET v = list_transform(v, lambda x, i: if(i = {at}, 0, x)) "
                "WHERE place IN (SELECT place FROM flags WHERE flag AND goes_on)"
            )
            self._warn(f"'{name}' is the same in all of a unit's rows, so only the last counts.")
        elif late_reward:
            raise InputError(
                f"'{name}' stays set after an episode's end, yet {self.table.where(late_reward)} "
                "has a reward. Delete such rows if they are padding, or set the flag only in each "
                "episode's last row."
            )
        else:
            sql.execute("DELETE FROM steps WHERE place IN (SELECT place FROM flags WHERE before)")
            self._warn(f"'{name}' stays set after an episode's end, so those rows are left out.")
