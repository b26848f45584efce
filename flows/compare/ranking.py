"""Compare entries: their scores or estimates, and which differences are significant."""

import itertools
import json
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ...artifacts.store.files import hash_json
from ...artifacts.store.results import reference_scores
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.text import flatten
from ...rl_core.base.comparison import (
    interquartile_mean,
    normalized,
    probability_of_improvement,
    score_difference,
)
from ...rl_core.base.statistics import Interval, binary_outcomes, mean_interval
from ..terminal.documents import Comparison, EstimateGroup, EstimateSummary, Group, Pair, Summary
from .entries import Entry, Model
from .more_seeds import advise
from .significance import estimated_difference

ERROR_RATE = 0.05  # the family-wise error rate of one table's verdicts
MAX_ENTRIES_FOR_ALL_PAIRS = 5
LOGS = "the logs"


def compare(entries: Sequence[Entry], workspace: Workspace | None = None) -> Comparison:
    """Entries are ranked only within a group. The commands that it advises are for `workspace`."""
    groups: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        groups[hash_json(entry.conditions)].append(entry)
    scored = [group for group in groups.values() if not group[0].is_estimated]
    conditions = [flatten(group[0].conditions) for group in scored]
    differing = [
        name
        for name in dict.fromkeys(itertools.chain(*conditions))
        if len({json.dumps(one.get(name)) for one in conditions}) > 1
    ]
    return {
        "groups": [_score_group(group, workspace or Workspace.find()) for group in scored],
        "estimates": [_estimate_group(group) for group in groups.values() if group[0].is_estimated],
        "differences": differing,
    }


def _rank(entries: list[Entry]) -> tuple[list[Entry], list[tuple[Entry, Entry]], float]:
    """The best first; the pairs to show, each with its higher mean first; and their confidence."""
    entries = sorted(entries, key=lambda entry: -entry.mean)
    ranked = [entry for entry in entries if entry.ranked]
    pairs = list(itertools.combinations(ranked, 2))
    # Every pair counts for Bonferroni, shown or not: which ones are shown depends on the scores.
    confidence = 1 - ERROR_RATE / max(1, len(pairs))
    if len(ranked) > MAX_ENTRIES_FOR_ALL_PAIRS:
        best = next((entry for entry in ranked if entry.policy != "expert"), ranked[0])
        pairs = [(first, second) for first, second in pairs if best is first or best is second]
    return entries, pairs, confidence


def _pair(first: Entry, second: Entry, gap: float, interval: Interval | None) -> Pair:
    return {
        "first": first.name,
        "second": second.name,
        "difference": gap,
        "interval": interval and list(interval),
        "verdict": "better" if interval and interval[0] > 0 else "cannot tell",
    }


def _score_group(entries: list[Entry], workspace: Workspace) -> Group:
    entries, pairs, confidence = _rank(entries)
    return {
        "conditions": entries[0].conditions,
        "entries": [_score_summary(entry) for entry in entries],
        "pair_confidence": confidence,
        "pairs": [_score_pair(first, second, confidence, workspace) for first, second in pairs],
    }


def _score_summary(entry: Entry) -> Summary:
    table, returns, mean = entry.table(), entry.table("returns"), entry.mean
    interval, return_interval = mean_interval(table), mean_interval(returns)
    iqm, iqm_interval = interquartile_mean(table.mean(1) if len(table) > 1 else table[0])
    if binary_outcomes(table) or (iqm_interval and iqm_interval[0] == iqm_interval[1]):
        iqm_interval = None  # its method needs scores that vary continuously
    ends = [_mean_of(end) for end in zip(*map(reference_scores, entry.records), strict=True)]
    scaled = normalized(mean, *ends)
    scaled_interval = None
    if scaled is not None and interval:
        scaled_interval = [normalized(end, *ends) for end in interval]
    return {
        "name": entry.name,
        "algo": entry.algo,
        "seeds": len(entry.models),
        "over": "seeds" if len(entry.models) > 1 else "episodes",
        "score_name": entry.records[0]["score_name"],
        "mean_score": mean,
        "score_interval": interval and list(interval),
        "mean_return": float(np.mean(returns)),
        "interval": return_interval and list(return_interval),
        "iqm": iqm,
        "iqm_interval": iqm_interval and list(iqm_interval),
        "normalized_score": scaled,
        "normalized_interval": scaled_interval,
        "success_rate": _mean_of([score["success_rate"] for score in entry.records]),
        "models": [
            {
                "seed": seed,
                "mean_score": score["mean_score"],
                "mean_return": score["mean_return"],
                "model_uri": uri,
            }
            for score, uri, seed in entry.models
        ],
        "failed_seeds": entry.failed_seeds,
    }


def _mean_of(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def _score_pair(first: Entry, second: Entry, confidence: float, workspace: Workspace) -> Pair:
    ours, theirs = first.table(), second.table()
    pair = _pair(first, second, *score_difference(ours, theirs, confidence))
    single = len(ours) == len(theirs) == 1
    samples = (ours[0], theirs[0]) if single else (ours.mean(1), theirs.mean(1))
    pair["probability_of_improvement"] = probability_of_improvement(*samples)
    decided = pair["verdict"] == "better"
    pair["advice"] = None if decided else advise(first, second, confidence, workspace)
    return pair


def _estimate_group(entries: list[Entry]) -> EstimateGroup:
    """With a row for the return that was logged."""
    first = entries[0].records[0]
    logged = {"value": first["logged"], "members": first["logged_members"]}
    logs = Entry(LOGS, [Model(first | logged | {"straying": 0, "bias": [0, 0]})])
    entries, pairs, confidence = _rank([*entries, logs])
    return {
        "dataset": first["dataset"],
        "demos_digest": first["demos_digest"],
        "horizon": first["horizon"],
        "entries": [_estimate_summary(entry) for entry in entries],
        "pair_confidence": confidence,
        "pairs": [
            _pair(a, b, *estimated_difference(a.records, b.records, confidence)) for a, b in pairs
        ],
    }


def _estimate_summary(entry: Entry) -> EstimateSummary:
    value, interval = estimated_difference(entry.records, [], 0.95)
    low, high = interval or (None, None)
    return {
        "name": entry.name,
        "algo": entry.algo,
        "seeds": len(entry.models),
        "value": value,
        "low": low,
        "high": high,
        "straying": None if entry.name == LOGS else max(e["straying"] for e in entry.records),
        "model_uri": max(entry.models, key=lambda model: model.record["value"]).uri,
    }
