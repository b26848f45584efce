"""`demoflow up`."""

from argparse import Namespace
from typing import Any

from ...rl_core.base.errors import InputError
from ..servers.ports import PORTS
from .arguments import add_command

MAX_RUNS = 64


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "up", up, json=False)
    parser.add_argument(
        "experiments", nargs="*", metavar="EXPERIMENT", help="files to serve beside the recipes"
    )
    for server, port in PORTS.items():
        parser.add_argument(
            f"--{server}-port",
            type=int,
            metavar="PORT",
            help=f"default: {port}, or the next that is free; 0 takes any",
        )
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        metavar="ADDRESS",
        help="default: 127.0.0.1; any other needs passwords for both servers",
    )
    parser.add_argument(
        "--limit", type=int, default=2, metavar="N", help="runs at once (default: 2)"
    )
    parser.add_argument("--cluster", metavar="ADDRESS", help="compute on this Dask scheduler")


def up(arguments: Namespace) -> None:
    """Start the Prefect and MLflow UIs, and run experiments on request and on schedule."""
    if not 1 <= arguments.limit <= MAX_RUNS:
        raise InputError(f"--limit must be from 1 to {MAX_RUNS}, not {arguments.limit}.")

    from ...artifacts.store.workspace import Workspace
    from ..run.cluster import check_address
    from ..up.deployments import find_deployments
    from ..up.services import serve_workspace

    deployments = find_deployments(arguments.experiments)
    check_address(arguments.cluster)
    serve_workspace(Workspace.find(arguments.workspace), deployments, arguments)
