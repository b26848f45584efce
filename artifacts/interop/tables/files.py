"""CSV, Parquet and .npz files as one DuckDB table."""

import glob
import math
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ....rl_core.base.errors import DamagedError, InputError, missing_extra
from ..formats import table_files
from ..reading.arrays import NpyArray, Rows, row_count
from ..reading.limits import check_limit
from ..reading.npz import Npz
from ..reading.source import Request
from ..text import decoded

MAX_COLUMNS = 5000
TOP_ROWS = 200  # the header is looked for among these
BATCH_ROWS = 2**16
FILE = "file"  # a column that every folder has: the name of each row's shard
# Past the limit, DuckDB sorts on disk.
SETTINGS = {"memory_limit": "300MB", "threads": 1, "autoinstall_known_extensions": False}


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Table:
    """The view `cells` has `shard`, `line`, and for the i-th of `names`, the column `c{i}`."""

    def __init__(self, path: Path, request: Request) -> None:
        try:
            import duckdb
        except ImportError:
            raise missing_extra("Reading a table", "tables") from None

        self._scratch = Path(request.files.enter_context(tempfile.TemporaryDirectory()))
        database = duckdb.connect(self._scratch / "table.db", config=SETTINGS)
        self.sql = request.files.enter_context(database)
        self.sql.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        self.files, self.delimiter = table_files(path), ""
        self._shards = [str(file.relative_to(path)) for file in self.files] if path.is_dir() else []
        with self.files[0].open("rb") as file:
            start = file.read(4)
        if start == b"PAR1":
            self.names, select = self._parquet()
        elif start == b"PK\x03\x04":
            self.names, select = self._npz(Npz(path, request))
        else:
            self.names, select = self._text()
        check_limit("The table", len(self.names), MAX_COLUMNS, "columns")
        if self._shards and FILE not in map(str.lower, self.names):
            shard = f"[{', '.join(map(literal, self._shards))}][shard + 1]"
            select = f"SELECT *, {shard} AS c{len(self.names)} FROM ({select})"
            self.names.append(FILE)
        self.sql.execute(f"CREATE TEMP VIEW cells AS {select}")
        described = self.sql.execute("DESCRIBE cells").fetchall()[2:]
        self.types = {name: row[1] for name, row in zip(self.names, described, strict=True)}

    def column(self, name: str) -> str:
        return f"c{self.names.index(name)}"

    def one(self, query: str) -> tuple[Any, ...]:
        return self.sql.execute(query).fetchone() or ()

    def place(self, shard: int, line: int) -> str:
        where = f" of {self._shards[shard]}" if self._shards else ""
        return f"row {line}{' below the header' * bool(self.delimiter)}{where}"

    def _parquet(self) -> tuple[list[str], str]:
        paths = ", ".join(literal(glob.escape(str(file.absolute()))) for file in self.files)
        source = f"read_parquet([{paths}], union_by_name = true)"
        names = [row[0] for row in self.sql.execute(f"DESCRIBE FROM {source}").fetchall()]
        columns = ", ".join(f"{_quoted(name)} AS c{i}" for i, name in enumerate(names))
        places = "file_index::INT AS shard, file_row_number + 1 AS line"
        return names, f"SELECT {places}, {columns} FROM {source}"

    def _npz(self, file: Npz) -> tuple[list[str], str]:
        """Its columns are the arrays of the greatest length, or one short of it."""
        arrays = {name: array for name, array in file.readable().items() if array.shape}
        rows = max((row_count(name, array) for name, array in arrays.items()), default=0)
        arrays = {name: array for name, array in arrays.items() if array.shape[0] >= rows - 1 > 0}
        if not arrays:
            raise DamagedError("It holds no arrays of numbers or text with a row for each step.")
        for name, array in arrays.items():
            check_limit(f"A row of {name}", math.prod(array.shape[1:]), MAX_COLUMNS, "values")
        batches = _batches(list(arrays.values()), rows)
        first = next(batches)
        reader = pa.RecordBatchReader.from_batches(
            first.schema, (b for part in ([first], batches) for b in part)
        )
        self.sql.register("arrays", reader)
        self.sql.execute("CREATE TABLE loaded AS FROM arrays")
        return list(arrays), "SELECT 0 AS shard, rowid + 1 AS line, * FROM loaded"

    def _text(self) -> tuple[list[str], str]:
        """Every cell stays text, as its decimal mark or spelling of dates is not known yet."""
        names: list[str] = []
        self.sql.execute("CREATE TABLE loaded (shard INT, line BIGINT)")
        for shard, file in enumerate(self.files):
            source, header, skipped = self._sheet(file)
            for name in header:
                if name and name.lower() not in map(str.lower, names):
                    self.sql.execute(f"ALTER TABLE loaded ADD c{len(names)} VARCHAR")
                    names.append(name)
            places = {name.lower(): f"c{i}" for i, name in enumerate(names)}
            cells = [f"#{i + 2} AS {places[name.lower()]}" for i, name in enumerate(header) if name]
            numbered = f"(SELECT row_number() OVER () - {skipped} AS line, * FROM {source})"
            # A decimal comma that is not quoted, in a file that commas divide, makes a row longer.
            named = max(i for i, name in enumerate(header) if name) + 1
            spare = [f"nullif(trim(#{i + 2}), '') NOTNULL" for i in range(named, len(header))]
            wide = f"SELECT line FROM {numbered} WHERE line > 0 AND ({' OR '.join(spare)}) LIMIT 1"
            if spare and (found := self.one(wide)):
                raise DamagedError(f"It has more cells than names in {self.place(shard, *found)}.")
            self.sql.execute(
                f"INSERT INTO loaded BY NAME SELECT {shard} AS shard, line, {', '.join(cells)} "
                f"FROM {numbered} WHERE line > 0"
            )
        return names, "FROM loaded"

    def _sheet(self, file: Path) -> tuple[str, list[str], int]:
        """A query of the file's rows, its header, and the number of the row that holds that."""
        path, (source, top) = literal(glob.escape(str(self._as_utf8(file)))), ("", [])
        # Left to choose, DuckDB takes decimal commas for delimiters.
        for self.delimiter in "\t;|, ":
            source = (
                f"read_csv({path}, delim = '{self.delimiter}', header = false, all_varchar = true, "
                "quote = '\"', escape = '\"', comment = '', null_padding = true, "
                "parallel = false, hive_partitioning = false, buffer_size = 8000000)"
            )
            top = self._top(source)
            if len(top) and np.median([n for row in top if (n := _width(row))] or 0) > 1:
                break
        else:
            raise InputError(f"{file.name} has no columns that tabs, semicolons or commas divide.")
        width = np.median([n for row in top if (n := _width(row))])
        skipped, header = next((i, row) for i, row in enumerate(top) if _is_header(row, width))
        return source, _names(header), skipped + 1

    def _top(self, source: str) -> list[list[str]]:
        import duckdb

        try:
            rows = self.sql.execute(f"FROM {source} LIMIT {TOP_ROWS}").fetchall()
        except duckdb.InvalidInputException:  # quotes make no sense with this delimiter
            return []
        return [[(cell or "").strip() for cell in row] for row in rows]

    def _as_utf8(self, file: Path) -> Path:
        with pa.input_stream(str(file)) as stream:  # which unpacks a .gz
            start = stream.read(2**22)
        whole = start if len(start) < 2**22 else start[: start.rfind(b"\n") // 4 * 4]
        if (encoding := decoded(whole).encoding) in ("ascii", "utf_8"):
            return file.absolute()
        source = pa.transcoding_input_stream(pa.input_stream(str(file)), encoding, "utf-8")
        with source, (self._scratch / "utf8.csv").open("wb") as copy:
            shutil.copyfileobj(source, copy)
        return self._scratch / "utf8.csv"


def _width(row: Sequence[str]) -> int:
    return max((i + 1 for i, cell in enumerate(row) if cell), default=0)


def _is_header(row: Sequence[str], width: float) -> bool:
    """A title fills few cells. pandas leaves the first name empty."""
    return sum(map(bool, row)) > max(1, width * 0.6) or _width(row) >= width


def _names(header: Sequence[str]) -> list[str]:
    names = [" ".join(name.split()) for name in (header[0].lstrip("#"), *header[1:])]
    counted = [str(i) for i in range(len(names))]  # pandas' names for columns that have none
    if all(re.fullmatch(r"[-+.,\d]*([eE][-+]?\d+)?", n) for n in names) and names != counted:
        raise InputError("Its first row holds numbers. Add a row of column names above it.")
    lower = [name.lower() for name in names if name]
    if twice := [name for name in names if name and lower.count(name.lower()) > 1]:
        raise InputError(f"Two columns are named '{twice[0]}'. Rename one.")
    return names


def _batches(arrays: Sequence[NpyArray], rows: int) -> Iterator[pa.RecordBatch]:
    readers = [Rows(array) for array in arrays]
    size = max(1, BATCH_ROWS * 16 // sum(math.prod(array.shape[1:]) for array in arrays))
    for start in range(0, rows, size):
        count, columns = min(size, rows - start), []
        for array, reader in zip(arrays, readers, strict=True):
            values = reader.take(min(count, array.shape[0] - start))
            width = math.prod(array.shape[1:])
            flat = values.reshape(-1)
            cells = pa.array(flat.astype(np.float64) if flat.dtype.kind == "f" else flat)
            cells = pa.FixedSizeListArray.from_arrays(cells, width) if width > 1 else cells
            columns.append(pa.concat_arrays([cells, pa.nulls(count - len(cells), cells.type)]))
        yield pa.record_batch(columns, [f"c{i}" for i in range(len(arrays))])
