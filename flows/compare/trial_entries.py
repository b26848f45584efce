"""Enter real trials, list them and take them back. Each gives the document that `--json` prints."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ...artifacts.interop.trial_table import TrialRow, check_counts, read_trial_table
from ...artifacts.store.trials import (
    TrialEntry,
    Trials,
    read_entries,
    read_trials,
    remove_entry,
    save_entry,
    summarise,
    trials_of,
    trials_of_models,
)
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.trials import find_tried_version, mirror_trials
from ...rl_core.base.errors import InputError
from ..terminal.tables import counted, listed


def add_counts(
    uri: str, successes: int, episodes: int, task: str | None, workspace: Workspace
) -> dict[str, Any]:
    check_counts(successes, episodes)
    version = find_tried_version(uri, workspace)
    (task,) = _as_first_spelt([task], workspace)
    trials = Trials(**version, task=task, successes=successes, episodes=episodes)
    entry = save_entry(workspace, [trials], "entered")
    return _document(f"Added {_amount([trials])}.", [entry], workspace)


def add_file(uri: str | None, file: Path, task: str | None, workspace: Workspace) -> dict[str, Any]:
    """A file is one entry. Added again, only the rows that it has gained count."""
    table, source = read_trial_table(file), str(file.resolve())
    trials = _file_trials(table, uri, file, task, workspace)
    rows, policies = _rows(trials), {each["policy"] for each in trials}
    with workspace.lock("trials-files"):
        for entry in read_entries(workspace):
            known, is_this_file = _rows(entry["trials"]), entry["source"] == source
            is_of_these = {each["policy"] for each in entry["trials"]} <= policies
            if known == rows and (is_this_file or is_of_these):
                outcome = (
                    f"Nothing was added: these rows are entry {entry['id']} already. If they are "
                    "other trials, tell them apart by a column such as a date."
                )
                return _document(outcome, [entry], workspace)
            if is_this_file and is_of_these:
                return _extend(entry, trials, workspace)
            if is_of_these and _continues(entry["trials"], trials):
                raise InputError(
                    f"{file} starts with entry {entry['id']}, from {entry['source']}. "
                    f"If it is the same sheet, first run `demoflow trials remove {entry['id']}`. "
                    "If these are other trials, tell them apart by a column such as a date."
                )
            if is_this_file and known <= rows:  # an alias has moved, and the file has grown
                raise InputError(
                    f"Entry {entry['id']} has rows of {file}, as {_amount(entry['trials'])}. "
                    "Put another version's trials in another file, or give each row's numbered "
                    "URI in a column `model` after `demoflow trials remove`."
                )
        entry = save_entry(workspace, trials, source)
    helped = sum(row.was_helped for row in table)
    note = f" A takeover counts as a failure, which changed {helped:,}." if helped else ""
    return _document(f"Added {_amount(trials)}.{note}", [entry], workspace)


def list_trials(model: str | None, workspace: Workspace) -> dict[str, Any]:
    """Of a version, of all the versions of a model's name, or of all models."""
    entries, trials = read_entries(workspace), read_trials(workspace)
    name = model and model.removeprefix("models:/").rstrip("/")
    if model and name and not {"/", "@"} & set(name):
        trials = trials_of_models([name], trials)
    elif model:
        trials = trials_of(find_tried_version(model, workspace), trials)
    policies = {each["policy"] for each in trials}
    for entry in entries:
        entry["trials"] = [each for each in entry["trials"] if each["policy"] in policies]
    outcome = f"{_amount(trials)}." if trials else "There are no trials."
    return _document(outcome, [entry for entry in entries if entry["trials"]], workspace)


def remove_trials(name: str, workspace: Workspace) -> dict[str, Any]:
    entry = remove_entry(workspace, name)
    return _document(f"Removed {_amount(entry['trials'])}.", [entry], workspace)


def _file_trials(
    rows: list[TrialRow], uri: str | None, file: Path, task: str | None, workspace: Workspace
) -> list[Trials]:
    named = {row.model for row in rows}
    if uri and len(named) == 1 and not rows[0].model.startswith("models:/"):  # only a label
        rows, named = [row._replace(model=uri) for row in rows], {uri}
    if not all(name.startswith("models:/") for name in named):
        raise InputError(
            f"{file} must be of one MODEL that you name, or have each row's models:/ URI in a "
            "column `model`."
        )
    versions = {name: find_tried_version(name, workspace) for name in named}
    if uri and any(v != find_tried_version(uri, workspace) for v in versions.values()):
        raise InputError(f"{file} names other versions than {uri}. Give only the file.")
    tasks = _as_first_spelt([row.task or task for row in rows], workspace)
    return [
        Trials(
            **versions[row.model],
            task=spelt,
            successes=row.successes,
            episodes=row.episodes,
            row=row.digest,
        )
        for row, spelt in zip(rows, tasks, strict=True)
    ]


def _as_first_spelt(tasks: Sequence[str | None], workspace: Workspace) -> list[str | None]:
    """Names that differ only in letter case are one task."""
    known = [*(each["task"] for each in read_trials(workspace)), *tasks]
    spellings = {task.casefold(): task for task in reversed(known) if task}
    return [task and spellings[task.casefold()] for task in tasks]


def _continues(old: Sequence[Trials], new: Sequence[Trials]) -> bool:
    """Whether `new` starts with the outcomes of `old`, and with most of its rows unchanged."""
    pairs = list(zip(old, new, strict=False))
    same = all(a[key] == b[key] for a, b in pairs for key in ("task", "successes", "episodes"))
    unchanged = sum(a.get("row") == b.get("row") for a, b in pairs)
    return same and len(pairs) == len(old) and 2 * unchanged > len(old)


def _extend(entry: TrialEntry, trials: Sequence[Trials], workspace: Workspace) -> dict[str, Any]:
    """The entry's own rows stay as they are, as an alias in them may have moved since."""
    old = entry["trials"]
    if _continues(old, trials):  # notes may have been filled in
        for kept, now in zip(old, trials, strict=False):
            kept["row"] = now.get("row", "")
    left, new = _rows(old), []
    if not left <= _rows(trials):
        raise InputError(
            f"{entry['source']} was added before, with rows that it no longer has. If it is "
            f"corrected, first run `demoflow trials remove {entry['id']}`. If these are other "
            "trials, give the file another name."
        )
    for each in trials:
        left[each.get("row")] -= 1
        new += [each] if left[each.get("row")] < 0 else []
    entry = save_entry(workspace, [*old, *new], entry["source"], replaces=entry["id"])
    outcome = f"Added {_amount(new)}. The file's other rows had been added before."
    return _document(outcome, [entry], workspace)


def _rows(trials: Iterable[Trials]) -> Counter[str | None]:
    return Counter(each.get("row") for each in trials)


def _amount(trials: Sequence[Trials]) -> str:
    count = counted(sum(each["episodes"] for each in trials), "trial")
    return f"{count} of {listed(each['model'] for each in trials)}"


def _document(outcome: str, entries: Sequence[TrialEntry], workspace: Workspace) -> dict[str, Any]:
    """With the totals of the entries' versions, which MLflow gets too."""
    versions = {each["policy"]: each for entry in entries for each in entry["trials"]}.values()
    if versions:
        mirror_trials(workspace, versions)
    stored = read_trials(workspace)
    totals = [summarise(own) for version in versions if (own := trials_of(version, stored))]
    return {"outcome": outcome, "entries": entries, "totals": totals}
