"""A Prefect server on the workspace's database, which lasts as long as one command.

Prefect's own temporary server prints its troubles, drops task records at exit, and outlives a
killed parent. This one logs to a file, and stops cleanly when its standard input closes.
"""

import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..artifacts.workspace import Workspace, turn_telemetry_off
from ..rl_core.errors import StageError

STOP_SECONDS = 10


class TemporaryServer:
    """Starts at once, in the background; `wait` blocks until it answers."""

    def __init__(self, workspace: Workspace) -> None:
        turn_telemetry_off()
        workspace.create()
        workspace.prefect_home.mkdir(exist_ok=True)
        self.log = workspace.prefect_home / "server.log"
        # Whoever reaches the API can run code, and any user of this machine can reach the port.
        self.auth = f"demoflow:{secrets.token_hex(16)}"
        settings = {
            "PREFECT_HOME": str(workspace.prefect_home),
            "PREFECT_SERVER_API_AUTH_STRING": self.auth,
            "PREFECT_SERVER_UI_ENABLED": "false",
            "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
        }
        with socket.create_server(("127.0.0.1", 0)) as listener, self.log.open("w") as log:
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(workspace.root), str(listener.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Ctrl-C must leave it time to record the interruption
                env=os.environ | settings,
            )

    def wait(self) -> None:
        assert self.process.stdout
        if not self.process.stdout.readline():
            last = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise StageError(f"Prefect's server did not start: {last} (more in {self.log})")

    def stop(self) -> None:
        try:
            self.process.communicate(timeout=STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def prepare_database(workspace: Workspace) -> None:
    """Create or migrate Prefect's database, one process at a time. PREFECT_HOME must be set."""
    import asyncio

    from prefect.server.database import provide_database_interface

    note = workspace.prefect_home / "migrated"
    database = workspace.prefect_home / "prefect.db"
    with workspace.lock("prefect"):
        if database.exists() and note.exists() and note.read_text() == version("prefect"):
            return
        if not (database.exists() and note.exists()):  # a kill may have cut its creation short
            for leftover in (note, *workspace.prefect_home.glob("prefect.db*")):
                leftover.unlink(missing_ok=True)
        asyncio.run(provide_database_interface().create_db())
        note.write_text(version("prefect"))


def _serve(workspace: Workspace, descriptor: int) -> None:
    ready = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    running: list[Any] = []

    def stop_with_parent() -> None:
        sys.stdin.read()
        if running:
            time.sleep(0.1)  # for the last events to reach the service that records tasks
            running[0].should_exit = True
            time.sleep(STOP_SECONDS / 2)
        os._exit(0)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    os.environ["PREFECT_SERVER_DATABASE_MIGRATE_ON_START"] = "false"
    import uvicorn
    from prefect.server.api.server import create_app

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if self.started:
                running.append(self)
                print("ready", file=ready, flush=True)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            await super().shutdown(sockets)
            os._exit(0)  # all is written, and tearing the interpreter down takes a second

    prepare_database(workspace)
    app = create_app(ephemeral=True, final=True)
    config = uvicorn.Config(app, log_level="warning", lifespan="on", timeout_graceful_shutdown=1)
    Server(config).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    _serve(Workspace(Path(sys.argv[1])), int(sys.argv[2]))
