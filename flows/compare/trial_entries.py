"""Enter real trials, list them and take them back. Each gives the document that `--json` prints."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ...artifacts.interop.trial_table import check_counts, read_trial_table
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
    trials = Trials(**version, task=task, successes=successes, episodes=episodes)
    entry = save_entry(workspace, [trials], "entered")
    return _document(f"Added {_amount([trials])}.", [entry], workspace)


def add_file(uri: str | None, file: Path, task: str | None, workspace: Workspace) -> dict[str, Any]:
    """A file is one entry. Added again, only the rows that it has gained count."""
    trials, source = _file_trials(uri, file, task, workspace), str(file.resolve())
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
            if is_this_file and known <= rows:  # an alias has moved, and the file has grown
                raise InputError(
                    f"Entry {entry['id']} has rows of {file}, as {_amount(entry['trials'])}. "
                    "Put another version's trials in another file, or give each row's numbered "
                    "URI in a column `model` after `demoflow trials remove`."
                )
        entry = save_entry(workspace, trials, source)
    return _document(f"Added {_amount(trials)}.", [entry], workspace)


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
    uri: str | None, file: Path, task: str | None, workspace: Workspace
) -> list[Trials]:
    rows = read_trial_table(file)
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
    return [
        Trials(
            **versions[row.model],
            task=row.task or task,
            successes=row.successes,
            episodes=row.episodes,
            row=row.digest,
        )
        for row in rows
    ]


def _extend(entry: TrialEntry, trials: Sequence[Trials], workspace: Workspace) -> dict[str, Any]:
    """The entry's own rows stay as they are, as an alias in them may have moved since."""
    left, new = _rows(entry["trials"]), []
    if not left <= _rows(trials):
        raise InputError(
            f"{entry['source']} was added before, with rows that it no longer has. If it is "
            f"corrected, first run `demoflow trials remove {entry['id']}`. If these are other "
            "trials, give the file another name."
        )
    for each in trials:
        left[each.get("row")] -= 1
        new += [each] if left[each.get("row")] < 0 else []
    entry = save_entry(workspace, [*entry["trials"], *new], entry["source"], replaces=entry["id"])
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
