"""CSV, Parquet and .npz files as one DuckDB view."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ....rl_core.base.errors import DamagedError, DemoflowError, missing_extra
from ...store.new_folder import scratch_folder
from ..formats import table_files
from ..reading.limits import check_limit
from ..reading.npz import Npz
from ..reading.source import Request
from .shards import (
    MAX_COLUMNS,
    Shard,
    literal,
    memory_limit,
    npz_shard,
    parquet_shard,
    path_literal,
    text_shard,
)

FILE = "file"  # a column that every folder has: the name of each row's shard
SETTINGS = {"threads": 1, "autoinstall_known_extensions": False}


class Table:
    """The view `cells` has `shard`, `line`, and for the i-th of `names`, the column `c{i}`."""

    def __init__(self, path: Path, request: Request) -> None:
        try:
            import duckdb
        except ImportError:
            raise missing_extra("Reading a table", "tables") from None

        self._scratch = request.files.enter_context(scratch_folder())
        database = duckdb.connect(self._scratch / "table.db", config=SETTINGS)
        self.sql = request.files.enter_context(database)
        self.sql.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        self.shards: list[Shard] = []
        self.files: list[str] = []  # their paths below the source, which are empty for a lone one
        for file in (file for file in table_files(path) if file not in request.repeated):
            name = file.relative_to(path).as_posix() if path.is_dir() else ""
            try:
                shard = self._shard(file, request)
            except (DemoflowError, duckdb.InvalidInputException, OSError, UnicodeError) as error:
                if not name or isinstance(error, PermissionError):
                    raise
                kind = type(error) if isinstance(error, DemoflowError) else DamagedError
                raise kind(f"{name}: {str(error)[:300]}") from error
            if shard and shard.rows:
                self.shards.append(shard)
                self.files.append(name)
            elif name:
                request.warn(f"{name} has no rows.")
        if not self.shards:
            raise DamagedError("It holds no whole episode: it has no rows.")
        self._leave_out_unfinished_rows(request)
        self._make_view()

    def column(self, name: str) -> str:
        return self._columns[self._key(name)]

    def one(self, query: str) -> tuple[Any, ...]:
        return next(iter(self.sql.execute(query).fetchall()), ())

    def place(self, shard: int, line: int) -> str:
        where = f" of {self.files[shard]}" if self.files[shard] else ""
        return f"row {line}{' below the header' if self.shards[shard].delimiter else ''}{where}"

    def files_without(self, name: str) -> list[str]:
        column = self.column(name)
        return [f for f, has in zip(self.files, self._held, strict=True) if column not in has]

    def _shard(self, file: Path, request: Request) -> Shard | None:
        parquet = self._scratch / f"{len(self.shards)}.parquet"
        with file.open("rb") as stream:
            start = stream.read(4)
        if not start:
            return None
        if start == b"PAR1" or file.suffix.lower() in (".parquet", ".pq"):
            return parquet_shard(file)
        if file.suffix.lower() == ".npz" or (start == b"PK\x03\x04" and file.suffix != ".xlsx"):
            with ExitStack() as files:  # a folder may hold more of them than can be open at once
                return npz_shard(Npz(file, replace(request, files=files)), parquet)
        return text_shard(file, parquet, self.sql)

    def _leave_out_unfinished_rows(self, request: Request) -> None:
        """A writer that ends its other files with a line end has not finished this one."""
        ends = [shard.last_row for shard in self.shards]
        unfinished = ("cut", "open") if "ended" in ends else ("cut",)
        for i, (shard, name) in enumerate(zip(self.shards, self.files, strict=True)):
            if shard.last_row in unfinished:
                self.shards[i] = replace(shard, rows=shard.rows - (shard.last_row == "open"))
                request.warn(
                    f"the last row of {name or 'the file'} is unfinished, and is left out. If it "
                    "is whole, end it with a line break."
                )
        if "open" in ends and "open" not in unfinished:
            request.warn("a file's last row has no line break. It looks whole, and is kept.")

    def _key(self, name: str) -> str:
        """Letter case is ignored, unless it tells two columns of a file apart."""
        return name if name.lower() in self._cased else name.lower()

    def _make_view(self) -> None:
        self._cased = {name for shard in self.shards for name in _twins(shard.columns)}
        partitions = [_partitions(file) for file in self.files]
        names: dict[str, str] = {}
        for name in (n for of in (*(s.columns for s in self.shards), *partitions) for n in of):
            names.setdefault(self._key(name), name)
        check_limit("The table", len(names) - bool(self.files[0]), MAX_COLUMNS, "columns")
        self.sql.execute(f"SET memory_limit = '{memory_limit(len(names))}'")
        self.names = _numbers_in_order(list(names.values()))
        self._columns = {self._key(name): f"c{i}" for i, name in enumerate(self.names)}
        self._held = [
            {*map(self.column, [*shard.columns, *folders])}
            for shard, folders in zip(self.shards, partitions, strict=True)
        ]

        alike = defaultdict(list)
        for i, shard in enumerate(self.shards):
            alike[str(shard.schema.types), *shard.columns, None, *partitions[i]].append(i)
        selects = [self._select(group, partitions) for group in alike.values()]
        types = defaultdict(set)
        for select in selects:
            for column, kind, *_ in self.sql.execute(f"DESCRIBE {select}").fetchall():
                types[column].add(kind)
        # Where files differ in a column's type, it is read as text.
        mixed = [column for column, kinds in types.items() if len(kinds) > 1]
        if mixed:
            casts = f"{', '.join(f'NULL::VARCHAR AS {column}' for column in mixed)} WHERE false"
            selects.insert(0, f"SELECT {casts}")
        self.sql.execute(f"CREATE TEMP VIEW cells AS {' UNION ALL BY NAME '.join(selects)}")
        described = {row[0]: row[1] for row in self.sql.execute("DESCRIBE cells").fetchall()}
        self.types = {name: described[self.column(name)] for name in self.names}

    def _select(self, group: Sequence[int], partitions: Sequence[dict[str, str]]) -> str:
        """Of shards that have the same columns."""
        shards = [self.shards[i] for i in group]

        def by_file(values: Iterable[object]) -> str:
            return f"[{', '.join(map(str, values))}][file_index::INT + 1]"

        columns = {}
        for name in partitions[group[0]]:
            values = [partitions[i][name] for i in group]
            # A folder's decimal mark is a point, whatever that of the files in it.
            kind = "DOUBLE" if all(re.fullmatch(r"-?\d+\.\d*[1-9]", v) for v in values) else "TEXT"
            columns[self.column(name)] = f"{by_file(map(literal, values))}::{kind}"
        columns |= {self.column(name): sql for name, sql in shards[0].columns.items()}
        paths = ", ".join(path_literal(shard.parquet) for shard in shards)
        aliases = ", ".join(f"a{i}" for i in range(len(shards[0].schema)))
        return (
            f"SELECT {by_file(group)} AS shard, file_row_number + 1 AS line, "
            f"{', '.join(f'{sql} AS {column}' for column, sql in columns.items())} "
            f"FROM read_parquet([{paths}], hive_partitioning = false) AS t({aliases}) "
            f"WHERE file_row_number < {by_file(shard.rows for shard in shards)}"
        )


def _twins(names: Iterable[str]) -> set[str]:
    """In lower case, those that differ from another in their case alone."""
    lower = sorted(name.lower() for name in names)
    return {name for name, other in pairwise(lower) if name == other}


def _partitions(file: str) -> dict[str, str]:
    """The columns that a shard's path below the source gives, such as `unit=7/`."""
    folders = (folder.partition("=") for folder in file.split("/")[:-1])
    values = {unquote(name): unquote(value) for name, equals, value in folders if name and equals}
    known = {k: "" if v == "__HIVE_DEFAULT_PARTITION__" else v for k, v in values.items()}
    return known | ({FILE: file} if file else {})


def _numbers_in_order(names: Sequence[str]) -> list[str]:
    """Names that differ only in their numbers swap places until those rise: x1, x2, x10."""
    families = defaultdict(list)
    for name in sorted(names, key=lambda name: [-int(n) for n in re.findall("[0-9]+", name)]):
        families[re.sub("[0-9]+", "0", name)].append(name)
    return [families[re.sub("[0-9]+", "0", name)].pop() for name in names]
