"""Compare entries: their scores, and which differences are more than luck."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...artifacts.store.files import hash_json
from ...artifacts.tracking.runs import flatten
from ...rl_core.base.comparison import (
    difference,
    interquartile_mean,
    normalized,
    probability_of_improvement,
)
from ...rl_core.base.statistics import t_interval
from .entries import Entry

ERROR_RATE = 0.05  # the chance of any wrong verdict among one protocol's pairs
MAX_ENTRIES_FOR_ALL_PAIRS = 5


def compare(entries: Sequence[Entry]) -> dict[str, Any]:
    """The document that `--json` prints. Entries are ranked only within a group."""
    groups: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        groups[hash_json(entry.conditions)].append(entry)
    conditions = [flatten(group[0].conditions) for group in groups.values()]
    differing = [
        name
        for name in dict.fromkeys(itertools.chain(*conditions))
        if len({json.dumps(one.get(name)) for one in conditions}) > 1
    ]
    return {"groups": [_group(group) for group in groups.values()], "differences": differing}


def _group(entries: list[Entry]) -> dict[str, Any]:
    entries = sorted(entries, key=lambda entry: -_returns(entry).mean())
    ranked = [entry for entry in entries if entry.ranked]
    # Every pair counts, shown or not: which ones are shown depends on the scores.
    confidence = 1 - ERROR_RATE / max(1, math.comb(len(ranked), 2))
    if len(ranked) <= MAX_ENTRIES_FOR_ALL_PAIRS:
        pairs = list(itertools.combinations(ranked, 2))
    else:
        best = next((e for e in ranked if e.scores[0].get("policy") != "expert"), ranked[0])
        place = ranked.index(best)
        pairs = [(e, best) for e in ranked[:place]] + [(best, e) for e in ranked[place + 1 :]]
    return {
        "conditions": entries[0].conditions,
        "entries": [_summary(entry) for entry in entries],
        "pair_confidence": confidence,
        "pairs": [_pair(first, second, confidence) for first, second in pairs],
    }


def _returns(entry: Entry) -> np.ndarray:  # [seeds, episodes]
    return np.array([score["returns"] for score in entry.scores])


def _summary(entry: Entry) -> dict[str, Any]:
    returns = _returns(entry)
    sample = returns.mean(1) if len(returns) > 1 else returns[0]
    mean, interval = float(sample.mean()), t_interval(sample.tolist())
    iqm, iqm_interval = interquartile_mean(sample)
    ends = [_mean_of(entry, f"{name}_return") for name in ("random", "expert")]
    scaled = normalized(mean, *ends)
    scaled_interval = None
    if scaled is not None and interval:
        scaled_interval = [normalized(end, *ends) for end in interval]
    return {
        "name": entry.name,
        "seeds": len(returns),
        "over": "seeds" if len(returns) > 1 else "episodes",
        "mean_return": mean,
        "interval": interval and list(interval),
        "iqm": iqm,
        "iqm_interval": iqm_interval and list(iqm_interval),
        "normalized_score": scaled,
        "normalized_interval": scaled_interval,
        "success_rate": _mean_of(entry, "success_rate"),
        "models": [
            {name: score.get(name) for name in ("seed", "mean_return", "model_uri")}
            for score in entry.scores
        ],
        "failed_seeds": entry.failed_seeds,
    }


def _mean_of(entry: Entry, name: str) -> float | None:
    values = [score[name] for score in entry.scores if score.get(name) is not None]
    return float(np.mean(values)) if values else None


def _pair(first: Entry, second: Entry, confidence: float) -> dict[str, Any]:
    """The first has the higher mean."""
    ours, theirs = _returns(first), _returns(second)
    gap, interval = difference(ours, theirs, confidence)
    single = len(ours) == len(theirs) == 1
    samples = (ours[0], theirs[0]) if single else (ours.mean(1), theirs.mean(1))
    return {
        "first": first.name,
        "second": second.name,
        "difference": gap,
        "interval": interval and list(interval),
        "probability_of_improvement": probability_of_improvement(*samples),
        "verdict": "better" if interval and interval[0] > 0 else "cannot tell",
    }
