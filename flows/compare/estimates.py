"""Rank policies that have no env by their estimates, beside what the logs themselves earned."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...artifacts.store.files import hash_json
from ...rl_core.base.comparison import difference
from ...rl_core.estimation.config import MAX_STRAYING, Estimate
from ..terminal.documents import EstimateGroup, EstimatePair, EstimateSummary
from .entries import EstimatedEntry

LOGS = "the logs"
MAX_ENTRIES_FOR_ALL_PAIRS = 5


class Gap(NamedTuple):
    mean: float
    low: float
    high: float
    trusted: bool  # neither side strays too far

    @property
    def better(self) -> bool:
        return self.trusted and self.low > 0


def estimated_gap(first: Sequence[Estimate], second: Sequence[Estimate], confidence: float) -> Gap:
    """Between two policies' seeds, all from the same logs. With no `second`, it is from 0."""
    ours = _draws(first)
    mean, interval = difference(ours, _draws(second) if second else 0 * ours[:1], confidence)
    assert interval
    (down, up), (their_down, their_up) = _bias(first), _bias(second)
    trusted = all(e["straying"] <= MAX_STRAYING for e in (*first, *second))
    return Gap(mean, interval[0] - down - their_up, interval[1] + up + their_down, trusted)


def _bias(estimates: Sequence[Estimate]) -> list[float]:
    return np.mean([e.get("bias", [0, 0]) for e in estimates] or [[0, 0]], axis=0).tolist()


def _draws(estimates: Sequence[Estimate]) -> np.ndarray:  # [seeds, members]
    """As `difference` takes episodes, whose luck averages out. A member's does not: it is a draw
    of the whole estimate, so the spread is widened by as much as the mean will narrow it.
    """
    members = np.array([estimate["members"] for estimate in estimates])
    values = np.array([[estimate["value"]] for estimate in estimates])
    return values + (members - members.mean(1, keepdims=True)) * math.sqrt(members.shape[1])


def compare_estimates(entries: Sequence[EstimatedEntry], error_rate: float) -> list[EstimateGroup]:
    groups: dict[str, list[EstimatedEntry]] = defaultdict(list)
    for entry in entries:
        groups[hash_json(entry.conditions)].append(entry)
    return [_group(group, error_rate) for group in groups.values()]


def _group(entries: list[EstimatedEntry], error_rate: float) -> EstimateGroup:
    logs = entries[0].estimates[0].copy()
    logs["value"], logs["members"] = logs["logged"], logs["logged_members"]
    logs["straying"], logs["bias"] = 0, [0, 0]
    rows = [*entries, EstimatedEntry(LOGS, None, [(logs, None)])]
    rows.sort(key=lambda row: -np.mean([estimate["value"] for estimate in row.estimates]))
    pairs = list(itertools.combinations(rows, 2))
    confidence = 1 - error_rate / len(pairs)
    if len(rows) > MAX_ENTRIES_FOR_ALL_PAIRS:
        pairs = pairs[: len(rows) - 1]  # the best against the others
    return {
        "demos_digest": logs["demos_digest"],
        "horizon": logs["horizon"],
        "entries": [_summary(row) for row in rows],
        "pair_confidence": confidence,
        "pairs": [_pair(first, second, confidence) for first, second in pairs],
    }


def _summary(entry: EstimatedEntry) -> EstimateSummary:
    value, low, high, trusted = estimated_gap(entry.estimates, [], 0.95)
    straying = max(estimate["straying"] for estimate in entry.estimates)
    return {
        "name": entry.name,
        "algo": entry.algo,
        "seeds": len(entry.models),
        "value": value,
        "low": low if trusted else None,
        "high": high if trusted else None,
        "straying": None if entry.name == LOGS else straying,
        "model_uri": max(entry.models, key=lambda model: model[0]["value"])[1],
    }


def _pair(first: EstimatedEntry, second: EstimatedEntry, confidence: float) -> EstimatePair:
    gap = estimated_gap(first.estimates, second.estimates, confidence)
    return {
        "first": first.name,
        "second": second.name,
        "difference": gap.mean,
        "interval": [gap.low, gap.high] if gap.trusted else None,
        "verdict": "better" if gap.better else "cannot tell",
    }
