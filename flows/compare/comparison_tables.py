"""Describe a comparison or a sweep, from the document that `--json` prints."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ...artifacts.tracking.text import flatten
from ..terminal.description import Block, Command, Description, Heading, Table
from ..terminal.promotion_description import champion_blocks
from ..terminal.run_description import (
    BASELINES,
    figure_words,
    links,
    score_blocks,
    stage_blocks,
    task_blocks,
)
from ..terminal.tables import (
    Row,
    counted,
    estimate_cells,
    estimate_notes,
    listed,
    number,
    score_cells,
    span,
)
from .trial_tables import trial_blocks

MAX_FALLS = 3


def describe_comparison(comparison: dict[str, Any]) -> Description:
    blocks = [block for _, ranking in rankings(comparison) for block in ranking]
    return Description(_best_words(comparison), [*blocks, *closing_blocks(comparison)])


def describe_sweep(result: dict[str, Any]) -> Description:
    comparison, runs = describe_comparison(result["comparison"]), result["runs"]
    blocks = list(comparison.blocks)
    for run in () if blocks else runs:  # there is no env to score in, and no reward
        blocks += [Heading(", ".join(run["overrides"])), *score_blocks(run)]
    champions = {c["model_uri"]: c for run in runs for c in run.get("champions", ())}
    blocks += champion_blocks(champions.values())
    stages = [stage for run in runs for stage in run["stages"]]
    blocks += [*stage_blocks(stages, result.get("overrides", ())), *links(stages)]
    headline = f"{counted(len(runs), 'variant')}. {comparison.headline}"
    return Description(headline, blocks, *_ranked_models(result["comparison"]))


def _ranked_models(comparison: dict[str, Any]) -> tuple[dict[str, str], str | None]:
    """Each student's best model; and the best of all, if the first table ranks them all."""
    models: dict[str, str] = {}
    sizes = set()
    for group in (*comparison["groups"], *comparison["estimates"]):
        students = [entry for entry in group["entries"] if not _is_baseline(entry)]
        for entry in students or group["entries"]:
            if uri := _best_model(entry):
                mean = f" over {entry['seeds']} seeds" if entry["seeds"] > 1 else ""
                models.setdefault(uri, f"{entry['name']}{mean}, {figure_words([entry])}")
        sizes.add(len(models))
    return models, next(iter(models), None) if len(sizes) == 1 else None


def _best_model(entry: dict[str, Any]) -> str | None:
    """Of its seeds."""
    if "models" not in entry:  # an estimate's has chosen already
        return entry["model_uri"]
    return max(entry["models"], key=lambda model: model["mean_score"])["model_uri"]


def rankings(comparison: dict[str, Any]) -> Iterator[tuple[list[Any], list[Block]]]:
    """For each group: its entries, and a heading with the tables below it."""
    for group in comparison["groups"]:
        heading, entries = Heading(_heading(group, comparison["differences"])), group["entries"]
        tables = _tables(list(map(_score_row, entries)), _pair_rows(group, "difference"))
        yield entries, [heading, *tables, *_task_blocks(entries)]
    for group in comparison["estimates"]:
        heading = f"Estimates on the dataset '{group['dataset']}' ({group['demos_digest'][:8]})"
        rows = list(map(_estimate_row, group["entries"]))
        tables = _tables(rows, _pair_rows(group, "estimated difference"))
        yield group["entries"], [Heading(heading), *tables]


def closing_blocks(comparison: dict[str, Any]) -> list[Block]:
    return [*_notes(comparison), *_advice(comparison), *trial_blocks(comparison["trials"])]


def _tables(*tables: list[Row]) -> list[Table]:
    return [Table.of(rows) for rows in tables if rows]


def _is_baseline(entry: dict[str, Any]) -> bool:
    return entry.get("policy") in BASELINES


def _best_words(comparison: dict[str, Any]) -> str:
    for group in comparison["groups"]:
        best = min(group["entries"], key=_is_baseline)
        return f"The highest is {best['name']}: {best['score_name']} {number(best['mean_score'])}."
    for group in comparison["estimates"]:
        best = next(entry for entry in group["entries"] if entry["straying"] is not None)
        words = f"{number(best['value'])} ({estimate_cells(best)['95% interval']})"
        return f"The highest estimate from the logs is that of {best['name']}: {words}."
    return "No policy was scored."


def _task_blocks(entries: list[dict[str, Any]]) -> Iterator[Block]:
    if "tasks" in entries[0]:
        students = {entry["name"]: entry["tasks"] for entry in entries if not _is_baseline(entry)}
        baselines = {entry["name"]: entry["tasks"] for entry in entries if _is_baseline(entry)}
        yield from task_blocks(entries[0]["score_name"], students, baselines)


def _heading(group: dict[str, Any], differences: Sequence[str]) -> str:
    conditions = flatten(group["conditions"])
    episodes = counted(conditions.pop("evaluation.episodes"), "episode")
    if tasks := group["conditions"].get("tasks"):
        episodes += f" of each of {counted(len(tasks), 'task')}"
    parts = [conditions.pop("env.id"), f"{episodes} from seed {conditions.pop('evaluation.seed')}"]
    if (protocol := conditions.pop("protocol")) != "default":
        parts.append(f"protocol {protocol}")
    for name in differences:
        if name in conditions:
            parts.append(f"{name} = {json.dumps(conditions[name], ensure_ascii=False)}")
    return ", ".join(parts)


def _score_row(entry: dict[str, Any]) -> Row:
    row = {"policy": entry["name"], "algo": entry["algo"] or "", "seeds": str(entry["seeds"])}
    best = _best_model(entry)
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
            "lower on": listed(f"{t} ({number(gap)})" for t, gap in _falls(pair)),
        }
        for pair in group["pairs"]
    ]


def _falls(pair: dict[str, Any]) -> list[tuple[str, float]]:
    """The tasks where the first is furthest below the second, whether or not by chance."""
    return [(task, gap) for task, gap in pair.get("tasks", {}).items() if gap < 0][:MAX_FALLS]


def _notes(comparison: dict[str, Any]) -> Iterator[str]:
    """What a reader must know before trusting the tables."""
    entries = [entry for group in comparison["groups"] for entry in group["entries"]]
    if comparison["differences"]:
        yield (
            "Not ranked across these tables, as their evaluation protocols differ in: "
            f"{', '.join(comparison['differences'])}."
        )
    trained = [e for e in entries if e["policy"] != "random"]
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


def _advice(comparison: dict[str, Any]) -> Iterator[Block]:
    """What would settle each "cannot tell", with its commands. Pairs that agree share a line."""
    pairs = defaultdict(list)
    for group in comparison["groups"]:
        for pair in group["pairs"]:
            if given := pair["advice"]:
                same = given["reason"], *given["commands"]
                pairs[same].append(f"{pair['first']} against {pair['second']}")
    for (reason, *commands), names in pairs.items():
        ending = ":" if commands else "."
        yield f"{'; '.join(names)}: {reason[0].lower()}{reason[1:]}{ending}"
        yield from map(Command, commands)
