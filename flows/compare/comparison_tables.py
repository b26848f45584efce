"""A comparison in words and cells, for the terminal and for the report alike."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ...artifacts.tracking.text import flatten
from ..terminal.tables import (
    Row,
    counted,
    estimate_cells,
    estimate_notes,
    number,
    print_rows,
    score_cells,
    span,
)


def rankings(comparison: dict[str, Any]) -> Iterator[tuple[str, list[Any], list[list[Row]]]]:
    """For each group: a heading, its entries, and the tables of those and of their pairs."""
    for group in comparison["groups"]:
        tables = [list(map(_score_row, group["entries"])), _pair_rows(group, "difference")]
        yield _heading(group, comparison["differences"]), group["entries"], tables
    for group in comparison["estimates"]:
        heading = f"Estimates on the dataset '{group['dataset']}' ({group['demos_digest'][:8]})"
        rows = list(map(_estimate_row, group["entries"]))
        yield heading, group["entries"], [rows, _pair_rows(group, "estimated difference")]


def _heading(group: dict[str, Any], differences: Sequence[str]) -> str:
    conditions = flatten(group["conditions"])
    episodes = counted(conditions.pop("evaluation.episodes"), "episode")
    parts = [conditions.pop("env.id"), f"{episodes} from seed {conditions.pop('evaluation.seed')}"]
    if (protocol := conditions.pop("protocol")) != "default":
        parts.append(f"protocol {protocol}")
    for name in differences:
        if name in conditions:
            parts.append(f"{name} = {json.dumps(conditions[name], ensure_ascii=False)}")
    return ", ".join(parts)


def _score_row(entry: dict[str, Any]) -> Row:
    row = {"policy": entry["name"], "algo": entry["algo"] or "", "seeds": str(entry["seeds"])}
    best = max(entry["models"], key=lambda model: model["mean_score"])["model_uri"]
    return row | score_cells(entry) | {"best model": best if best and best != entry["name"] else ""}


def _estimate_row(entry: dict[str, Any]) -> Row:
    seeds = "" if entry["straying"] is None else str(entry["seeds"])  # the logs have none
    row = {"policy": entry["name"], "algo": entry["algo"] or "", "seeds": seeds}
    return row | estimate_cells(entry) | {"best model": entry["model_uri"] or ""}


def _pair_rows(group: dict[str, Any], difference: str) -> list[Row]:
    level = min(100 * group["pair_confidence"], 99.99)  # never rounded up to 100
    return [
        {
            "policy": pair["first"],
            "against": pair["second"],
            difference: number(pair["difference"]),
            f"{level:.4g}% interval": span(pair["interval"]),
            "P(better)": number(pair.get("probability_of_improvement")),
            "verdict": pair["verdict"],
        }
        for pair in group["pairs"]
    ]


def notes(comparison: dict[str, Any]) -> Iterator[str]:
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
        ood = [(e["name"], e["straying"] or 0) for group in groups for e in group["entries"]]
        yield from estimate_notes(groups, ood)
        if entries or len(groups) > 1:
            yield "Estimates are ranked only against those on the same episodes and settings."
    for name, seeds in {e["name"]: e["failed_seeds"] for e in entries if e["failed_seeds"]}.items():
        yield f"{name} leaves out the seeds that failed: {', '.join(map(str, seeds))}."


def advice(comparison: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """What would settle each "cannot tell", with its commands. Pairs that agree share a line."""
    pairs = defaultdict(list)
    for group in comparison["groups"]:
        for pair in group["pairs"]:
            if given := pair["advice"]:
                same = given["reason"], *given["commands"]
                pairs[same].append(f"{pair['first']} against {pair['second']}")
    for (reason, *commands), names in pairs.items():
        ending = ":" if commands else "."
        yield f"{'; '.join(names)}: {reason[0].lower()}{reason[1:]}{ending}", commands


def print_comparison(comparison: dict[str, Any]) -> None:
    for index, (heading, _, tables) in enumerate(rankings(comparison)):
        print(f"\n{heading}" if index else heading)
        for rows in filter(None, tables):
            print()
            print_rows(rows)
    if found := list(notes(comparison)):
        print("", *found, sep="\n")
    for words, commands in advice(comparison):
        print(f"\n{words}", *(f"  {command}" for command in commands), sep="\n")
