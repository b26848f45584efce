"""Make the workspace's `prefect.db` fit to serve: create it, migrate it, or set it aside.

It holds only the history of runs and the UI's schedules. No result depends on it.
"""

import time
from importlib.metadata import version
from pathlib import Path

from ...artifacts.store.files import write_atomically
from ...artifacts.tracking.database import copy_database, damage_of, is_damage, sqlite_uri
from ...tasks import prefect_adapter
from .process import Warn

LOST = "Earlier runs, and schedules added in the UI, no longer show there. No result is lost."


def prepare_database(database: Path, warn: Warn) -> None:
    """Hold a lock, and have Prefect's settings name `database`."""
    note, installed = database.with_name("migrated"), version("prefect").encode()
    is_current = note.exists() and note.read_bytes() == installed
    if database.exists() and damage_of(database, thorough=False, has_registry=False):
        aside = database.rename(_dated(database, "damaged"))
        warn(f"Prefect's database is damaged, so it was set aside as {aside}. {LOST}")
    if database.exists() and not is_current:
        _migrate(database, warn)
    if not database.exists():
        # SQLite would replay the former database's journal into the new one.
        for suffix in ("-wal", "-shm", "-journal", ".new", ".new-journal"):
            Path(f"{database}{suffix}").unlink(missing_ok=True)
        prefect_adapter.create_tables(sqlite_uri(new := Path(f"{database}.new")))
        new.rename(database)
    if not is_current:
        write_atomically(note, installed)


def _migrate(database: Path, warn: Warn) -> None:
    copy_database(database, backup := _dated(database, "backup"))
    try:
        prefect_adapter.migrate()
    except Exception as error:
        if not is_damage(error):  # a full disk: the next start tries again
            raise
        database.unlink()
        cause = str(error).strip().partition("\n")[0]
        warn(f"Prefect's database cannot be migrated ({cause}). It is kept as {backup}. {LOST}")
    else:
        warn(f"Prefect's database was migrated for its new version. The old one is {backup}.")


def _dated(database: Path, word: str) -> Path:
    return database.with_suffix(f".db.{word}-{time.strftime('%Y%m%d-%H%M%S')}")
