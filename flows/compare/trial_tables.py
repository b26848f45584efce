"""Describe real trials."""

from collections.abc import Iterator
from typing import Any

from ...artifacts.store.trials import Rate, TrialEntry
from ..terminal.description import Block, Description, Heading, Table
from ..terminal.tables import Row, listed, number, span

MAX_ENTRIES = 30


def trial_blocks(trials: dict[str, Any] | None) -> Iterator[Block]:
    """Of what `compare_trials` gives."""
    if not trials:
        return
    yield Heading("Real trials, with exact intervals")
    yield Table.of([{"model": entry["model"]} | _cells(entry) for entry in trials["entries"]])
    if pairs := trials["pairs"]:
        yield Table.of(list(map(_pair_row, pairs)))
    if any(pair["method"] == "Fisher" for pair in pairs):
        yield (
            f"Fisher's exact test needs a two-sided p under {trials['level']:.2g}, within tasks. "
            "It holds for one look, and assumes that both were tried under the same conditions."
        )
    tasks = [(*task, e["model"]) for e in trials["entries"] for task in e["tasks"].items()]
    if tasks := sorted(tasks, key=lambda task: task[1]["success_rate"]):
        yield Heading("Real trials for each task, the worst first")
        yield Table.of([{"task": task, "model": uri} | _cells(rate) for task, rate, uri in tasks])


def describe_trials(document: dict[str, Any]) -> Description:
    """Of `trials add`, `list` or `remove`."""
    blocks: list[Block] = [document["outcome"]]
    if entries := document["entries"]:
        blocks.append(Table.of(list(map(_entry_row, entries[-MAX_ENTRIES:]))))
    if len(entries) > MAX_ENTRIES:
        blocks.append(f"These are the last {MAX_ENTRIES} entries. The JSON has them all.")
    totals = {"entries": document["totals"], "pairs": []} if document["totals"] else None
    return Description(document["outcome"], [*blocks, *trial_blocks(totals)])


def _cells(rate: Rate) -> Row:
    return {
        "successes": f"{rate['successes']:,}",
        "trials": f"{rate['episodes']:,}",
        "success": f"{rate['success_rate']:.2f}",
        "95% interval": "{:.2f} to {:.2f}".format(*rate["interval"]),
    }


def _pair_row(pair: dict[str, Any]) -> Row:
    return {
        "model": pair["first"],
        "against": pair["second"],
        "test": pair["method"] or "",
        "difference": number(pair["difference"]),
        "95% interval": span(pair["interval"]),
        "p": "" if pair["p_value"] is None else f"{pair['p_value']:.2g}",
        "verdict": pair["verdict"],
    }


def _entry_row(entry: TrialEntry) -> Row:
    trials = entry["trials"]
    return {
        "id": entry["id"],
        "added": f"{entry['time'][:10]} {entry['time'][11:16]} UTC",
        "model": listed(each["model"] for each in trials),
        "task": listed(each["task"] for each in trials if each["task"]),
        "successes": f"{sum(each['successes'] for each in trials):,}",
        "trials": f"{sum(each['episodes'] for each in trials):,}",
        "source": entry["source"],
    }
