"""What it would take to settle a "cannot tell", and the command that runs it."""

import itertools
import os
import shlex
from pathlib import Path

from ...artifacts.store.results import StoredVariant
from ...artifacts.store.workspace import Workspace
from ...rl_core.base.comparison import seeds_to_decide, sign_interval
from ..terminal.documents import Advice
from ..terminal.tables import counted
from .entries import Entry

MAX_MORE_SEEDS = 50
SEEDS_FOR_A_VARIANCE = 3


def advise(first: Entry, second: Entry, confidence: float, workspace: Workspace) -> Advice:
    def advice(more: int | None, reason: str, entries: list[Entry], count: int) -> Advice:
        commands = (_command(e.variant, count, workspace) for e in entries if e.variant)
        distinct = list(dict.fromkeys(filter(None, commands)))
        return {"more_seeds": more, "reason": reason, "commands": distinct}

    sides = [first, second]
    # A row of one result, for all its experiment's seeds, is pinned or loaded: it cannot grow.
    if untried := [e for e in sides if e.variant and len(e.variant["seeds"]) == 1]:
        more = SEEDS_FOR_A_VARIANCE - 1
        reason = f"One seed shows no variance. After {more} more, compare again"
        return advice(None, reason, untried, more)
    if not (growing := [entry for entry in sides if len(entry.models) > 1]):
        reason = "Each is one model, so only more episodes (evaluation.episodes) could decide"
        return advice(None, reason, [], 0)
    exact = sign_interval(first.table(), second.table(), confidence)
    if exact and exact[0] <= 0:
        reason = "Too few episodes tell them apart, so it takes more (evaluation.episodes)"
        return advice(None, reason, [], 0)
    observed = "at the observed difference and variance"
    if more := seeds_to_decide(first.table(), second.table(), confidence, MAX_MORE_SEEDS):
        reason = f"About {counted(more, 'more seed')} would decide, {observed}"
        return advice(more, reason, growing, more)
    return advice(None, f"Not even {MAX_MORE_SEEDS} more seeds would decide, {observed}", [], 0)


def _command(variant: StoredVariant, count: int, workspace: Workspace) -> str | None:
    """It names only the new seeds, as seeds add up. None if its settings came from Python."""
    if (given := variant.get("invocation")) is None:
        return None
    used = {record["seed"] for record in variant["seeds"]}
    seeds = itertools.islice((seed for seed in itertools.count() if seed not in used), count)
    is_file = os.path.isabs(given["source"])
    # A recipe's overrides may name files, which start from where the command was given.
    moves = not is_file and given["overrides"] + given["grid"] and given["folder"] != os.getcwd()
    words = ["demoflow", "sweep" if given["grid"] else "run"]
    words += [_from_here(given["source"]) if is_file else given["source"]]
    words += [word for override in given["overrides"] for word in ("--set", override)]
    words += [word for axis in given["grid"] for word in ("--grid", axis)]
    words += ["--seeds", ",".join(map(str, seeds))]
    if moves or workspace != Workspace.find():
        words += ["--workspace", str(workspace.root)]
    return (f"cd {shlex.quote(given['folder'])} && " if moves else "") + shlex.join(words)


def _from_here(file: str) -> str:
    path = Path(file)
    if not path.is_relative_to(Path.cwd()):
        return file
    near = str(path.relative_to(Path.cwd()))
    return f"./{near}" if near.startswith(("-", "~")) else near
