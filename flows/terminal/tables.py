"""Results as tables on standard output. Every cell is plain text, whatever the user typed."""

from collections.abc import Collection, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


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


def number(value: float | None) -> str:
    return "" if value is None else f"{value:z.1f}" if abs(value) >= 10 else f"{value:z.2f}"


def score_rows(result: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """A run's scores; or with no env to play in, how its students did on held-out episodes."""
    stages = {(stage["name"], stage["seed"]): stage for stage in result["stages"]}
    rows = [_score_row(score, stages) for score in result["scores"]] or [
        _held_out_row(stage) for stage in result["stages"] if stage["kind"] == "student"
    ]
    headings = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    for name in ("seed", "protocol"):
        if name in headings and len({row[name] for row in rows}) == 1:
            headings.remove(name)
    return headings, [[row[name] for name in headings] for row in rows]


def _score_row(score: dict[str, Any], stages: dict[tuple[str, int], Any]) -> dict[str, str]:
    """A policy's time is that of its training and its default evaluation."""
    policy, seed, protocol = score["policy"], score["seed"], score["protocol"]
    names = [policy, f"evaluate:{policy}"]
    names = names if protocol == "default" else [f"evaluate:{policy}:{protocol}"]
    asked = f" (for {score['target_return']:.4g})" if "target_return" in score else ""
    return {
        "policy": policy + asked,
        "seed": str(seed),
        "protocol": protocol,
        "return": number(score["mean_return"]),
        "95% interval": " to ".join(map(number, score["interval"] or ())),
        "success": "" if score["success_rate"] is None else f"{score['success_rate']:.1%}",
        **_cost([stages[name, seed] for name in names if (name, seed) in stages]),
        "model": score["model_uri"] or "",
    }


def _held_out_row(stage: dict[str, Any]) -> dict[str, str]:
    def held_out(name: str, form: str) -> str:
        value = stage["metrics"].get(f"held_out_{name}")
        return "" if value is None else format(value, form)

    return {
        "policy": stage["name"],
        "seed": str(stage["seed"]),
        "held-out loss": held_out("loss", ".4g"),
        "accuracy": held_out("accuracy", ".1%"),
        "action error": held_out("action_error", ".4g"),
        **_cost([stage]),
        "model": stage.get("model_uri") or "",
    }


def _cost(stages: list[dict[str, Any]]) -> dict[str, str]:
    if not stages:
        return {"time": "", "cached": ""}
    cached = [stage["cached"] for stage in stages]
    return {
        "time": f"{sum(stage['seconds'] for stage in stages):.1f} s",
        "cached": "yes" if all(cached) else "model" if cached[0] else "no",
    }


def print_scores(result: dict[str, Any]) -> None:
    headings, rows = score_rows(result)
    if rows:
        text = ("policy", "protocol", "cached", "model")
        print_table(headings, rows, numeric=[name for name in headings if name not in text])
    for decision in result.get("promotions", ()):
        print()
        print_promotion(decision)


def print_promotion(decision: dict[str, Any]) -> None:
    candidate, previous = decision["candidate"], decision["previous"]
    if decision["promoted"]:
        print(f"{candidate} is now the champion{f', in place of {previous}' if previous else ''}.")
    elif previous != candidate:
        print(f"{candidate} is not promoted{f' over {previous}' if previous else ''}.")
    else:
        print(f"{candidate} is the champion already.")
        return
    print(decision["reason"])


def print_rollback(result: dict[str, Any]) -> None:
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
            "; ".join(s["reasons"]),
        ]
        for s in plan["stages"]
    ]
    print_table(["stage", "seed", "status", "why"], rows, numeric=("seed",))
