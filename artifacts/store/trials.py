"""Real trials of models. They cannot be computed again, so nothing but their removal deletes them.

    trials/<id>.json  one entry: a recorded episode, a count that was typed, or a file's rows

Each entry is a file of its own and is written atomically, so writers need not wait for each other.
"""

import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime
from typing import NotRequired, TypedDict, cast

from ...rl_core.base.errors import DamagedError, InputError
from ...rl_core.base.statistics import binomial_interval
from .files import read_sealed, sync, write_sealed
from .workspace import Workspace

VERSION = 1


class TriedVersion(TypedDict):
    model: str  # its numbered URI
    policy: str  # its name, weights and acting. They stay if the registry is rebuilt


class Trials(TriedVersion):
    task: str | None
    successes: int
    episodes: int
    against: NotRequired[str]  # the other `policy` of a blind A/B test
    row: NotRequired[str]  # a hash of its cells, if it came from a file


class TrialEntry(TypedDict):
    id: str
    time: str
    source: str
    trials: list[Trials]


class Rate(TypedDict):
    successes: int
    episodes: int
    success_rate: float
    interval: list[float]  # Clopper and Pearson's, at 95%


class TrialSummary(Rate):
    model: str
    tasks: dict[str, Rate]  # the worst first, without the trials that name none


def save_entry(
    workspace: Workspace, trials: Sequence[Trials], source: str, replaces: str | None = None
) -> TrialEntry:
    workspace.share()
    name, now = replaces or uuid.uuid4().hex[:12], datetime.now(UTC).isoformat("T", "microseconds")
    entry: TrialEntry = {"id": name, "time": now, "source": source, "trials": list(trials)}
    write_sealed(workspace.root / "trials" / f"{name}.json", "trials", VERSION, entry)
    return entry


def read_entries(workspace: Workspace) -> list[TrialEntry]:
    """The oldest first."""
    entries = []
    for file in workspace.root.glob("trials/*.json"):
        try:
            stored = read_sealed(file, "trials", VERSION)
        except DamagedError as error:
            if not file.exists():  # it has just been removed
                continue
            raise DamagedError(f"{error} Put it back, or delete it and add its trials.") from error
        entries.append(cast(TrialEntry, {key: stored[key] for key in TrialEntry.__annotations__}))
    return sorted(entries, key=lambda entry: entry["time"])


def remove_entry(workspace: Workspace, name: str) -> TrialEntry:
    found = [entry for entry in read_entries(workspace) if entry["id"] == name]
    if not found:
        raise InputError(f"There is no entry '{name}'. `demoflow trials list` shows their ids.")
    file = workspace.root / "trials" / f"{name}.json"
    file.unlink(missing_ok=True)
    sync(file.parent)
    return found[0]


def read_trials(workspace: Workspace) -> list[Trials]:
    return [trials for entry in read_entries(workspace) for trials in entry["trials"]]


def trials_of(version: TriedVersion, trials: Iterable[Trials]) -> list[Trials]:
    return [each for each in trials if each["policy"] == version["policy"]]


def trials_of_models(names: Collection[str], trials: Iterable[Trials]) -> list[Trials]:
    """Of all their versions."""
    return [each for each in trials if each["model"].split("/")[1] in names]


def rates_by_task(trials: Iterable[Trials]) -> dict[str | None, Rate]:
    """The worst first."""
    groups = defaultdict(list)
    for each in trials:
        groups[each["task"]].append(each)
    rates = {task: _rate(group) for task, group in groups.items()}
    return dict(sorted(rates.items(), key=lambda pair: pair[1]["success_rate"]))


def summarise(trials: Sequence[Trials]) -> TrialSummary:
    """Of one version's, which must have some."""
    tasks = {task: rate for task, rate in rates_by_task(trials).items() if task is not None}
    return TrialSummary(model=trials[-1]["model"], **_rate(trials), tasks=tasks)


def rate_words(rate: Rate) -> str:
    low, high = rate["interval"]
    return f"{rate['successes']:,} of {rate['episodes']:,} succeeded ({low:.2f} to {high:.2f})"


def _rate(trials: Sequence[Trials]) -> Rate:
    successes, episodes = (sum(each[key] for each in trials) for key in ("successes", "episodes"))
    return {
        "successes": successes,
        "episodes": episodes,
        "success_rate": successes / episodes,
        "interval": list(binomial_interval(successes, episodes, 0.95)),
    }
