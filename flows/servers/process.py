"""A web server in a process of its own, which logs to a file and never outlives its parent.

The parent opens the port, so a taken one is known at once. The server stops when its standard
input closes, which the operating system does however the parent ends.
"""

import atexit
import gc
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeAlias

from ...artifacts.store.workspace import Workspace, turn_telemetry_off
from ...rl_core.base.child_process import exit_with_parent
from ...rl_core.base.errors import StageError

STOP_SECONDS = 10
READY, WARNING = "ready", "Warning: "  # how the lines begin that a server tells its parent

Warn: TypeAlias = Callable[[str], None]
OpenApp: TypeAlias = Callable[[Workspace, socket.socket, Warn], AbstractContextManager[Any]]


class ServerProcess:
    """Starts at once, in the background; `wait` blocks until it answers."""

    def __init__(
        self,
        name: str,
        module: str,
        workspace: Workspace,
        listener: socket.socket,
        log: Path,
        settings: Mapping[str, str],
    ) -> None:
        turn_telemetry_off()
        self.name, self.log = name, log
        log.parent.mkdir(exist_ok=True)
        with listener, log.open("w") as file:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(workspace.root), str(listener.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Ctrl-C must leave it time to record the interruption
                env={**os.environ, **settings},
            )

    def wait(self) -> None:
        assert self.process.stdout
        while (line := self.process.stdout.readline().decode().strip()).startswith(WARNING):
            print(line, file=sys.stderr)
        if line != READY:
            raise StageError(
                f"{self.name}'s server did not start: {line or 'it was ended'} (more in {self.log})"
            )

    def check(self) -> None:
        if self.process.poll() is not None:
            raise StageError(f"{self.name}'s server has stopped. Its log is {self.log}.")

    def stop(self) -> None:
        try:
            self.process.communicate(timeout=STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def collect_garbage_less_often() -> None:
    """Call before importing Prefect or MLflow. Searching their objects for cycles takes seconds."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # or they are searched once more at exit


def serve(open_app: OpenApp) -> None:
    """The main function of a server's process. `open_app` gives its ASGI app."""
    import uvicorn

    collect_garbage_less_often()
    workspace, listener = Workspace(Path(sys.argv[1])), socket.socket(fileno=int(sys.argv[2]))
    parent = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def tell_parent(text: str) -> None:
        print(text.strip().partition("\n")[0], file=parent, flush=True)

    running: list[uvicorn.Server] = []

    def stop() -> None:
        for server in running:
            time.sleep(0.1)  # for the last events to reach the service that records tasks
            server.should_exit = True
            time.sleep(STOP_SECONDS / 2)

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if self.started:
                running.append(self)
                tell_parent(READY)

    exit_with_parent(stop, status=0)
    try:
        with open_app(workspace, listener, lambda text: tell_parent(WARNING + text)) as app:
            config = uvicorn.Config(
                app, log_level="warning", lifespan="on", timeout_graceful_shutdown=1
            )
            Server(config).run([listener])
    except Exception as error:  # told directly, as a full disk has no room for the log
        tell_parent(str(error) or repr(error))
        raise
    os._exit(0)  # all is written, and tearing the interpreter down takes a second
