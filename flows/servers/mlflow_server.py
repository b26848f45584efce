"""MLflow's UI and API on the workspace, in one process. `mlflow server` starts sixteen."""

import os
import socket
from contextlib import ExitStack
from typing import Any

from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.mlflow_adapter import server_app
from ...artifacts.tracking.mlflow_client import connect, tracking_uri, writing
from .process import ServerProcess, serve

_held = ExitStack()  # for as long as the server's process lives


class MlflowServer(ServerProcess):
    def __init__(self, workspace: Workspace, listener: socket.socket) -> None:
        settings = {
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            "MLFLOW_SERVER_ALLOWED_HOSTS": "*",  # the guard checks them, more strictly
        }
        log = workspace.root / "mlflow.log"
        super().__init__("MLflow", __name__, workspace, listener, log, settings)


def mlflow_login() -> str | None:
    """The server asks for what MLflow's clients are told to send."""
    user, password = (os.environ.get(f"MLFLOW_TRACKING_{n}") for n in ("USERNAME", "PASSWORD"))
    return f"{user}:{password}" if user and password else None


def _app(workspace: Workspace, listener: socket.socket) -> Any:
    from .guard import Guard

    _held.enter_context(writing(workspace))
    connect(workspace, rebuild=True)
    store, artifacts = tracking_uri(workspace), workspace.mlflow_artifacts.as_uri()
    app = server_app(store, os.environ.get("MLFLOW_REGISTRY_URI") or store, artifacts)
    return Guard(app, listener, mlflow_login())


if __name__ == "__main__":
    serve(_app)
