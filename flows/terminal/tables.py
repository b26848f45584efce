"""Figures as cells and words, and tables on standard output. Every cell is plain text."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ...artifacts.store.results import EstimateRecord, StageEntry
from ...artifacts.tracking.text import number as number
from ...rl_core.estimation.config import MAX_OOD_SHARE
from ...rl_core.rollout.score_document import ScoreDocument

Row = dict[str, str]  # cells, by their headings

# The other columns hold numbers.
TEXT_COLUMNS = {"policy", "algo", "protocol", "dataset", "cached", "model", "against", "verdict"}
TEXT_COLUMNS |= {"best model", "what", "stage", "digest", "made from", "MLflow run"}
TEXT_COLUMNS |= {
    "setting",
    "value",
    "task",
    "stages",
    "why they ran",
    "id",
    "added",
    "source",
    "test",
}
TEXT_COLUMNS |= {"lower on"}
MAX_LISTED = 5
ASSUMPTION = (
    "An estimate assumes no unobserved confounding: that the logs hold everything that moved both "
    "the action and the reward. No log can show that."
)


def print_table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], numeric: Collection[str] = ()
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=any(headings))
    table.collapse_padding = True
    for heading in headings:
        table.add_column(Text(heading), justify="right" if heading in numeric else "left")
    for row in rows:
        table.add_row(*map(Text, row))
    # Never cut or folded to the terminal's width, so that a URI can be copied whole.
    Console(width=10_000).print(table)


def tabulate(rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    """Headings and cells, without the columns that are empty."""
    headings = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    return headings, [[row[name] for name in headings] for row in rows]


def print_rows(rows: Sequence[Row]) -> None:
    if rows:
        print_table(*tabulate(rows), numeric=rows[0].keys() - TEXT_COLUMNS)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: Iterable[str], separator: str = ", ") -> str:
    """Such as "a, b, c, d, e and 45 more"."""
    names = list(dict.fromkeys(names))
    if (more := len(names) - MAX_LISTED) < 2:
        return separator.join(names)
    return f"{separator.join(names[:MAX_LISTED])} and {more} more"


def percent(share: float | None, digits: int = 1) -> str:
    return "" if share is None else f"{share:.{digits}%}"


def span(interval: Sequence[float] | None) -> str:
    return " to ".join(map(number, interval or ()))


def score_words(score: ScoreDocument) -> str:
    """Such as "return 498.2 (495.1 to 501.3) over 100 episodes"."""
    interval = f" ({span(score['score_interval'])})" if score["score_interval"] else ""
    episodes = counted(score["episodes"], "episode")
    words = f"{score['score_name']} {number(score['mean_score'])}{interval} over {episodes}"
    if tasks := sorted(score.get("tasks", {}).items(), key=lambda task: task[1]):
        words += f"; by task, the worst first: {listed(f'{t} {number(v)}' for t, v in tasks)}"
    return words


def _estimate_span(estimate: Mapping[str, Any]) -> str:
    return "cannot tell" if estimate["low"] is None else span([estimate["low"], estimate["high"]])


def estimate_words(estimate: EstimateRecord) -> str:
    return (
        f"an estimate on the dataset '{estimate['dataset']}': return {number(estimate['value'])} "
        f"({_estimate_span(estimate)}) over {estimate['horizon']:,} steps, "
        f"where the logged return is {number(estimate['logged'])}"
    )


def estimate_notes(groups: Iterable[Any], ood: Iterable[tuple[str, float]]) -> list[str]:
    """What a reader must know before trusting estimates. `ood` is each policy's OOD share."""
    datasets = dict.fromkeys(f"'{g['dataset']}' over {g['horizon']:,} steps" for g in groups)
    notes = [
        f"No env was run: returns are estimated from the logs, on {' and on '.join(datasets)}.",
        "OOD is the share of a policy's steps that are out of the logs' distribution.",
        ASSUMPTION,
    ]
    if len(datasets) > 1:
        notes.append("Estimates on different datasets cannot be compared.")
    far = dict.fromkeys(name for name, share in ood if share > MAX_OOD_SHARE)
    return notes + [f"{name} has too many OOD steps to trust its estimate." for name in far]


def estimates_text(estimates: Sequence[tuple[str, EstimateRecord]]) -> str:
    """Policies' estimates and their notes, as one paragraph for MLflow."""
    ood = [(name, estimate["straying"]) for name, estimate in estimates]
    figures = [
        f"{name} has {estimate_words(estimate)}, with {estimate['straying']:.0%} OOD."
        for name, estimate in estimates[: 2 * MAX_LISTED]
    ]
    return " ".join([*figures, *estimate_notes((estimate for _, estimate in estimates), ood)])


def score_cells(score: Mapping[str, Any]) -> Row:
    """Of one evaluation, or of a comparison's entry."""
    cells = {
        score["score_name"]: number(score["mean_score"]),
        "95% interval": span(score["score_interval"]),
        "IQM": number(score.get("iqm")),
        "IQM interval": span(score.get("iqm_interval")),
        "normalised": number(score.get("normalized_score")),
    }
    cells.setdefault("return", number(score["mean_return"]))
    cells.setdefault("success", percent(score["success_rate"]))
    return cells


def estimate_cells(estimate: Mapping[str, Any]) -> Row:
    """Of one estimate, or of a comparison's entry."""
    return {
        "estimated return": number(estimate["value"]),
        "95% interval": _estimate_span(estimate),
        "logged return": number(estimate.get("logged")),
        "OOD": percent(estimate["straying"], 0),
    }


def held_out_cells(student: StageEntry) -> Row:
    metrics = student["metrics"] if student.get("imitates") else {}

    def cell(name: str, form: str) -> str:
        return "" if metrics.get(name) is None else format(metrics[name], form)

    return {
        "held-out loss": cell("held_out_loss", ".4g"),
        "accuracy": cell("held_out_accuracy", ".1%"),
        "action error": cell("held_out_action_error", ".4g"),
    }


def held_out_notes(stages: Iterable[StageEntry]) -> list[str]:
    """Why some students have no held-out figures."""
    return [
        f"{name} aims to do better than the demos, so how closely it copies them is no measure "
        "of it, and is left out."
        for name in dict.fromkeys(s["name"] for s in stages if s.get("imitates") is False)
    ]


def print_export(result: dict[str, Any]) -> None:
    print(result["path"])
    rows = [
        [side, port["name"], port["dtype"], f"[{', '.join(map(str, port['shape']))}]"]
        for side in ("input", "output")
        for port in result[f"{side}s"]
    ]
    print_table([""] * 4, rows)


def print_plan(plan: dict[str, Any]) -> None:
    rows = [
        [
            s["name"],
            str(s["seed"]),
            "cached" if s["cached"] else "will run",
            s["device"] + (f", {s['world_size']} ranks" if s["world_size"] > 1 else ""),
            "; ".join(s["reasons"]),
        ]
        for s in plan["stages"]
    ]
    print_table(["stage", "seed", "status", "on", "why"], rows, numeric=("seed",))
    for warning in plan.get("warnings", ()):
        print(f"\nWarning: {warning}")
