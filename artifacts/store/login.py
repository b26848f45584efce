"""The note that `demoflow up` leaves for other commands, and the login that it generates."""

import contextlib
import os
import secrets
import socket
import stat
from pathlib import Path
from urllib.parse import urlsplit

from ...rl_core.base.errors import DamagedError
from .files import read_json
from .workspace import Workspace

LOCAL_HOSTS = ("127.0.0.1", "localhost", "::1")


def read_note(workspace: Workspace) -> dict[str, str]:
    """What the last `up` wrote. It may have stopped since."""
    try:
        return read_json(workspace.root / "up.json")
    except (DamagedError, OSError):
        return {}


def running_note(workspace: Workspace) -> dict[str, str]:
    """Empty unless `up` is running on this machine."""
    note = read_note(workspace)
    return note if note.get("machine") == socket.gethostname() and workspace.is_locked("up") else {}


def login_at(workspace: Workspace, url: str) -> str | None:
    """The generated login, if this URL is of a running server that asks for it."""
    ports = read_note(workspace).get("login_ports", "").split()
    with contextlib.suppress(ValueError):  # no URL
        if urlsplit(url).hostname in LOCAL_HOSTS and str(urlsplit(url).port) in ports:
            return _read_login(workspace) if running_note(workspace) else None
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
