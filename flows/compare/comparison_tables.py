"""A comparison in words and cells, for the terminal and for the report alike."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...artifacts.tracking.text import flatten
from ..terminal.documents import Comparison, EstimateGroup, EstimateSummary, Group, Summary
from ..terminal.tables import (
    Row,
    counted,
    estimate_notes,
    estimate_span,
    number,
    percent,
    print_rows,
    span,
)


class Mean(NamedTuple):
    name: str
    value: float
    interval: Sequence[float]
    seeds: Sequence[float]  # each one's mean


class Ranking(NamedTuple):
    """One group of scores, or of estimates."""

    heading: str
    measure: str
    means: list[Mean]
    tables: tuple[list[Row], list[Row]]  # of the entries, and of their pairs


def rankings(comparison: Comparison) -> Iterator[Ranking]:
    for group in comparison["groups"]:
        entries = group["entries"]
        means = [
            Mean(e["name"], e["mean_score"], e["score_interval"] or [], _seed_means(e))
            for e in entries
        ]
        yield Ranking(
            _heading(group, comparison["differences"]),
            f"mean {entries[0]['score_name']}",
            means,
            (_score_rows(entries), _pair_rows(group, "difference")),
        )
    for group in comparison["estimates"]:
        entries = group["entries"]
        yield Ranking(
            f"Estimates on the dataset '{group['dataset']}' ({group['demos_digest'][:8]})",
            "estimated return",
            [Mean(e["name"], e["value"], _ends(e), []) for e in entries],
            (list(map(_estimate_row, entries)), _pair_rows(group, "estimated difference")),
        )


def _seed_means(entry: Summary) -> list[float]:
    return [model["mean_score"] for model in entry["models"]]


def _ends(entry: EstimateSummary) -> list[float]:
    return [end for end in (entry["low"], entry["high"]) if end is not None]


def _heading(group: Group, differences: Sequence[str]) -> str:
    conditions = flatten(group["conditions"])
    episodes = counted(conditions.pop("evaluation.episodes"), "episode")
    parts = [conditions.pop("env.id"), f"{episodes} from seed {conditions.pop('evaluation.seed')}"]
    if (protocol := conditions.pop("protocol")) != "default":
        parts.append(f"protocol {protocol}")
    for name in differences:
        if name in conditions:
            parts.append(f"{name} = {json.dumps(conditions[name], ensure_ascii=False)}")
    return ", ".join(parts)


def _score_rows(entries: Sequence[Summary]) -> list[Row]:
    names = [(e["name"].rpartition("/")[2].split(" (")[0], e["algo"]) for e in entries]
    renamed = any(algo and name not in (algo, "expert") for name, algo in names)
    rows = []
    for entry in entries:
        row = {
            "policy": entry["name"],
            "algo": (entry["algo"] or "") if renamed else "",
            "seeds": str(entry["seeds"]),
            entry["score_name"]: number(entry["mean_score"]),
            "95% interval": span(entry["score_interval"]),
            "IQM": number(entry["iqm"]),
            "IQM interval": span(entry["iqm_interval"]),
            "normalised": number(entry["normalized_score"]),
        }
        row.setdefault("return", number(entry["mean_return"]))
        row.setdefault("success", percent(entry["success_rate"]))
        best = max(entry["models"], key=lambda model: model["mean_score"])["model_uri"]
        rows.append(row | {"best model": best if best and best != entry["name"] else ""})
    return rows


def _estimate_row(entry: EstimateSummary) -> Row:
    return {
        "policy": entry["name"],
        "algo": entry["algo"] or "",
        "seeds": "" if entry["straying"] is None else str(entry["seeds"]),
        "estimated return": number(entry["value"]),
        "95% interval": estimate_span(entry),
        "OOD": percent(entry["straying"], 0),
        "best model": entry["model_uri"] or "",
    }


def _pair_rows(group: Group | EstimateGroup, difference: str) -> list[Row]:
    level = f"{100 * group['pair_confidence']:.6g}"
    nines = len(level) - len(level.lstrip("9."))  # so that 99.995 is not cut to 99.9
    return [
        {
            "policy": pair["first"],
            "against": pair["second"],
            difference: number(pair["difference"]),
            f"{level[: max(4, nines + 1)]}% interval": span(pair["interval"]),
            "P(better)": number(pair.get("probability_of_improvement")),
            "verdict": pair["verdict"],
        }
        for pair in group["pairs"]
    ]


def notes(comparison: Comparison) -> Iterator[str]:
    """What a reader must know before trusting the tables."""
    entries = [entry for group in comparison["groups"] for entry in group["entries"]]
    if comparison["differences"]:
        yield (
            "Not ranked across these tables, as their evaluation protocols differ in: "
            f"{', '.join(comparison['differences'])}."
        )
    trained = [e for e in entries if e["name"].rpartition("/")[2].split()[0] != "random"]
    if any(entry["seeds"] == 1 for entry in trained):
        yield (
            "A row with one seed is one model. Its intervals are over episodes, and say nothing "
            "of training it again."
        )
    if groups := comparison["estimates"]:
        ood = {e["name"]: e["straying"] or 0 for group in groups for e in group["entries"]}
        yield from estimate_notes(groups, ood)
        if entries or len(groups) > 1:
            yield "Estimates are ranked only against those on the same episodes and settings."
    for name, seeds in {e["name"]: e["failed_seeds"] for e in entries if e["failed_seeds"]}.items():
        yield f"{name} leaves out the seeds that failed: {', '.join(map(str, seeds))}."


def advice(comparison: Comparison) -> list[tuple[str, tuple[str, ...]]]:
    """What would settle each "cannot tell", with its commands. Pairs that agree share a line."""
    pairs: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for pair in (pair for group in comparison["groups"] for pair in group["pairs"]):
        if given := pair.get("advice"):
            names = pairs.setdefault((given["reason"], tuple(given["commands"])), [])
            names.append(f"{pair['first']} against {pair['second']}")
    return [
        (f"{'; '.join(names)}: {reason[0].lower()}{reason[1:]}{':' if commands else '.'}", commands)
        for (reason, commands), names in pairs.items()
    ]


def print_comparison(comparison: Comparison) -> None:
    for index, ranking in enumerate(rankings(comparison)):
        print(f"\n{ranking.heading}" if index else ranking.heading)
        for rows in filter(None, ranking.tables):
            print()
            print_rows(rows)
    if found := list(notes(comparison)):
        print("", *found, sep="\n")
    for words, commands in advice(comparison):
        print(f"\n{words}", *(f"  {command}" for command in commands), sep="\n")
