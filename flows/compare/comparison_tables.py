"""A comparison in words and cells, for the terminal and for the report alike."""

import json
from collections.abc import Sequence
from typing import Any

from ...artifacts.tracking.runs import flatten
from ..terminal.tables import number, print_table

Table = tuple[list[str], list[list[str]]]
WORDS = ("policy", "against", "verdict", "best model")  # the other columns are numbers


def heading(group: dict[str, Any], differences: Sequence[str]) -> str:
    conditions = flatten(group["conditions"])
    env, episodes, seed = (
        conditions.pop(name) for name in ("env.id", "evaluation.episodes", "evaluation.seed")
    )
    parts = [env, f"{episodes} episode{'s' * (episodes != 1)} from seed {seed}"]
    if conditions["protocol"] != "default":
        parts.append(f"protocol {conditions['protocol']}")
    parts += [
        f"{name} = {json.dumps(conditions[name], ensure_ascii=False)}"
        for name in differences
        if name in conditions and name != "protocol"
    ]
    return ", ".join(parts)


def score_table(group: dict[str, Any]) -> Table:
    def row(entry: dict[str, Any]) -> list[tuple[str, str]]:
        best = max(entry["models"], key=lambda model: model["mean_return"])["model_uri"]
        scaled, success = entry["normalized_score"], entry["success_rate"]
        return [
            ("policy", entry["name"]),
            ("seeds", str(entry["seeds"])),
            ("mean", number(entry["mean_return"])),
            ("95% interval", _span(entry["interval"])),
            ("IQM", number(entry["iqm"])),
            ("95% interval", _span(entry["iqm_interval"])),
            ("normalised", "" if scaled is None else f"{scaled:z.2f}"),
            ("success", "" if success is None else f"{success:.1%}"),
            ("best model", best if best and best != entry["name"] else ""),
        ]

    columns = [c for c in zip(*map(row, group["entries"]), strict=True) if any(v for _, v in c)]
    rows = zip(*([value for _, value in column] for column in columns), strict=True)
    return [column[0][0] for column in columns], [list(cells) for cells in rows]


def pair_table(group: dict[str, Any]) -> Table:
    confidence = f"{100 * group['pair_confidence']:.6g}"
    short = confidence[: max(4, len(confidence) - len(confidence.lstrip("9.")) + 1)]
    headings = ["policy", "against", "difference", f"{short}% interval", "P(better)", "verdict"]
    return headings, [
        [
            pair["first"],
            pair["second"],
            number(pair["difference"]),
            _span(pair["interval"]),
            f"{pair['probability_of_improvement']:.2f}",
            pair["verdict"],
        ]
        for pair in group["pairs"]
    ]


def notes(comparison: dict[str, Any]) -> list[str]:
    """What a reader must know before trusting the tables."""
    entries = [entry for group in comparison["groups"] for entry in group["entries"]]
    found = []
    if comparison["differences"]:
        found.append(
            "Not ranked across these tables, as their evaluation protocols differ in: "
            f"{', '.join(comparison['differences'])}."
        )
    if any(
        e["seeds"] == 1 and e["name"].rpartition("/")[2].split()[0] != "random" for e in entries
    ):
        found.append(
            "A row with one seed is one model. Its intervals are over episodes, and say nothing "
            "of training it again."
        )
    failures = {e["name"]: e["failed_seeds"] for e in entries if e["failed_seeds"]}
    return found + [
        f"{name} leaves out the seeds that failed: {', '.join(map(str, seeds))}."
        for name, seeds in failures.items()
    ]


def print_comparison(comparison: dict[str, Any]) -> None:
    for index, group in enumerate(comparison["groups"]):
        print("\n" * (index > 0) + heading(group, comparison["differences"]))
        for headings, rows in (score_table(group), pair_table(group)):
            if rows:
                print()
                print_table(headings, rows, [name for name in headings if name not in WORDS])
    if found := notes(comparison):
        print("", *found, sep="\n")


def _span(interval: Sequence[float] | None) -> str:
    return " to ".join(map(number, interval or ()))
