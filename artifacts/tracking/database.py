"""The workspace's `mlflow.db`: created, migrated, rebuilt, or told that the workspace has moved."""

import contextlib
import json
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from ...rl_core.base.errors import DamagedError, StageError
from ..store.files import read_json, write_atomically
from ..store.workspace import Workspace
from . import mlflow_adapter as adapter
from .mlflow_adapter import Alias, open_tables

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


def damage_of(database: Path, thorough: bool = False) -> str | None:
    """What is wrong with it. Unless `thorough`, a large one is checked only for being cut short."""
    try:
        with open_tables(database) as tables:
            ask = tables.connection.execute
            ask("BEGIN")  # no writer may change its size meanwhile
            if tables.revision() is None:
                return "it has no schema"
            if (size := database.stat().st_size) % ask("PRAGMA page_size").fetchone()[0]:
                return "it is cut short"
            checked = thorough or size <= ALWAYS_CHECKED_BYTES
            if checked and ask("PRAGMA quick_check(1)").fetchone()[0] != "ok":
                return "some of its pages are garbled"
    except UnicodeDecodeError:
        return "its schema is garbled"
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF not in _DAMAGE:
            raise
        return str(error)
    return None


def prepare(workspace: Workspace, rebuild: bool = False) -> None:
    """Make it fit to open. Only a command that puts records back should `rebuild` a damaged one."""
    if not _is_ready(workspace, rebuild):
        with workspace.lock("mlflow"):
            _mend(workspace, rebuild)
    note_aliases(workspace)


def note_aliases(workspace: Workspace) -> None:
    """They alone cannot be put back from the stages, so their loss must be named."""
    with contextlib.suppress(OSError, sqlite3.Error):  # such as a read-only workspace
        with open_tables(workspace.mlflow_database) as tables:
            aliases = tables.aliases()
        if aliases != _noted_aliases(workspace):
            write_atomically(workspace.root / "mlflow.aliases", json.dumps(aliases).encode())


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
    if not _holds_data(database) or not is_at_home(workspace) or damage_of(database, thorough):
        return False
    with open_tables(database) as tables:
        return tables.revision() == adapter.revisions()[0]


def _mend(workspace: Workspace, rebuild: bool) -> None:
    database = workspace.mlflow_database
    if not _holds_data(database):
        lost = _noted_aliases(workspace)
        _create(workspace)
        if lost:
            _report(workspace, f"{database} was gone, and is made anew. {_losses(lost)}")
    elif damage := damage_of(database, rebuild) or _migrate(workspace):
        if not rebuild:
            raise DamagedError(
                f"{database} is damaged: {damage}. Restore it from a backup; or run any "
                "experiment, which sets it aside and starts a new one."
            )
        _set_aside(workspace, damage)
    else:
        _mend_paths(workspace)
    write_atomically(home_note(workspace), workspace.root.as_uri().encode())


def _holds_data(database: Path) -> bool:
    """Whatever opens a deleted database leaves an empty file."""
    return database.exists() and database.stat().st_size > 0


def _create(workspace: Workspace) -> None:
    # SQLite would play the former database's journal back into the new one.
    for leftover in workspace.root.glob("mlflow.db-*"):
        leftover.unlink()
    with _replacement(workspace) as new:
        adapter.create_schema(sqlite_uri(new), workspace.mlflow_artifacts.as_uri())
    adapter.drop_connections()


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
    backup = database.with_name(f"mlflow-backup-{time.strftime('%Y%m%d-%H%M%S')}.db")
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


def _set_aside(workspace: Workspace, damage: str) -> None:
    database = workspace.mlflow_database
    aside = database.with_name(f"mlflow-damaged-{time.strftime('%Y%m%d-%H%M%S')}.db")
    shutil.copyfile(database, aside)
    lost = _noted_aliases(workspace)
    with contextlib.suppress(sqlite3.Error, UnicodeDecodeError), open_tables(aside) as tables:
        tables.connection.execute("PRAGMA writable_schema = ON")  # reads what is left of a cut file
        lost = tables.aliases() or lost
    _report(
        workspace,
        f"{database} was damaged: {damage}. It is set aside as {aside.name}, and made anew. Each "
        "experiment's next run puts its records and models back, and versions count from 1 again. "
        f"{_losses(lost)}",
    )
    os.truncate(database, 0)
    _create(workspace)


def _mend_paths(workspace: Workspace) -> None:
    """The database says where it was made, so the note may be garbled or gone."""
    home, note = workspace.root.as_uri(), home_note(workspace)
    folders = workspace.mlflow_artifacts.name, workspace.stages.name
    with open_tables(workspace.mlflow_database) as tables:
        noted = note.read_text("utf-8", "replace") if note.is_file() else ""
        for old in {noted, tables.artifact_root().removesuffix(f"/{folders[0]}")} - {home}:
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
    finally:
        new.unlink(missing_ok=True)


def _copy(source: Path, destination: Path) -> None:
    with open_tables(source) as tables, contextlib.closing(sqlite3.connect(destination)) as copy:
        tables.connection.backup(copy)


def _noted_aliases(workspace: Workspace) -> list[Alias]:
    try:
        return [Alias(*row) for row in read_json(workspace.root / "mlflow.aliases")]
    except (DamagedError, TypeError):
        return []


def _losses(aliases: list[Alias]) -> str:
    if not aliases:
        return "No alias is known to be lost."
    named = (
        f"{a.model}@{a.alias} (version {a.version}{f', digest {a.digest[:8]}' if a.digest else ''})"
        for a in aliases
    )
    return f"These aliases are lost: {', '.join(named)}. Set them again, in MLflow or by `promote`."


def _report(workspace: Workspace, repair: str) -> None:
    """The log keeps it, as a scheduled run's warning may go unread."""
    for name, when in (("mlflow.news", ""), ("mlflow-repairs.log", time.strftime("%F %T "))):
        with (workspace.root / name).open("a", encoding="utf-8") as file:
            print(when + repair, file=file)
