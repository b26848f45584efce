"""Connect to the workspace's MLflow database, or to the one the user has chosen."""

import logging
import os
import sqlite3
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from ...rl_core.base.errors import StageError
from ..store.one_host import claim, other_host
from ..store.up_state import login_at
from ..store.workspace import Workspace, turn_telemetry_off
from .database import back_up, home_file, prepare, sqlite_uri
from .failures import failure_of

if TYPE_CHECKING:
    from mlflow import MlflowClient

_DEFAULTS = {
    # MLflow's own would wait for minutes on a server that is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def chosen_uri() -> str | None:
    """MLFLOW_TRACKING_URI, or what the caller gave `mlflow.set_tracking_uri`."""
    mlflow = sys.modules.get("mlflow")  # which another thread may be importing still
    if mlflow and hasattr(mlflow, "is_tracking_uri_set") and mlflow.is_tracking_uri_set():
        return mlflow.get_tracking_uri()
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def tracking_uri(workspace: Workspace) -> str:
    return chosen_uri() or sqlite_uri(workspace.mlflow_database)


def database_owner(workspace: Workspace) -> Workspace | None:
    """The workspace whose database is in use, however its path was spelt."""
    if (uri := tracking_uri(workspace)) == sqlite_uri(workspace.mlflow_database):
        return workspace
    if not uri.startswith("sqlite:///"):
        return None
    database = Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0])).resolve()
    owner = Workspace(database.parent)
    is_ours = owner == workspace or home_file(owner).exists()
    return owner if database == owner.mlflow_database and is_ours else None


def print_warning(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def connect(
    workspace: Workspace, thorough: bool = False, warn: Callable[[str], None] = print_warning
) -> "MlflowClient":
    """A workspace's damaged database is restored. `thorough` checks even a large one whole."""
    turn_telemetry_off()
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    warnings.filterwarnings("ignore", "IProgress not found")  # MLflow's tqdm, in a notebook
    from mlflow import MlflowClient

    if "MLFLOW_LOGGING_LEVEL" not in os.environ:  # what it logs, it also raises
        for name in ("mlflow", "alembic"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    uri, owner = tracking_uri(workspace), database_owner(workspace)
    if uri.startswith("sqlite"):
        _refuse(other_host(owner or workspace, "mlflow"))
    elif login := login_at(workspace, uri):
        user, _, password = login.partition(":")
        os.environ.update(MLFLOW_TRACKING_USERNAME=user, MLFLOW_TRACKING_PASSWORD=password)
    if owner:
        prepare(owner, thorough, warn)
    elif uri.startswith("sqlite") and workspace.root.exists():
        with workspace.lock("mlflow"):  # processes that create a database at once fail
            MlflowClient(uri, uri).search_experiments(max_results=1)
    return MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)


@contextmanager
def writing(workspace: Workspace) -> Iterator[None]:
    """Keeps other hosts out of a SQLite database meanwhile, and then backs it up."""
    if not tracking_uri(workspace).startswith("sqlite"):
        yield
        return
    owner = database_owner(workspace)
    with claim(owner or workspace, "mlflow") as first:
        _refuse(first)
        try:
            yield
        finally:
            if owner:
                back_up(owner)


@contextmanager
def readable_errors(workspace: Workspace) -> Iterator[None]:
    """For a command that cannot go on without MLflow."""
    turn_telemetry_off()
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    try:
        yield
    except (MlflowException, SQLAlchemyError, sqlite3.Error) as error:
        raise failure_of(error, tracking_uri(workspace)) from error


def _refuse(host: str | None) -> None:
    if host:
        raise StageError(
            f"MLflow's database is in use on {host}, and SQLite is not safe to share between "
            "hosts. Set MLFLOW_TRACKING_URI to an MLflow server, such as that of `demoflow up`; "
            "or try again once that host is done."
        )
