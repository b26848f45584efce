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
    return "" if value is None else f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def score_rows(result: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """A run's scores. A policy's time is that of its training and its evaluation."""
    stages = {(stage["name"], stage["seed"]): stage for stage in result["stages"]}
    rows = []
    for score in result["scores"]:
        policy, seed, success = score["policy"], score["seed"], score["success_rate"]
        own = [stages[n, seed] for n in (policy, f"evaluate:{policy}") if (n, seed) in stages]
        cached = [stage["cached"] for stage in own]
        asked = f" (for {score['target_return']:.4g})" if "target_return" in score else ""
        rows.append(
            {
                "policy": policy + asked,
                "seed": str(seed) if len({seed for _, seed in stages}) > 1 else "",
                "return": number(score["mean_return"]),
                "95% interval": " to ".join(map(number, score["interval"] or ())),
                "success": "" if success is None else f"{success:.1%}",
                "time": f"{sum(stage['seconds'] for stage in own):.1f} s" if own else "",
                "cached": ""
                if not own
                else "yes"
                if all(cached)
                else "model"
                if cached[0]
                else "no",
                "model": score["model_uri"] or "",
            }
        )
    headings = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    return headings, [[row[name] for name in headings] for row in rows]


def print_scores(result: dict[str, Any]) -> None:
    if result["scores"]:
        print_table(
            *score_rows(result), numeric=("seed", "return", "95% interval", "success", "time")
        )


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
