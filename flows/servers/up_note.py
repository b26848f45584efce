"""How other commands find the servers of the `demoflow up` that is running on a workspace."""

import contextlib
import json
import socket
from collections.abc import Iterator
from urllib.parse import urlsplit

from filelock import Timeout

from ...artifacts.store.files import write_atomically
from ...artifacts.store.login import read_note
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.mlflow_client import tracking_uri
from ...rl_core.base.errors import InputError
from .ports import PORTS


def write_note(workspace: Workspace, **urls: str) -> None:
    note = urls | {"machine": socket.gethostname()}
    write_atomically(workspace.root / "up.json", json.dumps(note).encode())


def mlflow_url(workspace: Workspace) -> str:
    """Where MLflow's UI is, or was last, or will be once `demoflow up` starts it."""
    parts = urlsplit(tracking_uri(workspace))
    if parts.scheme in ("http", "https"):
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
    return read_note(workspace).get("mlflow", f"http://127.0.0.1:{PORTS['mlflow']}")


def mlflow_link(mlflow: str, page: str, *query: str) -> str:
    """To a page of MLflow's UI, whose menus are otherwise those for language models."""
    return f"{mlflow}/#/{page}?{'&'.join([*query, 'workflowType=machine_learning'])}"


@contextlib.contextmanager
def only_up(workspace: Workspace) -> Iterator[None]:
    """Held for as long as `up` runs."""
    lock = workspace.lock("up")
    try:
        lock.acquire(timeout=0.5)  # `running_note` takes it for a moment
    except Timeout:
        where = f", at {url}" if (url := read_note(workspace).get("prefect")) else ""
        raise InputError(f"`demoflow up` is already running on {workspace.root}{where}.") from None
    try:
        (workspace.root / "up.json").unlink(missing_ok=True)
        yield
    finally:
        lock.release()
