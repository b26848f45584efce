"""A web server in a process of its own, which logs to a file and never outlives its parent.

The parent opens the port, so a taken one is known at once. The server stops when its standard
input closes, which the operating system does however the parent ends.
"""

import contextlib
import errno
import gc
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TextIO

from ...artifacts.store.workspace import Workspace, turn_telemetry_off
from ...rl_core.base.child_process import exit_with_parent
from ...rl_core.base.errors import InputError, StageError

STOP_SECONDS = 10
NEARBY_PORTS = 20
READY, WARNING = "ready", "Warning: "  # how the lines begin that a server tells its parent


def listen_near(host: str, port: int) -> socket.socket:
    """On this port or one soon after it, so that links mostly stay the same; else on any."""
    for nearby in range(port, min(port + NEARBY_PORTS, 2**16)):
        with contextlib.suppress(InputError):
            return listen(host, nearby, "")
    return listen(host, 0, "")


def listen(host: str, port: int, flag: str) -> socket.socket:
    """`flag` is the option that chooses the port."""
    if not 0 <= port < 2**16:
        raise InputError(f"{flag} must be from 0 to 65535, not {port}.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError: the host cannot be encoded
        number = getattr(error, "errno", None)
        if number not in (errno.EADDRINUSE, errno.EACCES):
            raise InputError(f"--host: '{host}' is not an address of this machine.") from error
        why = "is taken by another program" if number == errno.EADDRINUSE else "is not allowed"
        raise InputError(f"Port {port} {why}. Choose another with {flag}.") from error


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


_parent: TextIO | None = None


def warn_parent(message: str) -> None:
    """For a server's process, before it is ready."""
    print(WARNING + " ".join(message.split("\n")), file=_parent, flush=True)


def serve(make_app: Callable[[Workspace, socket.socket], Any]) -> None:
    """The main function of a server's process."""
    global _parent
    gc.disable()  # starting makes no garbage, and looking for some takes a tenth of its time
    workspace, listener = Workspace(Path(sys.argv[1])), socket.socket(fileno=int(sys.argv[2]))
    parent = _parent = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    running: list[Any] = []

    def stop() -> None:
        if running:
            time.sleep(0.1)  # for the last events to reach the service that records tasks
            running[0].should_exit = True
            time.sleep(STOP_SECONDS / 2)

    exit_with_parent(stop, status=0)
    import uvicorn

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if self.started:
                running.append(self)
                gc.freeze()
                gc.enable()
                print(READY, file=parent, flush=True)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            await super().shutdown(sockets)
            os._exit(0)  # all is written, and tearing the interpreter down takes a second

    try:
        app = make_app(workspace, listener)
        Server(
            uvicorn.Config(app, log_level="warning", lifespan="on", timeout_graceful_shutdown=1)
        ).run([listener])
    except Exception as error:  # told directly, as a full disk has no room for the log
        print(str(error).strip().partition("\n")[0] or repr(error), file=parent, flush=True)
        raise
