"""A Prefect server on the workspace's database.

Prefect's own temporary server prints its troubles, drops task records at exit, and outlives a
killed parent.
"""

import os
import secrets
import socket
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ...artifacts.store.one_host import claim
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.mlflow_client import sqlite_uri
from ...rl_core.base.errors import InputError
from ...tasks import prefect_adapter
from .prefect_database import prepare_database
from .process import ServerProcess, serve, warn_parent

ONE_HOST = "is using this workspace's Prefect database, and SQLite is safe on one host only"


class _OnOneHost(ServerProcess):
    def _claim(self, workspace: Workspace) -> str | None:
        """The host that is using the database already, if there is one."""
        self.held = ExitStack()
        return self.held.enter_context(claim(workspace, "prefect"))

    def stop(self) -> None:
        with self.held:
            super().stop()


class PrefectServer(_OnOneHost):
    """With the UI and the scheduler, for `demoflow up`."""

    def __init__(self, workspace: Workspace, listener: socket.socket) -> None:
        if other := self._claim(workspace):
            raise InputError(
                f"The host {other} {ONE_HOST}. Wait for its runs to end, or start `up` there."
            )
        home = workspace.prefect_home
        defaults = {
            "PREFECT_SERVER_UI_API_URL": "/api",  # right by any name, and through a tunnel
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            # A short interval would otherwise fill the list of runs with a hundred upcoming ones.
            "PREFECT_SERVER_SERVICES_SCHEDULER_MIN_SCHEDULED_TIME": "PT30S",
            "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "10",
        }
        settings = defaults | dict(os.environ) | _settings(workspace, ui=True)
        super().__init__("Prefect", __name__, workspace, listener, home / "up.log", settings)


class TemporaryServer(_OnOneHost):
    """The API alone, for as long as one command."""

    def __init__(self, workspace: Workspace) -> None:
        workspace.create()
        if other := self._claim(workspace):
            print(
                f"Warning: The host {other} {ONE_HOST}. So this run will not show in Prefect's UI. "
                "To have it there, set PREFECT_API_URL to a server that every host reaches.",
                file=sys.stderr,
            )
            workspace = Workspace(Path(self.held.enter_context(tempfile.TemporaryDirectory())))
        # Whoever reaches the API can run code, and any user of this machine can reach the port.
        self.auth = f"demoflow:{secrets.token_hex(16)}"
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        settings = _settings(workspace, ui=False) | {"PREFECT_SERVER_API_AUTH_STRING": self.auth}
        log = workspace.prefect_home / "server.log"
        super().__init__("Prefect", __name__, workspace, listener, log, settings)


def _settings(workspace: Workspace, ui: bool) -> dict[str, str]:
    return {
        "PREFECT_HOME": str(workspace.prefect_home),
        "PREFECT_SERVER_UI_ENABLED": str(ui),
        "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
        "PREFECT_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",  # which imports every integration
        "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
    }


_for_life = ExitStack()


def _app(workspace: Workspace, listener: socket.socket) -> Any:
    from prefect.settings import get_current_settings, temporary_settings

    from .guard import Guard
    from .retry import RetryWhenBusy

    with workspace.lock("prefect"):
        if prefect_adapter.uses_default_database():
            # Prefect's own URL would have a `%20` or `?` in the path read as URL syntax.
            database = workspace.prefect_home / "prefect.db"
            url = sqlite_uri(database).replace("sqlite", "sqlite+aiosqlite", 1)
            _for_life.enter_context(temporary_settings({"server.database.connection_url": url}))
            prepare_database(database, warn_parent)
        else:
            prefect_adapter.migrate()
    app = prefect_adapter.server_app(get_current_settings().server.ui.enabled)
    return Guard(RetryWhenBusy(app), listener)


if __name__ == "__main__":
    serve(_app)
