"""Results as tables on standard output. Every cell is plain text, whatever the user typed."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ...artifacts.store.results import EstimateRecord, PolicyEstimate, StageEntry
from ...rl_core.estimation.config import MAX_OOD_SHARE
from ...rl_core.rollout.score_document import ScoreDocument
from .documents import Decision, RunDocument, ScoreResult, StageResult

Row = dict[str, str]  # cells, by their headings
Stages = dict[tuple[str, int], StageResult]  # by name and seed

# The other columns hold numbers.
TEXT_COLUMNS = {"policy", "algo", "protocol", "dataset", "cached", "model", "against", "verdict"}
TEXT_COLUMNS |= {"best model", "what", "stage", "digest", "made from", "MLflow run"}
TEXT_COLUMNS |= {"setting", "value"}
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


def percent(share: float | None, digits: int = 1) -> str:
    return "" if share is None else f"{share:.{digits}%}"


def number(value: float | None) -> str:
    if value is None:
        return ""
    if (size := abs(value)) >= 1e9 or 1e-300 < size < 0.01:
        return f"{value:.4g}" if size > 1 else f"{value:.2g}"
    return f"{value:z.1f}" if size >= 10 else f"{value:z.2f}"


def span(interval: Sequence[float] | None) -> str:
    return " to ".join(map(number, interval or ()))


def score_words(score: ScoreDocument) -> str:
    """Such as "return 498.2 (495.1 to 501.3) over 100 episodes"."""
    interval = f" ({span(score['score_interval'])})" if score["score_interval"] else ""
    episodes = counted(score["episodes"], "episode")
    return f"{score['score_name']} {number(score['mean_score'])}{interval} over {episodes}"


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


def score_rows(result: RunDocument) -> list[Row]:
    """A run's scores; or with no env, its estimates, or else its figures on held-out episodes."""
    stages = {(stage["name"], stage["seed"]): stage for stage in result["stages"]}
    students = [stage for stage in result["stages"] if stage["kind"] == "student"]
    rows = [_score_row(score, stages) for score in result["scores"]]
    rows = rows or [_estimate_row(estimate, stages) for estimate in result.get("estimates", ())]
    rows = rows or [
        _policy_cells(stage["name"], stage["seed"], stages)
        | held_out_cells(stage)
        | _cost([stage])
        | {"model": stage["model_uri"] or ""}
        for stage in students
    ]
    same = [n for n in ("seed", "protocol", "dataset") if len({row.get(n) for row in rows}) < 2]
    if all(stage["algo"] == stage["name"] for stage in students):
        same.append("algo")
    return [{name: cell for name, cell in row.items() if name not in same} for row in rows]


def _policy_cells(policy: str, seed: int, stages: Stages) -> Row:
    algo = stages[policy, seed]["algo"] if (policy, seed) in stages else None
    return {"policy": policy, "algo": algo or "", "seed": str(seed)}


def _score_row(score: ScoreResult, stages: Stages) -> Row:
    """A policy's time is that of its training and its default evaluation."""
    policy, seed, protocol = score["policy"], score["seed"], score["protocol"]
    names = [policy, f"evaluate:{policy}"]
    names = names if protocol == "default" else [f"evaluate:{policy}:{protocol}"]
    row = _policy_cells(policy, seed, stages) | {"protocol": protocol} | score_cells(score)
    if not score.get("reference"):  # the baselines' own rows are beside it
        row["normalised"] = ""
    if "target_return" in score and not score.get("asks_for_the_best"):
        row["policy"] += f" (for {score['target_return']:.4g})"
    cost = _cost([stages[name, seed] for name in names if (name, seed) in stages])
    return row | cost | {"model": score["model_uri"] or ""}


def _estimate_row(estimate: PolicyEstimate, stages: Stages) -> Row:
    policy, seed = estimate["policy"], estimate["seed"]
    row = _policy_cells(policy, seed, stages) | {"dataset": estimate["dataset"]}
    cost = _cost([stages[policy, seed], stages[estimate["stage"], seed]])
    return row | estimate_cells(estimate) | cost | {"model": estimate["model_uri"] or ""}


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


def _cost(stages: list[StageResult]) -> Row:
    if not stages:
        return {"time": "", "cached": ""}
    cached = [stage["cached"] for stage in stages]
    return {
        "time": f"{sum(stage['seconds'] for stage in stages):.1f} s",
        "cached": "yes" if all(cached) else "model" if cached[0] else "no",
    }


def print_scores(result: RunDocument) -> None:
    print_rows(score_rows(result))
    if estimates := result.get("estimates"):
        ood = [(estimate["policy"], estimate["straying"]) for estimate in estimates]
        print("", *estimate_notes(estimates, ood), sep="\n")
    elif not result["scores"] and (notes := held_out_notes(result["stages"])):
        print("", *notes, sep="\n")
    for decision in result.get("promotions", ()):
        print()
        print_promotion(decision)


def print_promotion(decision: Decision) -> None:
    candidate, previous = decision["candidate"], decision["previous"]
    if decision["promoted"]:
        print(f"{candidate} is now the champion{f', in place of {previous}' if previous else ''}.")
    elif decision["challenger"]:
        print(f"{candidate} is now the challenger. {previous} stays the champion.")
    elif previous != candidate:
        print(f"{candidate} is not promoted{f' over {previous}' if previous else ''}.")
    else:
        print(f"{candidate} is the champion already.")
        return
    print(decision["reason"])


def print_rollback(result: Mapping[str, str | None]) -> None:
    now = f"{result['champion']} is the champion again" if result["champion"] else "There is none"
    print(f"{result['previous']} is no longer the champion. {now}.")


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
