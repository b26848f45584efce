"""A Prefect server on the workspace's database.

Prefect's own temporary server prints its troubles, drops task records at exit, and outlives a
killed parent.
"""

import os
import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ...artifacts.store.one_host import claim
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.database import sqlite_uri
from ...rl_core.base.errors import StageError
from ...tasks import prefect_adapter
from .prefect_database import prepare_database
from .process import ServerProcess, Warn, serve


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
            # It would fail a run when its pause ends. The runner resumes it, as the UI promises.
            "PREFECT_SERVER_SERVICES_PAUSE_EXPIRATIONS_ENABLED": "false",
            "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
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
        # No browser has that login, and fetching a token would slow each client's start.
        settings["PREFECT_SERVER_API_CSRF_PROTECTION_ENABLED"] = "false"
        # Nobody watches, so tasks' states are written together: each second, and as it stops.
        settings["PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE"] = "500"
        settings["PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL"] = "1"
        log = workspace.prefect_home / "server.log"
        super().__init__("Prefect", __name__, workspace, listener, log, settings)


def _settings(workspace: Workspace, ui: bool) -> dict[str, str]:
    return {
        "PREFECT_HOME": str(workspace.prefect_home),
        "PREFECT_SERVER_UI_ENABLED": str(ui),
        "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
        "PREFECT_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",  # which imports every integration
        "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "1",
        "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
        "PY_KEY_VALUE_DISABLE_BEARTYPE": "true",  # a dependency's type checks, slow to set up
    }


@contextmanager
def _open_app(workspace: Workspace, listener: socket.socket, warn: Warn) -> Iterator[Any]:
    from prefect.settings import get_current_settings, temporary_settings

    from .guard import Guard
    from .redirect import RedirectToMlflow
    from .retry import RetryWhenBusy

    settings, database = get_current_settings(), workspace.prefect_home / "prefect.db"
    ui, url = settings.server.ui.enabled, settings.server.database.connection_url
    with ExitStack() as stack:
        if url and url.get_secret_value() != f"sqlite+aiosqlite:///{settings.home}/prefect.db":
            with workspace.lock("prefect"):  # the user's own database
                prefect_adapter.migrate()
        else:
            if host := stack.enter_context(claim(workspace, "prefect")):
                in_use = f"The host {host} is using this workspace's Prefect database"
                if ui:
                    raise StageError(f"{in_use}. Wait, or start `up` there.")
                warn(
                    f"{in_use}. To see this run in the UI, set PREFECT_API_URL to a shared server."
                )
                database = Path(stack.enter_context(tempfile.TemporaryDirectory()), "prefect.db")
            # Prefect's own URL would have a `%20` or `?` in the path read as URL syntax.
            url = sqlite_uri(database).replace("sqlite", "sqlite+aiosqlite", 1)
            stack.enter_context(temporary_settings({"server.database.connection_url": url}))
            with workspace.lock("prefect"):
                prepare_database(database, warn)
        app = RedirectToMlflow(RetryWhenBusy(prefect_adapter.server_app(ui)), workspace)
        yield Guard(app, listener)


if __name__ == "__main__":
    serve(_open_app)
