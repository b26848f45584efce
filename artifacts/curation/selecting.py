"""Which episodes of its sources an edit takes, and how a split shares them out."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence

from ...rl_core.base.errors import InputError, suggest
from ..datasets.wording import listed
from .edits_config import ID, Edits
from .sources import Sources


def indices_of(names: Iterable[str], sources: Sources, setting: str) -> set[int]:
    """An id names every copy of its episode."""
    found: set[int] = set()
    for name in names:
        if re.fullmatch(ID, name):
            if not (same := [i for i, own in enumerate(sources.ids) if own == name]):
                raise InputError(
                    f"{setting}: no episode has the id {name}, so the source is not the one that "
                    "it was taken from. `demoflow data check --json` lists the ids."
                )
            found.update(same)
            continue
        first, _, last = name.partition("-")
        if int(last or first) >= len(sources):
            raise InputError(
                f"{setting}: there is no episode {last or first}. "
                f"The indices are 0 to {len(sources) - 1}."
            )
        found.update(range(int(first), int(last or first) + 1))
    return found


def success_labels(sources: Sources, edits: Edits) -> dict[int, bool]:
    succeeded = indices_of(edits.mark_successful, sources, "mark_successful")
    failed = indices_of(edits.mark_failed, sources, "mark_failed")
    if both := succeeded & failed:
        raise InputError(f"Episode {min(both)} is in both mark_successful and mark_failed.")
    return dict.fromkeys(succeeded, True) | dict.fromkeys(failed, False)


def task_labels(sources: Sources, edits: Edits) -> dict[int, str]:
    labels: dict[int, str] = {}
    for names, task in edits.task_of.items():
        for index in indices_of(names.split(","), sources, "task_of"):
            if labels.setdefault(index, task) != task:
                raise InputError(f"task_of: episode {index} is given two sentences.")
    return (dict.fromkeys(range(len(sources)), edits.task) if edits.task else {}) | labels


def select(sources: Sources, edits: Edits) -> list[int]:
    """By `keep`, `drop`, `keep_tasks` and `successful`, in the sources' order."""
    every = set(range(len(sources)))
    chosen = every if edits.keep is None else indices_of(edits.keep, sources, "keep")
    chosen -= indices_of(edits.drop, sources, "drop")
    if edits.keep_tasks:
        tasks = dict.fromkeys(filter(None, sources.tasks))
        for task in (task for task in edits.keep_tasks if task not in tasks):
            hint = suggest(task, tasks)
            raise InputError(f"keep_tasks: no episode has the task '{task}'. {hint}".strip())
        chosen = {index for index in chosen if sources.tasks[index] in edits.keep_tasks}
    if edits.successful:
        successes = dict(enumerate(sources.successes)) | success_labels(sources, edits)
        if unknown := sorted(index for index in chosen if successes[index] is None):
            which = (
                "any episode"
                if len(unknown) == len(chosen)
                else f"episodes {listed(as_ranges(unknown))}"
            )
            raise InputError(
                f"successful: success was not recorded for {which}. Label them with "
                "--mark-successful and --mark-failed, or leave them out with --drop."
            )
        chosen = {index for index in chosen if successes[index]}
    return sorted(chosen)


def share_out(
    indices: Sequence[int], sources: Sources, shares: Mapping[str, float], seed: int
) -> dict[str, set[int]]:
    """At random within each task. An episode's copies go where it goes, so no part leaks."""

    def order(index: int) -> tuple[str, bytes]:
        draw = hashlib.sha256(f"{seed} {sources.ids[index]}".encode()).digest()
        return sources.tasks[index] or "", draw

    parts: dict[str, set[int]] = {name: set() for name in shares}
    homes: dict[str, str] = {}
    for index in sorted(indices, key=order):
        emptiest = min(shares, key=lambda name: (len(parts[name]) + 0.5) / shares[name])
        parts[homes.setdefault(sources.ids[index], emptiest)].add(index)
    for name in (name for name, part in parts.items() if not part):
        raise InputError(
            f"--split: '{name}' would get none of the {len(indices):,} episodes. Raise its share. "
            "Exact copies count as one."
        )
    return parts


def as_ranges(indices: Iterable[int]) -> list[str]:
    """Ascending ones, as `keep` takes them."""
    spans: list[list[int]] = []
    for index in indices:
        if spans and spans[-1][1] == index - 1:
            spans[-1][1] = index
        else:
            spans.append([index, index])
    return [str(first) if first == last else f"{first}-{last}" for first, last in spans]
