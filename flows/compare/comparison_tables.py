"""A comparison in words and cells, for the terminal and for the report alike."""

import json
from collections.abc import Sequence

from ...artifacts.tracking.text import flatten
from ..terminal.documents import Comparison, EstimateGroup, Group, Summary
from ..terminal.tables import about_estimates, estimate_span, number, print_table, span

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
    interval = _interval_heading(group["pair_confidence"])
    headings = ["policy", "against", "difference", interval, "P(better)", "verdict"]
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


def _interval_heading(level: float) -> str:
    confidence = f"{100 * level:.6g}"
    return f"{confidence[: max(4, len(confidence) - len(confidence.lstrip('9.')) + 1)]}% interval"


def estimate_heading(group: EstimateGroup) -> str:
    return f"Estimates from the demos {group['demos_digest'][:8]}"


def estimate_tables(group: EstimateGroup) -> list[Table]:
    rows = [
        [
            entry["name"],
            entry["algo"] or "",
            str(entry["seeds"]) if entry["straying"] is not None else "",
            number(entry["value"]),
            estimate_span(entry),
            "" if entry["straying"] is None else f"{entry['straying']:.0%}",
            entry["model_uri"] or "",
        ]
        for entry in group["entries"]
    ]
    pairs = [
        [p["first"], p["second"], number(p["difference"]), span(p["interval"]), p["verdict"]]
        for p in group["pairs"]
    ]
    headings = ["policy", "algo", "seeds", "estimated return", "95% interval", "straying"]
    interval = _interval_heading(group["pair_confidence"])
    return [
        ([*headings, "best model"], rows),
        (["policy", "against", "estimated difference", interval, "verdict"], pairs),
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
    if len(comparison["estimates"]) + bool(entries) > 1:
        found.append("Estimates are ranked only against those from the same demos and settings.")
    for group in comparison["estimates"]:
        strayings = [(entry["name"], entry["straying"] or 0) for entry in group["entries"]]
        found += [n for n in about_estimates(group["horizon"], strayings) if n not in found]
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
    parts = [
        (heading(group, comparison["differences"]), [score_table(group), pair_table(group)])
        for group in comparison["groups"]
    ]
    parts += [(estimate_heading(g), estimate_tables(g)) for g in comparison["estimates"]]
    for index, (title, tables) in enumerate(parts):
        print("\n" * (index > 0) + title)
        for headings, rows in tables:
            if rows:
                print()
                print_table(headings, rows, [name for name in headings if name not in WORDS])
    if found := notes(comparison):
        print("", *found, sep="\n")
    for words, commands in advice(comparison):
        print(f"\n{words}", *(f"  {command}" for command in commands), sep="\n")
