"""The workspace's `mlflow.db`: created, migrated, restored, or told that it has moved."""

import contextlib
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from ...rl_core.base.errors import StageError
from ..store.files import sync, write_atomically
from ..store.workspace import Workspace
from . import mlflow_adapter as adapter
from .mlflow_adapter import open_tables
from .registry_backup import (
    Backup,
    back_up,
    backup_file,
    contradicts,
    is_outdated,
    latest_registry,
    read_backup,
)

ALWAYS_CHECKED_BYTES = 32 * 2**20  # reading every page of this takes about a tenth of a second
_DAMAGE = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def sqlite_uri(database: Path) -> str:
    return "sqlite:///" + str(database).replace("%", "%25").replace("?", "%3F")


def home_note(workspace: Workspace) -> Path:
    """Says where the workspace was when its database was last opened."""
    return workspace.root / "mlflow.home"


def is_at_home(workspace: Workspace) -> bool:
    note = home_note(workspace)
    return note.is_file() and note.read_bytes() == workspace.root.as_uri().encode()


def damage_of(workspace: Workspace, thorough: bool = False) -> str | None:
    """What is wrong with it. Unless `thorough`, only the registry of a large one is read."""
    database, backup = workspace.mlflow_database, read_backup(workspace)
    try:
        with open_tables(database) as tables:
            ask = tables.connection.execute
            ask("BEGIN")  # no writer may change it meanwhile
            if tables.revision() is None:
                return "it has no schema"
            if (size := database.stat().st_size) % ask("PRAGMA page_size").fetchone()[0]:
                return "it is cut short"
            checked = thorough or size <= ALWAYS_CHECKED_BYTES
            if checked and ask("PRAGMA quick_check(1)").fetchone()[0] != "ok":
                return "some of its pages are garbled"
            if not tables.registry_is_intact() or (backup and contradicts(tables, backup)):
                return "its model registry is garbled"
    except UnicodeDecodeError:
        return "its schema is garbled"
    except sqlite3.DatabaseError as error:
        # Text that cannot be decoded is an error of Python's, which has no code.
        if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF not in _DAMAGE:
            raise
        return str(error).splitlines()[0][:200]
    return None


def prepare(workspace: Workspace, thorough: bool = False) -> None:
    """Make it fit to open, with the registry that it last had."""
    if not _is_ready(workspace, thorough):
        with workspace.lock("mlflow"):
            _mend(workspace, thorough)
    back_up(workspace)


def take_news(workspace: Workspace) -> list[str]:
    """The repairs that nobody has been told of, whichever process made them."""
    if not (file := workspace.root / "mlflow.news").exists():
        return []
    with workspace.lock("mlflow"), contextlib.suppress(FileNotFoundError):
        news = file.read_text("utf-8", "replace").splitlines()
        file.unlink()
        return news
    return []


def _is_ready(workspace: Workspace, thorough: bool) -> bool:
    database = workspace.mlflow_database
    if not _holds_data(database) or not is_at_home(workspace) or damage_of(workspace, thorough):
        return False
    with open_tables(database) as tables:
        return tables.revision() == adapter.revisions()[0] and not is_outdated(workspace)


def _mend(workspace: Workspace, thorough: bool) -> None:
    database = workspace.mlflow_database
    if not _holds_data(database):
        if _create(workspace, latest_registry(workspace)):
            _report_restored(workspace, "was gone, and is made anew")
    elif damage := damage_of(workspace, thorough) or _migrate(workspace):
        backup, aside = latest_registry(workspace), _dated(database, "damaged")
        shutil.copyfile(database, aside)
        os.truncate(database, 0)
        _create(workspace, backup)
        _report_restored(workspace, f"was damaged: {damage}. It is set aside as {aside.name}")
    elif is_outdated(workspace):
        _copy(database, aside := _dated(database, "backup"))
        _restore(workspace, database, latest_registry(workspace))
        older = f"was older than {backup_file(workspace).name}. It is copied to {aside.name}"
        _report_restored(workspace, older)
    _mend_paths(workspace, database)
    write_atomically(home_note(workspace), workspace.root.as_uri().encode())


def _holds_data(database: Path) -> bool:
    """Whatever opens a deleted database leaves an empty file."""
    return database.exists() and database.stat().st_size > 0


def _create(workspace: Workspace, backup: Backup) -> bool:
    """Whether there were models to restore."""
    # SQLite would play the former database's journal back into the new one.
    for leftover in workspace.root.glob("mlflow.db-*"):
        leftover.unlink()
    with _replacement(workspace) as new:
        adapter.create_schema(sqlite_uri(new), workspace.mlflow_artifacts.as_uri())
        _restore(workspace, new, backup)
    adapter.drop_connections()
    return bool(backup["registry"]["registered_models"])


def _restore(workspace: Workspace, database: Path, backup: Backup) -> None:
    with open_tables(database) as tables:
        tables.restore(backup["registry"], backup["training_runs"])
        _mend_paths(workspace, database, backup["home"])
        tables.count_changes(at_least=backup["changes"] + 1)  # last, as it says that all is there


def _migrate(workspace: Workspace) -> str | None:
    """To the installed MLflow's schema. Returns why it cannot be, and then changes nothing."""
    database = workspace.mlflow_database
    with open_tables(database) as tables:
        revision = tables.revision()
    if revision == adapter.revisions()[0]:
        return None
    if revision not in adapter.revisions():
        raise StageError(
            f"{database} has a schema ({revision}) that this MLflow does not know. Install the "
            "newer MLflow that wrote it; or move the file away, and the next run starts a new one."
        )
    backup = _dated(database, "backup")
    _copy(database, backup)
    try:
        with _replacement(workspace) as new:
            _copy(database, new)
            adapter.upgrade_schema(sqlite_uri(new))
    except Exception as error:
        backup.unlink()
        code = getattr(getattr(error, "orig", error), "sqlite_errorcode", sqlite3.SQLITE_ERROR)
        if isinstance(error, OSError) or code & 0xFF not in (*_DAMAGE, sqlite3.SQLITE_CONSTRAINT):
            raise  # such as a full disk, which is no fault of the database's
        return f"its schema cannot be migrated ({str(error).splitlines()[0][:200]})"
    _report(workspace, f"{database} was migrated to this MLflow's schema. Its backup is {backup}.")
    return None


def _mend_paths(workspace: Workspace, database: Path, *earlier_homes: str) -> None:
    """The database says where it was made, so the note may be garbled or gone."""
    home, note = workspace.root.as_uri(), home_note(workspace)
    folders = workspace.mlflow_artifacts.name, workspace.stages.name
    with open_tables(database) as tables:
        noted = note.read_text("utf-8", "replace") if note.is_file() else ""
        made_in = tables.artifact_root().removesuffix(f"/{folders[0]}")
        for old in {noted, made_in, *earlier_homes} - {home}:
            for folder in folders if old.startswith("file:///") else ():
                tables.replace_in_paths(f"{old}/{folder}", f"{home}/{folder}")


@contextlib.contextmanager
def _replacement(workspace: Workspace) -> Iterator[Path]:
    """A database to work on, which becomes the workspace's in one transaction.

    A kill during MLflow's migrations would leave it unusable. It is copied in, not renamed, so
    that a server which has the file open sees the change.
    """
    for leftover in workspace.root.glob("mlflow-new-*"):
        leftover.unlink()
    new = workspace.root / f"mlflow-new-{os.urandom(4).hex()}.db"
    try:
        yield new
        _copy(new, workspace.mlflow_database)
        sync(workspace.root)
    finally:
        new.unlink(missing_ok=True)


def _copy(source: Path, destination: Path) -> None:
    with open_tables(source) as tables, contextlib.closing(sqlite3.connect(destination)) as copy:
        tables.connection.backup(copy)


def _dated(database: Path, word: str) -> Path:
    return database.with_name(f"mlflow-{word}-{time.strftime('%Y%m%d-%H%M%S')}.db")


def _report_restored(workspace: Workspace, what_happened: str) -> None:
    with open_tables(workspace.mlflow_database) as tables:
        aliases = [f"{a.model}@{a.alias} (version {a.version})" for a in tables.aliases()]
    _report(
        workspace,
        f"{workspace.mlflow_database} {what_happened}. The registered models are restored, with "
        f"{', '.join(aliases) or 'no aliases'}. Each experiment's next run puts its runs back.",
    )


def _report(workspace: Workspace, repair: str) -> None:
    """The log keeps it, as a scheduled run's warning may go unread."""
    for name, when in (("mlflow.news", ""), ("mlflow-repairs.log", time.strftime("%F %T "))):
        with (workspace.root / name).open("a", encoding="utf-8") as file:
            print(when + repair, file=file)
