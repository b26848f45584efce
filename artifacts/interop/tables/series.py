"""A table's rows in order, one unit at a time, as arrays with NaN for what is missing."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from ....rl_core.base.errors import DamagedError
from ..import_options import option
from .cells import Cells
from .files import BATCH_ROWS, Table
from .roles import Roles

MAX_BYTES = 64 * 2**20  # a longer series is cut, so that memory does not follow its length
ROLES = ("observations", "following", "actions", "rewards", "terminated", "truncated", "time")


@dataclass(frozen=True)
class Series:
    places: np.ndarray  # [T, 2]: each row's shard and line
    columns: dict[str, list[np.ndarray]]  # for each role, [T] or [T, length] for each column

    def __len__(self) -> int:
        return len(self.places)


class SortedRows:
    def __init__(self, table: Table, roles: Roles, drop_unnamed: bool) -> None:
        self.table, self.roles = table, roles
        self._cells = [(role, cells) for role in ROLES for cells in getattr(roles, role)]
        values = [f"{cells.value} AS v{i}" for i, (_, cells) in enumerate(self._cells)]
        values += [f"{cells.text} AS u{i}" for i, cells in enumerate(roles.units)]
        units = [f"u{i}" for i in range(len(roles.units))]
        texts = [cells.text for cells in (*(cells for _, cells in self._cells), *roles.units)]
        table.sql.execute(
            f"CREATE TABLE steps AS SELECT shard, line, {', '.join(values)} FROM cells "
            f"WHERE coalesce({', '.join(texts)}) NOTNULL"
        )
        for unit, cells in zip(units, roles.units, strict=True):
            unnamed = table.one(f"SELECT shard, line FROM steps WHERE {unit} ISNULL LIMIT 1")
            if unnamed and not drop_unnamed:
                raise self.refusal(cells, *unnamed)
            table.sql.execute(f"DELETE FROM steps WHERE {unit} ISNULL")
        (self.count,) = table.one("SELECT count(*) FROM steps")
        order = [
            key for unit in units for key in (f"TRY_CAST({unit} AS DOUBLE)", f"len({unit})", unit)
        ]
        order += [f"v{len(self._cells) - 1}"] * len(roles.time)
        self._query = (
            f"SELECT hash({', '.join(units) or 0}) AS unit, shard, line, COLUMNS('^v') FROM steps"
        )
        self._order = f" ORDER BY {', '.join(order)}, shard, line" if order else ""

    def refusal(self, cells: Cells, shard: int, line: int) -> DamagedError:
        query = f"SELECT {cells.text} FROM cells WHERE shard = {shard} AND line = {line}"
        (text,), place = self.table.one(query), self.table.place(shard, line)
        what = "has no value" if text is None else f"holds '{text[:60]}', which cannot be read,"
        dates = f", or {option('date_format')}" * (cells in self.roles.time and bool(text))
        return DamagedError(
            f"'{cells.name}' {what} in {place}. Mend it, or set {option('missing')} to drop or "
            f"previous{dates}."
        )

    def series(self, ordered: bool = True) -> Iterator[Series]:
        """Without `ordered`, the rows come in pieces that mean nothing."""
        held, size, unit = [], 0, None
        rows = max(1, BATCH_ROWS * 16 // sum(max(16, c.length) for _, c in self._cells))
        with self.table.sql.cursor() as cursor:
            result = cursor.sql(self._query + self._order * ordered)
            for batch in result.to_arrow_reader(rows):
                arrays = self._arrays(batch)
                units = batch["unit"].to_numpy() * ordered
                starts = np.flatnonzero(units[1:] != units[:-1]) + 1
                for start, stop in pairwise([0, *starts, len(units)]):
                    if held and (units[start] != unit or size > MAX_BYTES):
                        yield self._joined(held)
                        held, size = [], 0
                    held.append([array[start:stop] for array in arrays])
                    size, unit = size + sum(piece.nbytes for piece in held[-1]), units[start]
        if held:
            yield self._joined(held)

    def _arrays(self, batch: pa.RecordBatch) -> list[np.ndarray]:
        arrays = [np.stack([batch["shard"].to_numpy(), batch["line"].to_numpy()], axis=1)]
        for i, (_, cells) in enumerate(self._cells):
            column = batch[f"v{i}"]
            if cells.length:
                values = np.full((len(column), cells.length), np.nan)
                flat = column.flatten().to_numpy(zero_copy_only=False)
                values[np.asarray(column.is_valid())] = flat.reshape(-1, cells.length)
            else:
                values = column.to_numpy(zero_copy_only=False)
            arrays.append(np.where(np.isfinite(values), values, np.nan))
        return arrays

    def _joined(self, pieces: list[list[np.ndarray]]) -> Series:
        places, *arrays = (np.concatenate(parts) for parts in zip(*pieces, strict=True))
        columns = {role: [] for role in ROLES}
        for (role, _), values in zip(self._cells, arrays, strict=True):
            columns[role].append(values)
        return Series(places, columns)
