"""The `demoflow` command. Each subcommand imports what it needs only when it runs."""

import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version

from ...rl_core.base.errors import DemoflowError
from . import (
    data_commands,
    decision_commands,
    experiment_commands,
    gc_command,
    policy_commands,
    search_commands,
    serve_commands,
    server_commands,
    trials_commands,
)
from .arguments import Parser

COMMAND_GROUPS = (
    experiment_commands,
    policy_commands,
    serve_commands,
    data_commands,
    search_commands,
    decision_commands,
    trials_commands,
    server_commands,
    gc_command,
)


@cache
def build_parser() -> Parser:
    parser = Parser(
        prog="demoflow",
        description="Expert → demonstrations → students → scores, as one cached, tracked command.",
    )
    parser.add_argument("--version", action="version", version=f"demoflow {version('demoflow')}")
    parser.add_workspace(default=None)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for group in COMMAND_GROUPS:
        group.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # an arrow must not fail where only ASCII prints
            stream.reconfigure(errors="replace")  # type: ignore[attr-defined]
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        arguments = build_parser().parse_args(argv)
        _handle(arguments)
        sys.stdout.flush()
    except DemoflowError as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `demoflow recipes | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        file = f": {error.filename}" if error.filename else ""
        print(f"Error: {error.strerror or error}{file}.", file=sys.stderr)
        return 1
    return 0


def _handle(arguments: Namespace) -> None:
    from ...artifacts.interop.remote.downloads import downloading_once
    from ...artifacts.store.workspace import Workspace
    from ..run.full_disk import explaining_a_full_disk

    with explaining_a_full_disk(Workspace.find(arguments.workspace)), downloading_once():
        arguments.handler(arguments)
