"""What `demoflow up` leaves for other commands: its servers' URLs, and their login."""

import contextlib
import json
import os
import secrets
import socket
import stat
from pathlib import Path
from urllib.parse import urlsplit

from ...rl_core.base.errors import DamagedError
from .files import read_json, write_atomically
from .workspace import Workspace

LOCAL_HOSTS = ("127.0.0.1", "localhost", "::1")


def write_state(
    workspace: Workspace, urls: dict[str, str], started: list[str], with_login: list[str]
) -> None:
    """By name: the servers that `up` has `started`, and those that ask for the generated login."""
    ports = " ".join(str(urlsplit(urls[name]).port) for name in with_login)
    state = urls | {"started": " ".join(started), "login_ports": ports}
    state["machine"] = socket.gethostname()
    write_atomically(workspace.root / "up.json", json.dumps(state).encode())


def read_state(workspace: Workspace) -> dict[str, str]:
    """What the last `up` wrote. It may have stopped since."""
    try:
        return read_json(workspace.root / "up.json")
    except (DamagedError, OSError):
        return {}


def running_state(workspace: Workspace) -> dict[str, str]:
    """Empty unless `up` is serving on this machine."""
    state = read_state(workspace)
    is_here = "api" in state and state.get("machine") == socket.gethostname()
    return state if is_here and workspace.is_locked("up") else {}


def is_served_by_up(workspace: Workspace, server: str, url: str) -> bool:
    """Whether this is an address of the "prefect" or "mlflow" server that the last `up` started."""
    state = read_state(workspace)
    addresses = [state.get(server), state.get("api", "").removesuffix("/api")]
    is_started = server in state.get("started", "").split()
    return is_started and url.rstrip("/").removesuffix("/api") in addresses


def login_at(workspace: Workspace, url: str) -> str | None:
    """The generated login, if this URL is of a running server that asks for it."""
    ports = running_state(workspace).get("login_ports", "").split()
    with contextlib.suppress(ValueError):  # no URL
        if urlsplit(url).hostname in LOCAL_HOSTS and str(urlsplit(url).port) in ports:
            return _read_login(workspace)
    return None


def _login_file(workspace: Workspace) -> Path:
    """One for each user, as a group may share the workspace."""
    return workspace.root / f"login-{os.geteuid()}"


def _read_login(workspace: Workspace) -> str | None:
    """As USER:PASSWORD. None unless the file is this user's, and nobody else can read it."""
    with contextlib.suppress(OSError, ValueError), _login_file(workspace).open() as file:
        status, login = os.fstat(file.fileno()), file.read().strip()
        is_private = status.st_uid == os.geteuid() and not stat.S_IMODE(status.st_mode) & 0o077
        if is_private and all(login.partition(":")):
            return login
    return None


def generated_login(workspace: Workspace) -> str:
    """It is kept, so that a browser stays logged in from one `up` to the next."""
    if login := _read_login(workspace):
        return login
    login, path = f"demoflow:{secrets.token_hex(16)}", _login_file(workspace)
    path.unlink(missing_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        print(login, file=file)
    return login
