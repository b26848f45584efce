"""Compare entries: their scores, and which differences are more than luck."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ...artifacts.store.files import hash_json
from ...artifacts.store.results import anchors_of
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.text import flatten
from ...rl_core.base.comparison import (
    interquartile_mean,
    normalized,
    probability_of_improvement,
    score_difference,
)
from ...rl_core.base.statistics import binary_outcomes, mean_interval
from ..terminal.documents import Comparison, Group, Pair, Summary
from .entries import Entry, EstimatedEntry
from .estimates import MAX_ENTRIES_FOR_ALL_PAIRS, compare_estimates
from .more_seeds import advise

ERROR_RATE = 0.05  # the chance of any wrong verdict among one protocol's pairs


def compare(
    entries: Sequence[Entry | EstimatedEntry], workspace: Workspace | None = None
) -> Comparison:
    """Entries are ranked only within a group. The commands that it advises are for `workspace`."""
    groups: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        if isinstance(entry, Entry):
            groups[hash_json(entry.conditions)].append(entry)
    conditions = [flatten(group[0].conditions) for group in groups.values()]
    differing = [
        name
        for name in dict.fromkeys(itertools.chain(*conditions))
        if len({json.dumps(one.get(name)) for one in conditions}) > 1
    ]
    home = workspace or Workspace.find()
    estimated = [entry for entry in entries if isinstance(entry, EstimatedEntry)]
    return {
        "groups": [_group(group, home) for group in groups.values()],
        "estimates": compare_estimates(estimated, ERROR_RATE),
        "differences": differing,
    }


def _group(entries: list[Entry], workspace: Workspace) -> Group:
    entries = sorted(entries, key=lambda entry: -entry.table().mean())
    ranked = [entry for entry in entries if entry.ranked]
    # Every pair counts, shown or not: which ones are shown depends on the scores.
    confidence = 1 - ERROR_RATE / max(1, math.comb(len(ranked), 2))
    if len(ranked) <= MAX_ENTRIES_FOR_ALL_PAIRS:
        pairs = list(itertools.combinations(ranked, 2))
    else:
        place, best = next(
            ((i, e) for i, e in enumerate(ranked) if e.policy != "expert"), (0, ranked[0])
        )
        pairs = [(e, best) for e in ranked[:place]] + [(best, e) for e in ranked[place + 1 :]]
    return {
        "conditions": entries[0].conditions,
        "entries": [_summary(entry) for entry in entries],
        "pair_confidence": confidence,
        "pairs": [_pair(first, second, confidence, workspace) for first, second in pairs],
    }


def _summary(entry: Entry) -> Summary:
    table, returns = entry.table(), entry.table("returns")
    mean, interval, return_interval = (
        float(table.mean()),
        mean_interval(table),
        mean_interval(returns),
    )
    iqm, iqm_interval = interquartile_mean(table.mean(1) if len(table) > 1 else table[0])
    if binary_outcomes(table) or (iqm_interval and iqm_interval[0] == iqm_interval[1]):
        iqm_interval = None  # its method needs scores that vary continuously
    ends = [_mean_of(end) for end in zip(*map(anchors_of, entry.scores), strict=True)]
    scaled = normalized(mean, *ends)
    scaled_interval = None
    if scaled is not None and interval:
        scaled_interval = [normalized(end, *ends) for end in interval]
    return {
        "name": entry.name,
        "algo": entry.algo,
        "seeds": len(entry.models),
        "over": "seeds" if len(entry.models) > 1 else "episodes",
        "score_name": entry.scores[0]["score_name"],
        "mean_score": mean,
        "score_interval": interval and list(interval),
        "mean_return": float(np.mean(returns)),
        "interval": return_interval and list(return_interval),
        "iqm": iqm,
        "iqm_interval": iqm_interval and list(iqm_interval),
        "normalized_score": scaled,
        "normalized_interval": scaled_interval,
        "success_rate": _mean_of([score["success_rate"] for score in entry.scores]),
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


def _pair(first: Entry, second: Entry, confidence: float, workspace: Workspace) -> Pair:
    """The first has the higher mean."""
    ours, theirs = first.table(), second.table()
    gap, interval = score_difference(ours, theirs, confidence)
    single = len(ours) == len(theirs) == 1
    samples = (ours[0], theirs[0]) if single else (ours.mean(1), theirs.mean(1))
    decided = interval is not None and interval[0] > 0
    return {
        "first": first.name,
        "second": second.name,
        "difference": gap,
        "interval": interval and list(interval),
        "probability_of_improvement": probability_of_improvement(*samples),
        "verdict": "better" if decided else "cannot tell",
        "advice": None if decided else advise(first, second, confidence, workspace),
    }
