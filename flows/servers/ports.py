"""Where the servers of `demoflow up` listen."""

import contextlib
import errno
import socket
import sys

from ...rl_core.base.errors import InputError

PORTS = {"prefect": 4200, "mlflow": 5000}
NEARBY_PORTS = 20


def listen(server: str, host: str, port: int | None) -> socket.socket:
    """With no `port`, on the default or the next that is free, so that links mostly stay valid."""
    if port is None:
        default = PORTS[server]
        for nearby in range(default, default + NEARBY_PORTS):
            with contextlib.suppress(InputError):
                listener = listen(server, host, nearby)
                break
        else:
            listener = listen(server, host, 0)
        if (port := listener.getsockname()[1]) != default:
            print(f"Port {default} is taken, so {port} is used in its place.", file=sys.stderr)
        return listener

    if not 0 <= port < 2**16:
        raise InputError(f"--{server}-port must be from 0 to 65535, not {port}.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError: the host cannot be encoded
        number = getattr(error, "errno", None)
        if number not in (errno.EADDRINUSE, errno.EACCES):
            raise InputError(f"--host: '{host}' is not an address of this machine.") from error
        why = "is taken by another program" if number == errno.EADDRINUSE else "is not allowed"
        raise InputError(f"Port {port} {why}. Choose another with --{server}-port.") from error
