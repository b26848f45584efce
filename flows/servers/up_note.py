"""How other commands find the servers of the `demoflow up` that is running on a workspace."""

import contextlib
import json
import socket
from collections.abc import Iterator
from urllib.parse import urlsplit

from filelock import Timeout

from ...artifacts.store.files import read_json, write_atomically
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.mlflow_client import tracking_uri
from ...rl_core.base.errors import DamagedError, InputError
from .ports import PORTS

LOCAL_HOSTS = ("127.0.0.1", "localhost", "::1")


def read_note(workspace: Workspace) -> dict[str, str]:
    """What the last `up` wrote. It may have stopped since."""
    try:
        return read_json(workspace.root / "up.json")
    except (DamagedError, OSError):
        return {}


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


def running_api(workspace: Workspace) -> str | None:
    """The URL of the Prefect API, if `up` is running on this machine."""
    note = read_note(workspace)
    if note.get("machine") != socket.gethostname():
        return None
    try:
        with workspace.lock("up").acquire(timeout=0):
            return None
    except Timeout:
        return note.get("api")


@contextlib.contextmanager
def only_up(workspace: Workspace) -> Iterator[None]:
    """Held for as long as `up` runs."""
    lock = workspace.lock("up")
    try:
        lock.acquire(timeout=0.5)  # `running_api` takes it for a moment
    except Timeout:
        where = f", at {url}" if (url := read_note(workspace).get("prefect")) else ""
        raise InputError(f"`demoflow up` is already running on {workspace.root}{where}.") from None
    try:
        (workspace.root / "up.json").unlink(missing_ok=True)
        yield
    finally:
        lock.release()
