"""What it would take to settle a "cannot tell", and the command that runs it."""

import os
import shlex
from typing import Any

from ...artifacts.store.results import StoredVariant
from ...artifacts.store.workspace import Workspace
from ...rl_core.base.comparison import seeds_to_decide, sign_interval
from ..terminal.tables import counted
from .entries import Entry

MAX_MORE_SEEDS = 50


def advise(first: Entry, second: Entry, confidence: float, workspace: Workspace) -> dict[str, Any]:
    """`more_seeds` is None if no reasonable number would do, or if it cannot be known yet."""
    # A row of one result, for all its experiment's seeds, is pinned or loaded: it cannot grow.
    untried = [e for e in (first, second) if e.variant and len(e.variant["seeds"]) == 1]
    growing = [entry for entry in (first, second) if len(entry.records) > 1]
    exact = sign_interval(first.table(), second.table(), confidence)
    more, commands = None, []
    if untried:
        reason = "More episodes (evaluation.episodes) may decide. To judge training, add 2 seeds"
        commands = [_command(entry.variant, 2, workspace) for entry in untried]
    elif not growing or (exact and exact[0] <= 0):
        reason = "Only more episodes (evaluation.episodes) could decide"
    else:
        more = seeds_to_decide(
            first.table(), second.table(), confidence, MAX_MORE_SEEDS, first.tasks
        )
        needed = f"Not even {MAX_MORE_SEEDS} more seeds"
        if more:
            needed = f"About {counted(more, 'more seed')}"
            commands = [_command(entry.variant, more, workspace) for entry in growing]
        reason = f"{needed} would decide, at the observed difference and variance"
    commands = list(dict.fromkeys(filter(None, commands)))
    return {"more_seeds": more, "reason": reason, "commands": commands}


def _command(variant: StoredVariant | None, count: int, workspace: Workspace) -> str | None:
    """It names only the new seeds, as seeds add up. None if its settings came from Python."""
    if variant is None or "invocation" not in variant:
        return None
    given, used = variant["invocation"], {record["seed"] for record in variant["seeds"]}
    seeds = [str(seed) for seed in range(len(used) + count) if seed not in used][:count]
    is_file = os.path.isabs(given["source"])
    # A recipe's overrides may name files, which start from where the command was given.
    moves = not is_file and given["overrides"] + given["grid"] and given["folder"] != os.getcwd()
    near = given["source"].removeprefix(os.getcwd() + os.sep)
    words = ["demoflow", "sweep" if given["grid"] else "run"]
    words += [given["source"] if near.startswith(("-", "~")) else near]
    words += [word for override in given["overrides"] for word in ("--set", override)]
    words += [word for axis in given["grid"] for word in ("--grid", axis)]
    words += ["--seeds", ",".join(seeds)]
    if moves or workspace != Workspace.find():
        words += ["--workspace", str(workspace.root)]
    return (f"cd {shlex.quote(given['folder'])} && " if moves else "") + shlex.join(words)
