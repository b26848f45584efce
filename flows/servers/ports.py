"""Where the servers of `demoflow up` listen."""

import errno
import socket
import sys

from ...rl_core.base.errors import InputError

PORTS = {"prefect": 4200, "mlflow": 5000}
NEARBY_PORTS = 20


def listen(server: str, host: str, port: int | None) -> socket.socket:
    """With no `port`, on the default or the next that is free, so that links mostly stay valid."""
    default = PORTS[server]
    for candidate in [*range(default, default + NEARBY_PORTS), 0] if port is None else [port]:
        if listener := try_to_listen(host, candidate):
            if port is None and (used := listener.getsockname()[1]) != default:
                print(f"Port {default} is taken, so {used} is used in its place.", file=sys.stderr)
            return listener
    raise InputError(f"Port {port} is taken or not allowed. Choose another with --{server}-port.")


def try_to_listen(host: str, port: int) -> socket.socket | None:
    """None if the port cannot be had."""
    if not 0 <= port < 2**16:
        return None
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError: the host cannot be encoded
        if getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES):
            return None
        raise InputError(f"--host: '{host}' is not an address of this machine.") from error
