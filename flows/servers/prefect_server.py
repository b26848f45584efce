"""A Prefect server on the workspace's database.

Prefect's own temporary server prints its troubles, drops task records at exit, and outlives a
killed parent.
"""

import os
import secrets
import socket
from importlib.metadata import version
from typing import Any

from ...artifacts.store.workspace import Workspace
from .process import ServerProcess, serve


class PrefectServer(ServerProcess):
    """With the UI and the scheduler, for `demoflow up`."""

    def __init__(self, workspace: Workspace, listener: socket.socket) -> None:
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


class TemporaryServer(ServerProcess):
    """The API alone, for as long as one command."""

    def __init__(self, workspace: Workspace) -> None:
        workspace.create()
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
        "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
    }


def _prepare_database(workspace: Workspace) -> None:
    """Create or migrate Prefect's database, one process at a time."""
    import asyncio

    from prefect.server.database import provide_database_interface
    from prefect.settings import get_current_settings

    note = workspace.prefect_home / "migrated"
    database = workspace.prefect_home / "prefect.db"
    url = get_current_settings().server.database.connection_url
    with workspace.lock("prefect"):
        if url and not url.get_secret_value().endswith(str(database)):  # the user's own
            return asyncio.run(provide_database_interface().create_db())
        if database.exists() and note.exists() and note.read_text() == version("prefect"):
            return
        if not (database.exists() and note.exists()):  # a kill may have cut its creation short
            for leftover in (note, *workspace.prefect_home.glob("prefect.db*")):
                leftover.unlink(missing_ok=True)
        asyncio.run(provide_database_interface().create_db())
        note.write_text(version("prefect"))


def _app(workspace: Workspace, listener: socket.socket) -> Any:
    from prefect.server.api.server import create_app
    from prefect.settings import get_current_settings

    from .guard import Guard
    from .retry import RetryWhenBusy

    _prepare_database(workspace)
    app = create_app(ephemeral=not get_current_settings().server.ui.enabled, final=True)
    return Guard(RetryWhenBusy(app), listener)


if __name__ == "__main__":
    serve(_app)
