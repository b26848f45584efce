"""A comparison in words and cells, for the terminal and for the report alike."""

import json
from collections.abc import Sequence

from ...artifacts.tracking.text import flatten
from ..terminal.documents import Comparison, Group, Summary
from ..terminal.tables import number, print_table, span

Table = tuple[list[str], list[list[str]]]
WORDS = ("policy", "algo", "against", "verdict", "best model")  # the other columns are numbers


def heading(group: Group, differences: Sequence[str]) -> str:
    conditions = flatten(group["conditions"])
    env, episodes, seed = (
        conditions.pop(name) for name in ("env.id", "evaluation.episodes", "evaluation.seed")
    )
    parts = [env, f"{episodes} episode{'s' * (episodes != 1)} from seed {seed}"]
    if (
        measure := conditions.pop("evaluation.score")
    ) != "return" or "evaluation.score" in differences:
        parts.append(f"scored by {measure}")
    if conditions["protocol"] != "default":
        parts.append(f"protocol {conditions['protocol']}")
    parts += [
        f"{name} = {json.dumps(conditions[name], ensure_ascii=False)}"
        for name in differences
        if name in conditions and name != "protocol"
    ]
    return ", ".join(parts)


def score_table(group: Group) -> Table:
    entries, measure = group["entries"], group["conditions"]["evaluation"]["score"]
    names = [(e["name"].rpartition("/")[2].split(" (")[0], e["algo"]) for e in entries]
    renamed = any(algo and name not in (algo, "expert") for name, algo in names)

    def row(entry: Summary) -> list[tuple[str, str]]:
        best = max(entry["models"], key=lambda model: model["mean_score"])["model_uri"]
        success = None if measure == "success" else entry["success_rate"]
        return [
            ("policy", entry["name"]),
            ("algo", (entry["algo"] or "") if renamed else ""),
            ("seeds", str(entry["seeds"])),
            ("mean" if measure == "return" else measure, number(entry["mean_score"])),
            ("95% interval", span(entry["score_interval"])),
            ("IQM", number(entry["iqm"])),
            ("95% interval", span(entry["iqm_interval"])),
            ("normalised", number(entry["normalized_score"])),
            ("return", "" if measure == "return" else number(entry["mean_return"])),
            ("success", "" if success is None else f"{success:.1%}"),
            ("best model", best if best and best != entry["name"] else ""),
        ]

    columns = [c for c in zip(*map(row, entries), strict=True) if any(v for _, v in c)]
    rows = zip(*([value for _, value in column] for column in columns), strict=True)
    return [column[0][0] for column in columns], [list(cells) for cells in rows]


def pair_table(group: Group) -> Table:
    confidence = f"{100 * group['pair_confidence']:.6g}"
    short = confidence[: max(4, len(confidence) - len(confidence.lstrip("9.")) + 1)]
    headings = ["policy", "against", "difference", f"{short}% interval", "P(better)", "verdict"]
    return headings, [
        [
            pair["first"],
            pair["second"],
            number(pair["difference"]),
            span(pair["interval"]),
            f"{pair['probability_of_improvement']:.2f}",
            pair["verdict"],
        ]
        for pair in group["pairs"]
    ]


def notes(comparison: Comparison) -> list[str]:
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


def advice(comparison: Comparison) -> list[tuple[str, tuple[str, ...]]]:
    """What would settle each "cannot tell", with its commands. Pairs that agree share a line."""
    pairs: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for pair in (pair for group in comparison["groups"] for pair in group["pairs"]):
        if given := pair["advice"]:
            names = pairs.setdefault((given["reason"], tuple(given["commands"])), [])
            names.append(f"{pair['first']} against {pair['second']}")
    return [
        (f"{'; '.join(names)}: {reason[0].lower()}{reason[1:]}{':' if commands else '.'}", commands)
        for (reason, commands), names in pairs.items()
    ]


def print_comparison(comparison: Comparison) -> None:
    for index, group in enumerate(comparison["groups"]):
        print("\n" * (index > 0) + heading(group, comparison["differences"]))
        for headings, rows in (score_table(group), pair_table(group)):
            if rows:
                print()
                print_table(headings, rows, [name for name in headings if name not in WORDS])
    if found := notes(comparison):
        print("", *found, sep="\n")
    for words, commands in advice(comparison):
        print(f"\n{words}", *(f"  {command}" for command in commands), sep="\n")
