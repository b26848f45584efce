"""The workspace's `mlflow.db`: created, migrated, backed up, restored, and moved.

Runs can be put back from the stages, but version numbers, aliases and decisions cannot. So the file
is copied to `mlflow.backup` whenever its model registry has changed.
"""

import contextlib
import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ...rl_core.base.errors import DamagedError, StageError
from ..store.files import sync, write_atomically
from ..store.workspace import Workspace
from . import mlflow_adapter as adapter
from .mlflow_adapter import Rows, open_tables

ALWAYS_CHECKED_BYTES = 32 * 2**20  # reading every page of this takes about a tenth of a second
UNREADABLE = (sqlite3.Error, UnicodeDecodeError)
_DAMAGE = (
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_CONSTRAINT,
)


def sqlite_uri(database: Path) -> str:
    return "sqlite:///" + str(database).replace("%", "%25").replace("?", "%3F")


def home_file(workspace: Workspace) -> Path:
    """Says where the workspace was when its database was last opened."""
    return workspace.root / "mlflow.home"


def backup_file(workspace: Workspace) -> Path:
    return workspace.root / "mlflow.backup"


def prepare(workspace: Workspace, thorough: bool, warn: Callable[[str], None]) -> None:
    """Make it fit to open. Unless `thorough`, only the registry of a large one is checked."""

    def report(repair: str) -> None:  # the log keeps it, as a scheduled run's warning may go unread
        warn(repair)
        with (workspace.root / "mlflow-repairs.log").open("a", encoding="utf-8") as log:
            print(time.strftime("%F %T"), repair, file=log)

    if not (is_intact(workspace, thorough) and _has_latest_schema(workspace)):
        with workspace.lock("mlflow"):
            if fault := _fault(workspace, thorough):
                _restore(workspace, fault, report)
            if not _has_latest_schema(workspace):
                _migrate(workspace, report)
            _relocate(workspace)
    back_up(workspace, thorough)


def is_intact(workspace: Workspace, thorough: bool = False) -> bool:
    """Whether it needs neither restoring nor relocating. Imports no MLflow."""
    return _last_home(workspace) == workspace.root.as_uri() and not _fault(workspace, thorough)


def back_up(workspace: Workspace, thorough: bool = False) -> None:
    """If the registry has changed. A damaged or older database never replaces the backup."""
    database, backup = workspace.mlflow_database, backup_file(workspace)
    # It is done without in a workspace that is read-only.
    with contextlib.suppress(OSError, *UNREADABLE), workspace.lock("mlflow-backup"):
        saved = -1 if damage_of(backup, thorough) else _changes(backup)
        with open_tables(database) as tables:
            changes, checksum = tables.registry_state()
            if changes < saved or (changes == saved and checksum):
                return
            tables.seal_registry()
        with _scratch(backup) as copy:
            copy_database(database, copy)
            if not damage_of(copy, thorough=True):
                copy.replace(backup)
                sync(workspace.root)


def damage_of(database: Path, thorough: bool, has_registry: bool = True) -> str | None:
    """None if it is sound. Without `has_registry`, this serves for Prefect's database too."""
    if not _exists(database):
        return "it is gone"
    try:
        with open_tables(database) as tables:
            tables.connection.execute("BEGIN")  # no writer may change it meanwhile
            if tables.revision() is None:
                return "it has no schema"
            size = database.stat().st_size
            if size % tables.pragma("page_size"):
                return "it is cut short"
            if (thorough or size <= ALWAYS_CHECKED_BYTES) and tables.pragma("quick_check") != "ok":
                return "some of its pages are garbled"
            if has_registry and not tables.registry_is_intact():
                return "its model registry is garbled"
            return None
    except UNREADABLE as error:
        if not is_damage(error):
            raise
        return str(error).splitlines()[0][:200]


def is_damage(error: BaseException) -> bool:
    """Whether a database's content is at fault, and not its disk or a lock."""
    error = getattr(error, "orig", error)  # SQLAlchemy wraps SQLite's
    # Text that cannot be decoded is an error of Python's, which has no code.
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
    return code in _DAMAGE and not isinstance(error, OSError)


def _fault(workspace: Workspace, thorough: bool) -> str | None:
    """Why it must be restored."""
    database, backup = workspace.mlflow_database, backup_file(workspace)
    if damage := damage_of(database, thorough):
        return damage
    saved = _changes(backup)
    with open_tables(database) as tables:  # an old copy, or one that MLflow made after a deletion
        is_older = tables.registry_state()[0] < saved
    return "it is older than its backup" if is_older and not damage_of(backup, True) else None


def _restore(workspace: Workspace, fault: str, report: Callable[[str], None]) -> None:
    """From its backup, or else anew; with its own registry, if that is newer and can be read."""
    database, backup = workspace.mlflow_database, backup_file(workspace)
    has_backup = not damage_of(backup, thorough=True)
    is_newer = not has_backup or _changes(database) > _changes(backup)
    registry = _read_registry(database) if is_newer else None
    if not (has_backup or registry) and (_exists(database) or backup.exists()):
        raise DamagedError(
            f"{database} cannot be used: {fault}. It has no usable {backup.name}, so the champions "
            "are not known. Restore either file; or delete both, which loses every alias and "
            "starts version numbers from 1 again."
        )

    with _scratch(database) as new:
        if has_backup:
            copy_database(backup, new)
        else:
            adapter.create_schema(sqlite_uri(new), workspace.mlflow_artifacts.as_uri())
        with open_tables(new) as tables:
            if registry:
                tables.replace_registry(registry)
            aliases = [f"{m}@{alias} (version {number})" for m, alias, number in tables.aliases()]
        kept = ""
        if _exists(database):
            aside = shutil.copyfile(database, _dated(database, "damaged"))
            kept = f" It is set aside as {aside.name}."
        database.write_bytes(b"")
        for journal in workspace.root.glob("mlflow.db-*"):  # SQLite would replay it
            journal.unlink()
        copy_database(new, database)
    adapter.drop_connections()
    if has_backup or kept or home_file(workspace).exists():  # else it is a new workspace's first
        report(
            f"{database} could not be used: {fault}.{kept} It is restored, with "
            f"{', '.join(aliases) or 'no aliases'}. The next run puts back any lost records."
        )


def _migrate(workspace: Workspace, report: Callable[[str], None]) -> None:
    """On a copy, as a kill during MLflow's migrations would leave it unusable."""
    database = workspace.mlflow_database
    with _scratch(database) as new:
        copy_database(database, new)
        try:
            adapter.upgrade_schema(sqlite_uri(new))
        except Exception as error:
            if not is_damage(error):
                raise
            raise StageError(
                f"{database} cannot be migrated: {str(error).splitlines()[0][:200]}. If a newer "
                "MLflow wrote it, install that. Otherwise move the file away, and it is restored."
            ) from error
        copy_database(database, before := _dated(database, "backup"))
        copy_database(new, database)
    report(f"{database} was migrated to this MLflow's schema. Its backup is {before}.")


def _relocate(workspace: Workspace) -> None:
    """MLflow stores absolute paths. It also says where it was made, should `home_file` be lost."""
    home, artifacts = workspace.root.as_uri(), workspace.mlflow_artifacts.name
    with open_tables(workspace.mlflow_database) as tables:
        for old in {_last_home(workspace), tables.artifact_root().removesuffix(f"/{artifacts}")}:
            if old != home and old.startswith("file:///"):
                for folder in (artifacts, workspace.stages.name):
                    tables.replace_in_paths(f"{old}/{folder}", f"{home}/{folder}")
    write_atomically(home_file(workspace), home.encode())


def _last_home(workspace: Workspace) -> str:
    file = home_file(workspace)
    return file.read_text("utf-8", "replace") if file.is_file() else ""


def _has_latest_schema(workspace: Workspace) -> bool:
    with open_tables(workspace.mlflow_database) as tables:
        return tables.revision() == adapter.latest_revision()


def _changes(database: Path) -> int:
    with contextlib.suppress(*UNREADABLE), open_tables(database) as tables:
        return tables.registry_state()[0]
    return -1


def _read_registry(database: Path) -> Rows | None:
    with contextlib.suppress(*UNREADABLE), open_tables(database) as tables:
        return tables.registry() if tables.registry_is_intact() else None
    return None


def _exists(database: Path) -> bool:
    """Whatever opens a deleted database leaves an empty file."""
    return database.exists() and database.stat().st_size > 0


@contextlib.contextmanager
def _scratch(database: Path) -> Iterator[Path]:
    """Hold a lock. The name is new each time, as MLflow keeps its connections by name."""
    for leftover in database.parent.glob(f".{database.name}.*"):
        leftover.unlink()
    new = database.with_name(f".{database.name}.{os.urandom(4).hex()}")
    try:
        yield new
    finally:
        new.unlink(missing_ok=True)


def copy_database(source: Path, destination: Path) -> None:
    """In one transaction, which a server that has either file open sees."""
    with open_tables(source) as tables, contextlib.closing(sqlite3.connect(destination)) as copy:
        tables.connection.backup(copy)


def _dated(database: Path, word: str) -> Path:
    return database.with_name(f"mlflow-{word}-{time.strftime('%Y%m%d-%H%M%S')}.db")
