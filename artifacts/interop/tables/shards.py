"""Each file of a table as Parquet, so that files of any mix of types are read in one way."""

import glob
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ....rl_core.base.errors import DamagedError, InputError
from ...datasets.stream import Stream
from ..formats import PARQUET_SUFFIXES, UNREAD_SUFFIXES
from ..reading.arrays import Rows
from ..reading.arrow import is_list
from ..reading.limits import check_limit
from ..reading.npz import Npz
from ..reading.source import Request
from .csv_file import copy_rows

MAX_COLUMNS = 5000
BATCH_VALUES = 2**20


@dataclass(frozen=True)
class Shard:
    parquet: Path
    types: tuple[pa.DataType, ...]  # of the Parquet file's columns, which SQL calls `a0`, `a1`, …
    columns: dict[str, str]  # for each name, SQL in terms of those
    rows: int
    delimiter: str = ""
    last_row: str = ""  # of a text file: see Layout


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def path_literal(path: Path) -> str:
    return literal(glob.escape(str(path.absolute())))


def limit_memory(sql: Any, columns: int) -> None:
    """Past it, DuckDB sorts on disk. It reserves far more for each column than it touches."""
    check_limit("It", columns, MAX_COLUMNS, "columns")
    sql.execute(f"SET memory_limit = '{300 + columns}MB'")


def read_shard(file: Path, copy: Path, sql: Any, request: Request) -> Shard | None:
    """A file that is no Parquet is written to `copy`. None if it is empty."""
    with file.open("rb") as stream:
        start, suffix = stream.read(4), file.suffix.lower()
    if not start:
        return None
    if start == b"PAR1" or suffix in PARQUET_SUFFIXES:
        return _parquet_shard(file)
    if suffix in UNREAD_SUFFIXES:
        raise InputError("Save it as CSV or Parquet, or move it out of the folder.")
    if start == b"PK\x03\x04" or suffix == ".npz":
        with ExitStack() as files:  # a folder may hold more of them than can be open at once
            return _npz_shard(Npz(file, replace(request, files=files)), copy)
    return _text_shard(file, copy, sql)


def _parquet_shard(file: Path) -> Shard:
    try:
        with pq.ParquetFile(file) as parquet:
            schema, rows = parquet.schema_arrow, parquet.metadata.num_rows
    except pa.ArrowInvalid:
        raise DamagedError(
            "It is cut short or damaged: it has no Parquet footer. If it is still being written, "
            "start its name with _ or . until it is whole."
        ) from None
    columns = [leaf for i, f in enumerate(schema) for leaf in _leaves(f.name, f"a{i}", f.type)]
    if twice := [name for name, n in Counter(name for name, _ in columns).items() if n > 1]:
        raise InputError(f"Two columns are named '{twice[0]}'. Rename one.")
    return Shard(file, tuple(schema.types), dict(columns), rows)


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


def _npz_shard(file: Npz, copy: Path) -> Shard | None:
    """Its columns are the arrays of the greatest length, or one short of it."""
    arrays = file.readable()
    rows = max(map(len, arrays.values()), default=0)
    arrays = {name: array for name, array in arrays.items() if len(array) >= max(1, rows - 1)}
    if not arrays:
        raise DamagedError("It holds no arrays of numbers or text with a row for each step.")
    widths = {name: math.prod(array.shape[1:]) for name, array in arrays.items()}
    for name, width in widths.items():
        check_limit(f"A row of {name}", width, MAX_COLUMNS, "values")
    size = max(1, BATCH_VALUES // sum(widths.values()))
    columns = [_batches(array, rows, size) for array in arrays.values()]
    return _written(copy, list(arrays), zip(*columns, strict=True))


def _batches(array: Stream, rows: int, size: int) -> Iterator[pa.Array]:
    """An array that is one short ends with a null."""
    reader, width = Rows(array), math.prod(array.shape[1:])
    for start in range(0, rows, size):
        flat = reader.take(min(size, len(array) - start)).reshape(-1)
        cells = pa.array(flat.astype(np.float64) if flat.dtype.kind == "f" else flat)
        if width > 1:
            cells = pa.ListArray.from_arrays(np.arange(0, len(flat) + 1, width), cells)
        yield pa.concat_arrays([cells, pa.nulls(min(size, rows - start) - len(cells), cells.type)])


def _text_shard(file: Path, copy: Path, sql: Any) -> Shard | None:
    if not (layout := copy_rows(file, text := copy.with_name("rows.csv"))):
        return None
    named = {f"a{i}": name for i, name in enumerate(layout.names) if name}
    limit_memory(sql, len(named))
    cells = [f"a{i}" for i in range(layout.width + 1)]
    spare = cells[cells.index([*named][-1]) + 1 :]
    # Files that were joined end to end repeat their header.
    header = " AND ".join(
        f"replace({a}, ' ', '') = {literal(name.replace(' ', ''))}"
        for a, name in [*named.items()][-3:]
    )
    rows = sql.sql(
        f"SELECT {', '.join(named)}, {_filled(spare)} AS longer "
        f"FROM read_csv({path_literal(text)}, auto_detect = false, header = false, "
        f"columns = {dict.fromkeys(cells, 'VARCHAR')}, delim = '{layout.delimiter}', "
        "quote = '\"', escape = '\"', new_line = '\\n', null_padding = true, parallel = false, "
        "hive_partitioning = false, buffer_size = 8000000) "
        f"WHERE {_filled(cells)} AND ({header}) IS NOT TRUE"
    )
    batches = _checked(rows.to_arrow_reader(max(1, BATCH_VALUES // len(cells))))
    shard = _written(copy, list(named.values()), batches)
    return shard and replace(shard, delimiter=layout.delimiter, last_row=layout.last_row)


def _filled(cells: Sequence[str]) -> str:
    return rf"regexp_matches(concat({', '.join(cells)}), '\S')"


def _checked(batches: Iterable[pa.RecordBatch]) -> Iterator[list[pa.Array]]:
    """A decimal comma that is not quoted, in a file that commas divide, makes a row longer."""
    before = 0
    for batch in batches:
        if (row := batch["longer"].index(True).as_py()) >= 0:
            place = f"row {before + row + 1} below the header"
            raise DamagedError(f"It has more cells than names in {place}.")
        before += len(batch)
        yield batch.columns[:-1]


def _written(copy: Path, names: list[str], columns: Iterable[Sequence[pa.Array]]) -> Shard | None:
    batches = (pa.record_batch(list(arrays), names) for arrays in columns)
    if (first := next(batches, None)) is None:
        return None
    with pq.ParquetWriter(copy, first.schema, use_dictionary=False, write_statistics=False) as out:
        for batch in itertools.chain([first], batches):
            out.write_batch(batch)
    return _parquet_shard(copy)
