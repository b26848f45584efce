"""CSV, Parquet and .npz files as one DuckDB view."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ....rl_core.base.errors import DamagedError, DemoflowError, missing_extra
from ...store.new_folder import scratch_folder
from ..formats import table_files
from ..reading.source import Request
from .shards import Shard, limit_memory, literal, path_literal, read_shard

FILE = "file"  # a column that every folder has: the name of each row's shard
MAX_LINES = 2**40  # a row's `place` is its shard * MAX_LINES + its line
SETTINGS = {"threads": 1, "autoinstall_known_extensions": False}


class Table:
    """The view `cells` has `shard`, `line`, `place`, and for the i-th of `names`, `c{i}`."""

    def __init__(self, path: Path, request: Request) -> None:
        try:
            import duckdb
        except ImportError:
            raise missing_extra("Reading a table", "tables") from None

        scratch = request.files.enter_context(scratch_folder())
        self.sql = request.files.enter_context(duckdb.connect(scratch / "db", config=SETTINGS))
        self.sql.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        self.sql.execute("PRAGMA disable_checkpoint_on_shutdown")  # the file is only deleted then
        self.shards: list[Shard] = []
        self.files: list[str] = []  # their paths below the source, which are empty for a lone one
        self._read_shards(path, scratch, request)
        self._leave_out_unfinished_rows(request)
        self._make_view()

    def column(self, name: str) -> str:
        return self._columns[self._key(name)]

    def one(self, query: str) -> tuple[Any, ...]:
        return next(iter(self.sql.execute(query).fetchall()), ())

    def where(self, place: int) -> str:
        shard, line = divmod(int(place), MAX_LINES)
        below = " below the header" if self.shards[shard].delimiter else ""
        return f"row {line}{below} of {self.files[shard] or 'the file'}"

    def files_without(self, name: str) -> list[str]:
        return [
            file
            for file, shard in zip(self.files, self.shards, strict=True)
            if self._key(name) not in map(self._key, [*shard.columns, *_partitions(file)])
        ]

    def _read_shards(self, path: Path, scratch: Path, request: Request) -> None:
        for i, file in enumerate(f for f in table_files(path) if f not in request.repeated):
            name = file.relative_to(path).as_posix() if path.is_dir() else ""
            try:
                shard = read_shard(file, scratch / f"{i}.parquet", self.sql, request)
            except Exception as error:  # each library has errors of its own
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

    def _leave_out_unfinished_rows(self, request: Request) -> None:
        """A writer that ends its other files with a line end has not finished this one."""
        others_end = any(shard.last_row == "ended" for shard in self.shards)
        for i, (shard, name) in enumerate(zip(self.shards, self.files, strict=True)):
            if shard.last_row == "open" and not others_end:
                request.warn("a file's last row has no line break. It looks whole, and is kept.")
            elif shard.last_row in ("open", "cut"):
                self.shards[i] = replace(shard, rows=shard.rows - (shard.last_row == "open"))
                request.warn(
                    f"the last row of {name or 'the file'} is unfinished, and is left out. If it "
                    "is whole, end it with a line break."
                )

    def _key(self, name: str) -> str:
        """Letter case is ignored, unless it tells two columns of a file apart."""
        return name if name.lower() in self._cased else name.lower()

    def _make_view(self) -> None:
        counts = (Counter(map(str.lower, shard.columns)) for shard in self.shards)
        self._cased = {name for count in counts for name in count if count[name] > 1}
        names: dict[str, str] = {}
        for columns in (*(shard.columns for shard in self.shards), *map(_partitions, self.files)):
            for name in columns:
                names.setdefault(self._key(name), name)
        limit_memory(self.sql, len(names.keys() - {FILE}))
        self.names = _numbers_in_order(list(names.values()))
        self._columns = {self._key(name): f"c{i}" for i, name in enumerate(self.names)}

        alike = defaultdict(list)
        for i, (file, shard) in enumerate(zip(self.files, self.shards, strict=True)):
            alike[shard.types, tuple(shard.columns), tuple(_partitions(file))].append(i)
        # A column that is text in one file becomes text in all.
        union = " UNION ALL BY NAME ".join(map(self._select, alike.values()))
        self.sql.execute(f"CREATE TEMP VIEW cells AS {union}")
        types = {row[0]: row[1] for row in self.sql.execute("DESCRIBE cells").fetchall()}
        self.types = {name: types[self.column(name)] for name in self.names}

    def _select(self, group: Sequence[int]) -> str:
        """Of shards that have the same columns."""
        shards = [self.shards[i] for i in group]
        partitions = [_partitions(self.files[i]) for i in group]

        def by_file(values: Iterable[object]) -> str:
            return f"[{', '.join(map(str, values))}][file_index::INT + 1]"

        columns = {}
        for name in partitions[0]:
            values = [folders[name] for folders in partitions]
            # A folder's decimal mark is a point, whatever that of the files in it.
            kind = "DOUBLE" if all(re.fullmatch(r"-?\d+\.\d*[1-9]", v) for v in values) else "TEXT"
            columns[self.column(name)] = f"{by_file(map(literal, values))}::{kind}"
        columns |= {self.column(name): sql for name, sql in shards[0].columns.items()}
        paths = ", ".join(path_literal(shard.parquet) for shard in shards)
        aliases = ", ".join(f"a{i}" for i in range(len(shards[0].types)))
        return (
            f"SELECT {by_file(group)} AS shard, file_row_number + 1 AS line, "
            f"shard * {MAX_LINES} + line AS place, "
            f"{', '.join(f'{sql} AS {column}' for column, sql in columns.items())} "
            f"FROM read_parquet([{paths}], hive_partitioning = false) AS t({aliases}) "
            f"WHERE file_row_number < {by_file(shard.rows for shard in shards)}"
        )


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
