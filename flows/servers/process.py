"""Child processes that never outlive their parent, and web servers that run in them.

A child stops when its standard input closes, which the operating system does however the parent
ends. The parent opens a server's port, so a taken one is known at once.
"""

import atexit
import gc
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeAlias

from ...artifacts.store.workspace import Workspace, turn_telemetry_off
from ...rl_core.base.child_process import exit_with_parent
from ...rl_core.base.errors import StageError

GRACE_SECONDS = 5.0  # from being asked to stop to exiting anyway
READY, WARNING = "ready", "Warning: "  # how the lines begin that a server tells its parent

Warn: TypeAlias = Callable[[str], None]
OpenApp: TypeAlias = Callable[[Workspace, socket.socket, Warn], AbstractContextManager[Any]]


class ChildProcess:
    """`python -m MODULE ARGUMENT…`, with `variables` added to its environment."""

    def __init__(self, command: list[str], variables: Mapping[str, str], **options: Any) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", *command],
            stdin=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C must leave it time to record the interruption
            env={**os.environ, **variables},
            **options,
        )
        assert self.process.stdin
        self.stdin = self.process.stdin

    def stop(self) -> None:
        self.stdin.close()
        try:
            self.process.wait(2 * GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        if self.process.stdout:
            self.process.stdout.close()


class ServerProcess(ChildProcess):
    """Starts at once, in the background, and logs to a file. Its `module` calls `serve`."""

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
        command = [module, str(workspace.root), str(listener.fileno())]
        with listener, log.open("w") as file:
            super().__init__(
                command, settings, stdout=subprocess.PIPE, stderr=file, pass_fds=[listener.fileno()]
            )

    def wait(self) -> None:
        """Until its database is ready. Requests wait at its port for the moment that is left."""
        assert self.process.stdout
        while (line := self.process.stdout.readline().decode().strip()).startswith(WARNING):
            print(line, file=sys.stderr)
        if line != READY:
            raise StageError(
                f"{self.name}'s server did not start: {line or 'it was ended'} (more in {self.log})"
            )


def collect_garbage_less_often() -> None:
    """Call before importing Prefect or MLflow. Searching their objects for cycles takes seconds."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # or they are searched once more at exit


def serve(open_app: OpenApp) -> None:
    """The main function of a server's process. `open_app` gives its ASGI app."""
    import uvicorn

    collect_garbage_less_often()
    gc.disable()  # all that it imports is there to stay
    workspace, listener = Workspace(Path(sys.argv[1])), socket.socket(fileno=int(sys.argv[2]))
    parent = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def tell_parent(text: str) -> None:
        print(text.strip().partition("\n")[0], file=parent, flush=True)

    # On SIGTERM, uvicorn shuts down, and then calls this handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    exit_with_parent(_terminate)
    try:
        with open_app(workspace, listener, lambda text: tell_parent(WARNING + text)) as app:
            config = uvicorn.Config(
                app, log_level="warning", lifespan="on", timeout_graceful_shutdown=1
            )
            tell_parent(READY)
            gc.freeze()
            gc.enable()
            uvicorn.Server(config).run([listener])
    except Exception as error:
        tell_parent(str(error) or repr(error))  # first, as a full disk has no room for the log
        traceback.print_exc()
    finally:
        os._exit(0)  # all is written, and tearing the interpreter down takes a second


def _terminate() -> None:
    time.sleep(0.1)  # for the last events to reach the service that records tasks
    signal.raise_signal(signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
