"""Compare entries: their scores or estimates, and which differences are significant.

The result is the document that `compare --json` prints.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...artifacts.store.files import hash_json
from ...artifacts.store.results import reference_scores
from ...artifacts.store.trials import Trials
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.text import flatten
from ...rl_core.base.comparison import (
    interquartile_mean,
    normalized,
    probability_of_improvement,
    score_difference,
)
from ...rl_core.base.statistics import binary_outcomes, by_task, mean_interval
from ..terminal.run_description import mean_by_task
from .entries import Entry, conditions_of
from .more_seeds import advise
from .real_trials import compare_trials
from .significance import estimated_difference

ERROR_RATE = 0.05  # the family-wise error rate of one table's verdicts
MAX_ENTRIES_FOR_ALL_PAIRS = 5
LOGS = "the logs"


def compare(
    entries: Sequence[Entry], workspace: Workspace | None = None, trials: Sequence[Trials] = ()
) -> dict[str, Any]:
    """Entries are ranked only within a group. The commands that it advises are for `workspace`."""
    groups: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        groups[conditions_of(entry.records[0])].append(entry)
    scored, estimated, workspace = [], [], workspace or Workspace.find()
    for group in groups.values():
        first = group[0].records[0]
        if group[0].is_estimated:
            about = {name: first[name] for name in ("dataset", "demos_digest", "horizon")}
            estimated.append(about | _rank([*group, _logged_return(first)], workspace))
        else:
            scored.append({"conditions": first["conditions"]} | _rank(group, workspace))
    # The tasks count as one condition, as 50 of them may differ in hundreds of settings.
    conditions = [group["conditions"] for group in scored]
    conditions = [flatten(one | {"tasks": hash_json(one.get("tasks"))}) for one in conditions]
    differences = [
        name
        for name in dict.fromkeys(itertools.chain(*conditions))
        if len({repr(one.get(name)) for one in conditions}) > 1
    ]
    return {
        "groups": scored,
        "estimates": estimated,
        "differences": differences,
        "trials": compare_trials(trials, ERROR_RATE),
    }


def _logged_return(estimate: dict[str, Any]) -> Entry:
    """As an estimate that has no model and no out-of-distribution steps."""
    logged = {"value": estimate["logged"], "members": estimate["logged_members"]}
    return Entry(LOGS, [estimate | logged | {"straying": 0, "bias": [0, 0], "model_uri": None}])


def _rank(entries: list[Entry], workspace: Workspace) -> dict[str, Any]:
    """The best comes first, also within each pair."""
    entries = sorted(entries, key=lambda entry: -entry.mean)
    ranked = [entry for entry in entries if entry.ranked]
    pairs = list(itertools.combinations(ranked, 2))
    # Every pair counts for Bonferroni, shown or not: which ones are shown depends on the scores.
    confidence = 1 - ERROR_RATE / max(1, len(pairs))
    if len(ranked) > MAX_ENTRIES_FOR_ALL_PAIRS:
        best = next((entry for entry in ranked if entry.policy != "expert"), ranked[0])
        pairs = [(first, second) for first, second in pairs if best is first or best is second]
    return {
        "entries": [
            {
                "name": entry.name,
                "policy": entry.policy,
                "algo": entry.algo,
                "seeds": len(entry.records),
            }
            | (_estimate_summary(entry) if entry.is_estimated else _score_summary(entry, entries))
            for entry in entries
        ],
        "pair_confidence": confidence,
        "pairs": [_pair(first, second, confidence, workspace) for first, second in pairs],
    }


def _pair(first: Entry, second: Entry, confidence: float, workspace: Workspace) -> dict[str, Any]:
    if first.is_estimated:
        gap, interval = estimated_difference(first.records, second.records, confidence)
    else:
        gap, interval = score_difference(first.table(), second.table(), confidence, first.tasks)
    decided = interval is not None and interval[0] > 0
    pair = {"first": first.name, "second": second.name, "difference": gap, "interval": interval}
    pair["verdict"] = "better" if decided else "cannot tell"
    if not first.is_estimated:
        pair["probability_of_improvement"] = _chance_of_better(first, second)
        if first.tasks:
            gains = by_task(first.table().mean(0) - second.table().mean(0), first.tasks)
            pair["tasks"] = mean_by_task([{task: gain.mean() for task, gain in gains.items()}])
        pair["advice"] = None if decided else advise(first, second, confidence, workspace)
    return pair


def _chance_of_better(first: Entry, second: Entry) -> float:
    """Of a seed; or between two models, of an episode of the same task."""
    ours, theirs = first.table(), second.table()
    if len(ours) > 1 or len(theirs) > 1:
        return probability_of_improvement(ours.mean(1), theirs.mean(1))
    tasks = by_task([ours[0], theirs[0]], first.tasks or [""] * ours.size)
    return float(np.mean([probability_of_improvement(*scores) for scores in tasks.values()]))


def _score_summary(entry: Entry, group: Sequence[Entry]) -> dict[str, Any]:
    """`interval` is the return's. The IQM and the normalised figures are the score's."""
    table, returns = entry.table(), entry.table("returns")
    interval = mean_interval(table, tasks=entry.tasks)
    iqm, iqm_interval = interquartile_mean(table.mean(1) if len(table) > 1 else table[0])
    if binary_outcomes(table) or (iqm_interval and iqm_interval[0] == iqm_interval[1]):
        iqm_interval = None  # its method needs scores that vary continuously
    if entry.tasks and len(table) == 1:
        iqm_interval = None  # it would count the differences between tasks
    ends = max(map(_scale, group), key=lambda ends: -np.inf if ends[1] is None else ends[1])
    scaled, scaled_interval = normalized(entry.mean, *ends), None
    if scaled is not None and interval:
        scaled_interval = [normalized(end, *ends) for end in interval]
    of_a_model = "seed", "mean_score", "mean_return", "model_uri"
    tasks = {"tasks": mean_by_task([r["tasks"] for r in entry.records])} if entry.tasks else {}
    return tasks | {
        "over": "seeds" if len(table) > 1 else "episodes",
        "score_name": entry.records[0]["score_name"],
        "mean_score": entry.mean,
        "score_interval": interval,
        "mean_return": float(returns.mean()),
        "interval": mean_interval(returns, tasks=entry.tasks),
        "iqm": iqm,
        "iqm_interval": iqm_interval,
        "normalized_score": scaled,
        "normalized_interval": scaled_interval,
        "success_rate": _mean_of([score["success_rate"] for score in entry.records]),
        "models": [{name: score.get(name) for name in of_a_model} for score in entry.records],
        "failed_seeds": entry.failed_seeds,
    }


def _scale(entry: Entry) -> list[float | None]:
    """The scores that it would normalise to 0 and 1. A table takes its best expert's, for all."""
    return [_mean_of(end) for end in zip(*map(reference_scores, entry.records), strict=True)]


def _mean_of(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def _estimate_summary(entry: Entry) -> dict[str, Any]:
    value, interval = estimated_difference(entry.records, [], 0.95)
    low, high = interval or (None, None)
    return {
        "value": value,
        "low": low,
        "high": high,
        "straying": None if entry.name == LOGS else max(e["straying"] for e in entry.records),
        "model_uri": max(entry.records, key=lambda estimate: estimate["value"])["model_uri"],
    }
