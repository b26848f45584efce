"""`demoflow trials add`, `list` and `remove`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from ...rl_core.base.errors import InputError
from .arguments import add_command
from .decision_commands import show


def add_commands(commands: Any) -> None:
    about = "Enter the outcomes of trials on a real robot, or list them."
    group = commands.add_parser("trials", help=about, description=about)
    group.add_workspace()
    commands = group.add_subparsers(metavar="COMMAND", required=True)

    parser = add_command(commands, "add", add)
    parser.add_argument("model", metavar="MODEL", help="a models:/… URI; or a CSV that names them")
    parser.add_argument("file", nargs="?", metavar="CSV", help="a row for each trial, or counts")
    parser.add_argument("--successes", type=int, metavar="N", help="how many succeeded")
    parser.add_argument("--episodes", type=int, metavar="N", help="how many were tried")
    parser.add_argument("--task", metavar="NAME", help="the task that they were of")

    add_command(commands, "list", list_entries).add_argument(
        "model", nargs="?", metavar="MODEL", help="a version's URI, or a model's name; default: all"
    )
    add_command(commands, "remove", remove).add_argument(
        "id", metavar="ID", help="as `trials list` shows it"
    )


def add(arguments: Namespace) -> None:
    """Add real trials of a model's version, as counts or from a CSV file."""
    uri, file, counts = arguments.model, arguments.file, (arguments.successes, arguments.episodes)
    if counts == (None, None) and not (file or uri.startswith("models:")):
        uri, file = None, uri
    if counts.count(None) != (2 if file else 0):
        raise InputError("Give either --successes and --episodes, or a CSV file.")
    from ...artifacts.store.workspace import Workspace
    from ..compare.trial_entries import add_counts, add_file
    from ..compare.trial_tables import describe_trials

    task = " ".join((arguments.task or "").split()) or None
    workspace = Workspace.find(arguments.workspace)
    if file:
        document = add_file(uri, Path(file).expanduser(), task, workspace)
    else:
        document = add_counts(arguments.model, *counts, task, workspace)
    show(document, describe_trials, arguments.json)


def list_entries(arguments: Namespace) -> None:
    """List the real trials that were entered or recorded, with their totals."""
    from ...artifacts.store.workspace import Workspace
    from ..compare.trial_entries import list_trials
    from ..compare.trial_tables import describe_trials

    document = list_trials(arguments.model, Workspace.find(arguments.workspace))
    show(document, describe_trials, arguments.json)


def remove(arguments: Namespace) -> None:
    """Take back a wrong entry."""
    from ...artifacts.store.workspace import Workspace
    from ..compare.trial_entries import remove_trials
    from ..compare.trial_tables import describe_trials

    document = remove_trials(arguments.id, Workspace.find(arguments.workspace))
    show(document, describe_trials, arguments.json)
