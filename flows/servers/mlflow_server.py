"""MLflow's UI and API on the workspace, in one process. `mlflow server` starts sixteen."""

import os
import socket
from typing import Any

from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.mlflow_client import connect, tracking_uri
from .process import ServerProcess, serve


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
    connect(workspace)  # creates the database, or mends its paths
    from mlflow.server import constants, handlers

    from .guard import Guard

    store, artifacts = tracking_uri(workspace), workspace.mlflow_artifacts.as_uri()
    registry = os.environ.get("MLFLOW_REGISTRY_URI") or store
    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = store
    os.environ[constants.REGISTRY_STORE_URI_ENV_VAR] = registry
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = artifacts
    handlers.initialize_backend_stores(store, registry, artifacts)
    from mlflow.server.fastapi_app import app

    return Guard(app, listener, mlflow_login())


if __name__ == "__main__":
    serve(_app)
