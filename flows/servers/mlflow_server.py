"""MLflow's UI and API on the workspace, in one process. `mlflow server` starts sixteen."""

import asyncio
import os
import re
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.database import back_up, prepare
from ...artifacts.tracking.mlflow_adapter import drop_connections, server_app
from ...artifacts.tracking.mlflow_client import connect, database_owner, tracking_uri, writing
from .process import ServerProcess, Warn, serve


class MlflowServer(ServerProcess):
    def __init__(self, workspace: Workspace, listener: socket.socket, login: str = "") -> None:
        settings = {
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            "MLFLOW_SERVER_ALLOWED_HOSTS": "*",  # the guard checks them, more strictly
        }
        if login:  # for this process alone: clients would send it to any MLflow
            user, _, password = login.partition(":")
            settings |= {"MLFLOW_TRACKING_USERNAME": user, "MLFLOW_TRACKING_PASSWORD": password}
        log = workspace.root / "mlflow.log"
        super().__init__("MLflow", __name__, workspace, listener, log, settings)


def mlflow_login() -> str | None:
    """The server asks for what MLflow's clients are told to send."""
    user, password = (os.environ.get(f"MLFLOW_TRACKING_{n}") for n in ("USERNAME", "PASSWORD"))
    return f"{user}:{password}" if user and password else None


def _backing_up(app: Any, workspace: Workspace) -> Any:
    """An alias that is set in the UI is in the backup before the UI hears so."""

    async def serve_request(scope: dict[str, Any], receive: Any, send: Any) -> None:
        async def send_after_backup(message: dict[str, Any]) -> None:
            if message["type"] == "http.response.start":
                await asyncio.to_thread(back_up, workspace)
            await send(message)

        in_registry = re.search("/registered-models/|/model-versions/", scope.get("path", ""))
        if not in_registry or scope.get("method") == "GET":
            return await app(scope, receive, send)
        # First, or damage would pass for part of this change.
        await asyncio.to_thread(prepare, workspace, thorough=False, warn=print)
        drop_connections()
        await app(scope, receive, send_after_backup)

    return serve_request


@contextmanager
def _open_app(workspace: Workspace, listener: socket.socket, warn: Warn) -> Iterator[Any]:
    from .guard import Guard
    from .pages import Pages

    with writing(workspace):
        connect(workspace, thorough=True, warn=warn)
        store, artifacts = tracking_uri(workspace), workspace.mlflow_artifacts.as_uri()
        app = server_app(store, os.environ.get("MLFLOW_REGISTRY_URI") or store, artifacts)
        if owner := database_owner(workspace):
            app = _backing_up(app, owner)
        with closing(Pages(app, workspace)) as with_pages:
            yield Guard(with_pages, listener, mlflow_login())


if __name__ == "__main__":
    serve(_open_app)
