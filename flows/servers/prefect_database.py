"""Make the workspace's `prefect.db` fit to serve: create it, migrate it, or set it aside.

It holds only the history of runs and the UI's schedules. No result depends on it.
"""

import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from ...artifacts.store.files import write_atomically
from ...artifacts.tracking.mlflow_client import sqlite_uri
from ...tasks import prefect_adapter

CHECKED_BYTES = 2**26  # a larger file is only opened, which shows if it was cut short
DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)  # the last: no table
LOST = "Earlier runs, and schedules added in the UI, no longer show there. No result is lost."


def prepare_database(database: Path, warn: Callable[[str], None]) -> None:
    """Hold a lock, and have Prefect's settings name `database`."""
    note, old = database.with_name("migrated"), database.with_suffix(".db.migrating")
    installed = version("prefect").encode()
    is_current = note.exists() and note.read_bytes() == installed
    if database.exists() and not old.exists():
        if _revision(database) is None:
            aside = _move(database, _dated(database, "damaged"))
            warn(f"Prefect's database is damaged, so it was set aside as {aside}. {LOST}")
        elif not is_current:
            _move(database, old)
    if old.exists():  # also after a kill, in which case `database` is half made
        _migrate(old, database, warn)
    if not database.exists():
        new = database.with_suffix(".db.new")
        _remove(new)
        prefect_adapter.create_tables(sqlite_uri(new))
        _move(new, database)
    if not is_current:
        write_atomically(note, installed)


def _revision(database: Path) -> str | None:
    """Of its schema. None if the file is damaged."""
    try:
        with closing(sqlite3.connect(database, timeout=60)) as connection:
            row = connection.execute("SELECT version_num FROM alembic_version").fetchone()
            is_small = database.stat().st_size <= CHECKED_BYTES
            if is_small and connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                return None
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF not in DAMAGE:
            raise
        return None
    return row and row[0]


def _migrate(old: Path, database: Path, warn: Callable[[str], None]) -> None:
    """Into a new file, so that the old one is its own backup."""
    _remove(database)
    backup = _dated(database, "backup")
    try:
        prefect_adapter.migrate(_revision(old) or "head")
        _copy_rows(old, database)
        prefect_adapter.migrate()
    except Exception as error:
        if "disk" in str(error):  # full or failing, so the next start tries again
            raise
        _remove(database)
        cause = str(error).strip().partition("\n")[0]
        warn(f"Prefect's database cannot be migrated ({cause}). It is kept as {backup}. {LOST}")
    else:
        warn(f"Prefect's database was migrated for its new version. The old one is {backup}.")
    _move(old, backup)


def _copy_rows(source: Path, target: Path) -> None:
    with closing(sqlite3.connect(target)) as connection, connection:
        connection.execute("ATTACH ? AS old", (str(source),))

        def columns(table: str, schema: str) -> set[str]:
            query = "SELECT name FROM pragma_table_info(?, ?)"
            return {f'"{name}"' for (name,) in connection.execute(query, (table, schema))}

        tables = connection.execute("SELECT name FROM old.sqlite_master WHERE type = 'table'")
        for (table,) in tables.fetchall():
            if shared := ", ".join(columns(table, "old") & columns(table, "main")):
                connection.execute(
                    f'INSERT OR REPLACE INTO "{table}" ({shared}) '
                    f'SELECT {shared} FROM old."{table}"'
                )


def _dated(database: Path, word: str) -> Path:
    return database.with_suffix(f".db.{word}-{time.strftime('%Y%m%d-%H%M%S')}")


def _move(database: Path, target: Path) -> Path:
    """With its journals, which SQLite would play back into whatever file took its name."""
    _remove(target)
    for suffix in ("-wal", "-journal", ""):
        if (file := Path(f"{database}{suffix}")).exists():
            file.rename(f"{target}{suffix}")
    _remove(database)
    return target


def _remove(database: Path) -> None:
    for suffix in ("", "-wal", "-shm", "-journal"):
        Path(f"{database}{suffix}").unlink(missing_ok=True)
