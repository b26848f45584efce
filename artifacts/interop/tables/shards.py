"""Each file of a table as Parquet, so that files of any mix of types are read in one way."""

import glob
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ....rl_core.base.errors import DamagedError, InputError
from ...datasets.stream import Stream
from ..reading.arrays import Rows
from ..reading.arrow import is_list
from ..reading.limits import check_limit
from ..reading.npz import Npz
from .csv_file import copy_rows

MAX_COLUMNS = 5000
BATCH_VALUES = 2**20
OTHER_SUFFIXES = (".xlsx", ".xls", ".jsonl", ".feather", ".arrow")


@dataclass(frozen=True)
class Shard:
    parquet: Path
    schema: pa.Schema
    columns: dict[str, str]  # for each name, SQL in terms of the Parquet file's `a0`, `a1`, …
    rows: int
    delimiter: str = ""
    last_row: str = ""  # of a text file: see Layout


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def path_literal(path: Path) -> str:
    return literal(glob.escape(str(path.absolute())))


def parquet_shard(file: Path, names: Sequence[str] = (), **text: str) -> Shard:
    try:
        with pq.ParquetFile(file) as parquet:
            schema, rows = parquet.schema_arrow.remove_metadata(), parquet.metadata.num_rows
    except pa.ArrowInvalid:
        raise DamagedError(
            "It is cut short or damaged: it has no Parquet footer. If it is still being written, "
            "start its name with _ or . until it is whole."
        ) from None
    fields = enumerate(zip(names or schema.names, schema.types, strict=True))
    columns = [column for i, (name, kind) in fields for column in _leaves(name, f"a{i}", kind)]
    check_limit("It", len(columns), MAX_COLUMNS, "columns")
    if twice := [name for name, n in Counter(name for name, _ in columns).items() if n > 1]:
        raise InputError(f"Two columns are named '{twice[0]}'. Rename one.")
    return Shard(file, schema, dict(columns), rows, **text)


def _leaves(name: str, sql: str, kind: Any) -> Iterator[tuple[str, str]]:
    """A struct's fields become columns such as `obs.angle`, and lists of lists become flat."""
    kind = getattr(kind, "storage_type", kind)
    if pa.types.is_struct(kind):
        for i, field in enumerate(kind):
            inner = f"struct_extract_at({sql}, {i + 1})"
            yield from _leaves(f"{name}.{field.name}", inner, field.type)
    elif is_list(kind) and is_list(kind.value_type):
        yield from _leaves(name, f"flatten({sql})", kind.value_type)
    else:
        yield name, sql


def npz_shard(file: Npz, parquet: Path) -> Shard:
    """Its columns are the arrays of the greatest length, or one short of it."""
    arrays = file.readable()
    rows = max(map(len, arrays.values()), default=0)
    arrays = {name: array for name, array in arrays.items() if len(array) >= max(1, rows - 1)}
    if not arrays:
        raise DamagedError("It holds no arrays of numbers or text with a row for each step.")
    for name, array in arrays.items():
        check_limit(f"A row of {name}", math.prod(array.shape[1:]), MAX_COLUMNS, "values")
    _write(parquet, _batches(list(arrays.values()), rows))
    return parquet_shard(parquet, list(arrays))


def _batches(arrays: Sequence[Stream], rows: int) -> Iterator[pa.RecordBatch]:
    readers = [Rows(array) for array in arrays]
    size = max(1, BATCH_VALUES // sum(math.prod(array.shape[1:]) for array in arrays))
    for start in range(0, rows, size):
        count, columns = min(size, rows - start), []
        for array, reader in zip(arrays, readers, strict=True):
            values = reader.take(min(count, len(array) - start))
            width = math.prod(array.shape[1:])
            flat = values.reshape(-1)
            cells = pa.array(flat.astype(np.float64) if flat.dtype.kind == "f" else flat)
            if width > 1:
                cells = pa.ListArray.from_arrays(np.arange(len(values) + 1) * width, cells)
            columns.append(pa.concat_arrays([cells, pa.nulls(count - len(cells), cells.type)]))
        yield pa.record_batch(columns, [f"a{i}" for i in range(len(arrays))])


def text_shard(file: Path, parquet: Path, sql: Any) -> Shard | None:
    """None if it has no rows."""
    if file.suffix.lower() in OTHER_SUFFIXES:
        raise InputError("Save it as CSV or Parquet, or move it out of the folder.")
    copy = parquet.with_name("rows.csv")
    if not (layout := copy_rows(file, copy)):
        return None
    named = {f"a{i}": name for i, name in enumerate(layout.names) if name}
    check_limit("It", len(named), MAX_COLUMNS, "columns")
    cells = [f"a{i}" for i in range(layout.width + 1)]
    spare = cells[cells.index([*named][-1]) + 1 :]
    last = [*named.items()][-3:]
    header = " AND ".join(
        f"replace({a}, ' ', '') = {literal(name.replace(' ', ''))}" for a, name in last
    )
    sql.execute(f"SET memory_limit = '{memory_limit(len(cells))}'")
    rows = sql.sql(
        f"SELECT {', '.join(named)}, {_filled(spare)} AS longer "
        f"FROM read_csv({path_literal(copy)}, auto_detect = false, header = false, "
        f"columns = {dict.fromkeys(cells, 'VARCHAR')}, delim = '{layout.delimiter}', "
        "quote = '\"', escape = '\"', new_line = '\\n', null_padding = true, parallel = false, "
        "hive_partitioning = false, buffer_size = 8000000) "
        # Files that were joined end to end repeat their header.
        f"WHERE {_filled(cells)} AND ({header}) IS NOT TRUE"
    )
    if not _write(parquet, _checked(rows.to_arrow_reader(max(1, BATCH_VALUES // len(cells))))):
        return None
    names = list(named.values())
    return parquet_shard(parquet, names, delimiter=layout.delimiter, last_row=layout.last_row)


def _filled(cells: Sequence[str]) -> str:
    return rf"regexp_matches(concat({', '.join(cells)}), '\S')"


def memory_limit(columns: int) -> str:
    """Past it, DuckDB sorts on disk. It reserves far more for each column than it touches."""
    return f"{300 + columns}MB"


def _checked(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """A decimal comma that is not quoted, in a file that commas divide, makes a row longer."""
    before = 0
    for batch in batches:
        if (row := batch["longer"].index(True).as_py()) >= 0:
            place = f"row {before + row + 1} below the header"
            raise DamagedError(f"It has more cells than names in {place}.")
        before += len(batch)
        yield batch.drop_columns("longer")


def _write(parquet: Path, batches: Iterator[pa.RecordBatch]) -> bool:
    """Whether there was anything to write."""
    if (first := next(batches, None)) is None:
        return False
    with pq.ParquetWriter(
        parquet, first.schema, use_dictionary=False, write_statistics=False
    ) as writer:
        writer.write_batch(first)
        for batch in batches:
            writer.write_batch(batch)
    return True
