"""`demoflow gc`."""

import sys
from argparse import Namespace
from typing import Any

from ...rl_core.base.errors import InputError
from .arguments import add_command, print_json


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "gc", gc)
    parser.add_argument("--dry-run", action="store_true", help="only say what would be freed")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask first")
    parser.add_argument(
        "--older-than",
        type=float,
        default=7.0,
        metavar="DAYS",
        help="free the checkpoints of stages that stopped this long ago; default: 7",
    )


def gc(arguments: Namespace) -> None:
    """Show disk use, and free the stages, checkpoints, downloads, frames and reports not needed."""
    from rich.filesize import decimal

    from ...artifacts.garbage import RESUMING, Item, disk_usage, free, survey
    from ...artifacts.store.workspace import Workspace
    from ..terminal.tables import counted

    if not arguments.older_than >= 0:
        raise InputError(f"--older-than must be 0 or more days, not {arguments.older_than:g}.")
    workspace = Workspace.find(arguments.workspace)
    if not workspace.root.is_dir():
        raise InputError(f"There is no workspace at {workspace.root}.")
    items = survey(workspace, arguments.older_than)
    usage, unneeded = disk_usage(workspace, items), [item for item in items if not item.kept_for]

    def amount(some: list[Item]) -> str:
        return f"{decimal(sum(item.bytes for item in some))} in {counted(len(some), 'folder')}"

    if not arguments.json:
        _print_usage(usage)
    freed = []
    if not unneeded:
        verdict = "Nothing to free."
    elif arguments.dry_run:
        verdict = f"Would free {amount(unneeded)}."
    elif arguments.yes or _agrees(f"Free {amount(unneeded)}?"):
        freed = free(workspace, unneeded, arguments.older_than)
        verdict = f"Freed {amount(freed)}."
    else:
        verdict = "Nothing was freed. --yes frees without asking."
    if any(item.kept_for == RESUMING for item in items):
        verdict += " Recent checkpoints are kept for resuming; --older-than 0 frees them."

    if arguments.json:
        gone = {item.folder for item in freed}
        folders = [
            {"path": str(i.folder), "what": i.what, "bytes": i.bytes, "kept_for": i.kept_for}
            | {"freed": i.folder in gone}
            for i in items
        ]
        print_json({"usage": usage, "folders": folders, "freed_bytes": sum(i.bytes for i in freed)})
    else:
        print(f"\n{verdict}")


def _print_usage(usage: list[dict[str, Any]]) -> None:
    from rich.filesize import decimal

    from ..terminal.tables import print_rows

    total = {"what": "total", "bytes": sum(row["bytes"] for row in usage)}
    rows = [
        {
            "what": row["what"],
            "folders": str(row.get("folders", "")),
            "size": decimal(row["bytes"]),
            "unneeded": str(row.get("unneeded_folders") or ""),
            "can be freed": decimal(row["unneeded_bytes"]) if row.get("unneeded_folders") else "",
        }
        for row in (*usage, total)
    ]
    print_rows(rows)


def _agrees(question: str) -> bool:
    sys.stdout.flush()
    print(f"\n{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return bool(sys.stdin) and sys.stdin.readline().strip().lower() in ("y", "yes")
