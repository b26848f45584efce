"""Apply `--set KEY=VALUE` to an experiment's document, before it is parsed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from ...rl_core.algorithms import STUDENTS
from ...rl_core.base.errors import InputError, suggest
from .documents import MAX_DEPTH, setting_value, table_at

SHORT_FORMS = {"env": "id", "her": "strategy"}  # tables that may be written as this key's value
# The settings of a dataset that is recorded, and not imported.
RECORDING = ("policy", "replay", "steps", "episodes", "successful", "sample", "mix", "env_kwargs")
TYPO_LIKENESS = 0.85  # of a new task's name to a known one


@dataclass
class Changes:
    """What the overrides did, for the checks that need the parsed experiment."""

    keys: list[str] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)  # set to `null`, though they were not set
    added: list[str] = field(default_factory=list)  # datasets that a setting of theirs created
    replaced_recording: bool = False  # a recorded dataset was given a source

    def touch(self, key: str) -> bool:
        return any(is_within(other, key) for other in self.keys)


def is_within(key: str, table: str) -> bool:
    return f"{key}.".startswith(f"{table}.")


def key_of(override: str) -> str:
    """`[datasets.demos]` is another way to write `[demos]`."""
    key = override.partition("=")[0].strip()
    return key.removeprefix("datasets.") if is_within(key, "datasets.demos") else key


def apply_overrides(data: dict[str, Any], overrides: Sequence[str]) -> Changes:
    """A value is TOML, or else plain text. `null` removes a setting."""
    if "demos" in table_at(data.get("datasets"), "datasets") and data.get("demos") is None:
        data["demos"] = data["datasets"].pop("demos") or {}
    before = dataset_tables(data)
    imported = {place for place, table in before.items() if _has_origin(table)}
    changes = Changes()
    for override in overrides:
        _apply(data, override, changes)
    for place, table in dataset_tables(data).items():
        if place not in before and place not in changes.keys and "datasets" not in changes.keys:
            changes.added.append(place.removeprefix("datasets."))
        # So that `--set demos.source=…` trains any experiment's students on other demos.
        if _has_origin(table) and place not in imported and (place in before or place == "demos"):
            changes.replaced_recording = True
            for name in RECORDING:
                curates = name == "successful" and "from" in table
                if not (curates or changes.touch(f"{place}.{name}")):
                    table.pop(name, None)
    return changes


def _has_origin(table: dict[str, Any]) -> bool:
    return bool(table.get("source") or table.get("from"))


def dataset_tables(data: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By their places in the document."""
    tables = {"demos": data["demos"]} if data.get("demos") is not None else {}
    for name, table in table_at(data.get("datasets"), "datasets").items():
        tables[f"datasets.{name}"] = table
    return {place: table_at(table, place) for place, table in tables.items()}


def _apply(data: dict[str, Any], override: str, changes: Changes) -> None:
    key, (_, equals, text) = key_of(override), override.partition("=")
    *parents, last = parts = key.split(".")
    if not equals or not all(parts) or len(parents) > MAX_DEPTH:
        raise InputError(f"--set takes KEY=VALUE, such as students.bc.lr=3e-4, not '{override}'.")
    if parts[0] == "students" and len(parts) > 2 and parts[2:] != ["algo"]:
        student, known = parts[1], table_at(data.get("students"), "students")
        if student not in known and student not in STUDENTS:
            raise InputError(
                f"--set {key}: there is no student '{student}'. {suggest(student, known)} "
                f"To add one, first set students.{student}.algo."
            )
    if parts[0] == "tasks" and len(parts) > 2:
        task, known = parts[1], table_at(data.get("tasks"), "tasks")
        if task not in known and get_close_matches(task, known, cutoff=TYPO_LIKENESS):
            raise InputError(
                f"--set {key}: there is no task '{task}'. {suggest(task, known)} "
                f"To add one, first set tasks.{task}={{}}."
            )
    for parent in parents:
        short = data.get(parent)
        if short is None or (parent == "her" and isinstance(short, bool)):
            data[parent] = {}
        elif isinstance(short, str) and parent in SHORT_FORMS:
            data[parent] = {SHORT_FORMS[parent]: short}
        data = data[parent]
        if not isinstance(data, dict):
            raise InputError(f"--set {key}: '{parent}' is not a table.")
    changes.keys.append(key)
    if (value := setting_value(text.strip())) is not None:
        data[last] = value
    elif last in data:
        del data[last]
    else:
        changes.unseen.append(key)
