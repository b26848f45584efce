"""Connect to the workspace's MLflow database, or to the one the user has chosen."""

import logging
import os
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from ...rl_core.base.errors import StageError
from ..store.files import write_atomically
from ..store.workspace import Workspace, turn_telemetry_off

if TYPE_CHECKING:
    from mlflow import MlflowClient

# Where MLflow keeps absolute paths.
_PATH_COLUMNS = [
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
    ("datasets", "dataset_source"),
]


def sqlite_uri(database: Path) -> str:
    return "sqlite:///" + str(database).replace("%", "%25").replace("?", "%3F")


def chosen_uri() -> str | None:
    """MLFLOW_TRACKING_URI, or what the caller gave `mlflow.set_tracking_uri`."""
    mlflow = sys.modules.get("mlflow")
    if mlflow and getattr(mlflow, "is_tracking_uri_set", bool)():
        return mlflow.get_tracking_uri()
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def tracking_uri(workspace: Workspace) -> str:
    return chosen_uri() or sqlite_uri(workspace.mlflow_database)


def connect(workspace: Workspace) -> "MlflowClient":
    turn_telemetry_off()
    # MLflow's own defaults would wait for minutes on a server that is down.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    from mlflow import MlflowClient

    if "MLFLOW_LOGGING_LEVEL" not in os.environ:
        for name in ("mlflow", "alembic"):
            logging.getLogger(name).setLevel(logging.ERROR)
    uri = tracking_uri(workspace)
    if uri == sqlite_uri(workspace.mlflow_database):
        _prepare_database(workspace)
    elif other := _workspace_of(uri):
        _prepare_database(other)
    elif uri.startswith("sqlite") and workspace.root.exists():
        with workspace.lock("mlflow"):  # processes that create a database at once fail
            MlflowClient(uri, uri).search_experiments(max_results=1)
    return MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)


def upload(client: "MlflowClient", folder: Path, location: str) -> None:
    """By location: the client remembers where it first found an id, though workspaces move."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    get_artifact_repository(location, client.tracking_uri).log_artifacts(str(folder))


@contextmanager
def plain_failures(workspace: Workspace) -> Iterator[None]:
    """For a command that cannot go on without MLflow."""
    turn_telemetry_off()
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    try:
        yield
    except (MlflowException, SQLAlchemyError, sqlite3.Error) as error:
        place = tracking_uri(workspace).rpartition("@")[2]  # without any password
        cause = "it cannot be reached" if "Max retries" in str(error) else str(error)[:300]
        raise StageError(f"MLflow at {place} failed: {cause.splitlines()[0]}.") from error


def _workspace_of(uri: str) -> Workspace | None:
    """The workspace whose database this is, however the path was spelt."""
    if not uri.startswith("sqlite:///"):
        return None
    database = Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0])).resolve()
    owner = Workspace(database.parent)
    return owner if database == owner.mlflow_database and _note(owner).exists() else None


def _note(workspace: Workspace) -> Path:
    """Says where the workspace was when its database was last opened."""
    return workspace.root / "mlflow.home"


def _prepare_database(workspace: Workspace) -> None:
    """Create the database, or mend its paths if the workspace has moved."""
    database, note = workspace.mlflow_database, _note(workspace)
    home = workspace.root.as_uri()
    if _holds_data(database) and note.exists() and note.read_text() == home:
        return
    with workspace.lock("mlflow"):
        if not _holds_data(database):
            _create_database(workspace)
        elif note.exists() and (old := note.read_text()):
            with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
                for table, column in _PATH_COLUMNS:
                    for folder in (workspace.mlflow_artifacts.name, workspace.stages.name):
                        connection.execute(
                            f"UPDATE {table} SET {column} = replace({column}, ?, ?)",
                            (f"{old}/{folder}", f"{home}/{folder}"),
                        )
        write_atomically(note, home.encode())


def _holds_data(database: Path) -> bool:
    """Whatever opens a deleted database leaves an empty file."""
    return database.exists() and database.stat().st_size > 0


def _create_database(workspace: Workspace) -> None:
    """Under another name at first: a kill during the migrations would leave it unusable."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    # SQLite would play a deleted database's journal back into the new one.
    for leftover in [*workspace.root.glob("mlflow-new-*"), *workspace.root.glob("mlflow.db-*")]:
        leftover.unlink()
    new = workspace.root / f"mlflow-new-{os.urandom(4).hex()}.db"
    SqlAlchemyStore(sqlite_uri(new), workspace.mlflow_artifacts.as_uri()).engine.dispose()
    new.rename(workspace.mlflow_database)
