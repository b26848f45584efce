"""`demoflow serve` and `client`."""

import contextlib
import ipaddress
import os
import re
import secrets
import sys
import threading
from argparse import Namespace
from pathlib import Path
from typing import Any

from ...rl_core.base.errors import InputError
from ..servers.ports import try_to_listen
from .arguments import add_command


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "serve", serve, json=False)
    parser.add_argument(
        "models",
        nargs="+",
        metavar="MODEL",
        help="a models:/… URI or a policy folder; two make a blind A/B test",
    )
    parser.add_argument(
        "--port", type=int, default=8000, metavar="N", help="default: 8000; 0 takes any"
    )
    parser.add_argument("--host", default="127.0.0.1", metavar="ADDRESS", help="default: 127.0.0.1")
    parser.add_argument("--record", metavar="DIR", help="keep the episodes, as a dataset")
    parser.add_argument(
        "--key-file", metavar="FILE", help="read the key from here; made if it is missing"
    )
    parser.add_argument(
        "--device", default="cpu", choices=("cpu", "cuda", "mps"), help="default: cpu"
    )
    parser.add_argument("--trust", action="store_true", help="run the code that a model bundles")

    add_command(commands, "client", client, json=False)


def serve(arguments: Namespace) -> None:
    """Serve a policy to robots, in openpi's WebSocket protocol."""
    if len(arguments.models) > 2:
        raise InputError(f"Give one model, or two for an A/B test, not {len(arguments.models)}.")
    if not arguments.host.strip():  # which a socket takes for every address
        raise InputError("--host is empty. For every address of this machine, give 0.0.0.0.")
    if arguments.record == "":
        raise InputError("--record is empty. Give a folder.")
    if not (listener := try_to_listen(arguments.host, arguments.port)):
        raise InputError(f"Port {arguments.port} is taken or not allowed. Choose one with --port.")

    from ...artifacts.store.workspace import Workspace
    from ...rl_core.training.devices import resolve_device
    from ..serve.models import Loader
    from ..serve.server import favour_latency, serving

    with listener:
        host, port = listener.getsockname()[:2]
        key = _kept_key(Path(arguments.key_file).expanduser()) if arguments.key_file else _new_key()
        device = resolve_device(arguments.device)
        loader = Loader(Workspace.find(arguments.workspace), device, arguments.trust)
        record = Path(arguments.record).expanduser() if arguments.record else None
        with serving(arguments.models, loader, listener, key, record):
            favour_latency()
            if not ipaddress.ip_address(host).is_loopback:
                print("Warning: the key and the traffic are not encrypted.", file=sys.stderr)
            print(f"ws://{f'[{host}]' if ':' in host else host}:{port}\nkey: {key}", flush=True)
            threading.Event().wait()


def client(arguments: Namespace) -> None:
    """Print the robot's client for `serve`, as one Python file."""
    print((Path(__file__).parents[1] / "serve" / "client.py").read_text("utf-8"), end="")


def _new_key() -> str:
    return secrets.token_hex(24)


def _kept_key(file: Path) -> str:
    with contextlib.suppress(FileExistsError):
        descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with os.fdopen(descriptor, "w") as new:
            new.write(f"{_new_key()}\n")
    key = file.read_text("utf-8-sig", errors="replace").strip()
    if not re.fullmatch(r"[!-~]{16,200}", key):
        raise InputError(
            f"{file} should hold only a key: 16 to 200 ASCII characters, with no space. Name a "
            "file that does not exist, and one is made."
        )
    return key
