"""Results as tables on standard output. Every cell is plain text, whatever the user typed."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ...rl_core.estimation.config import MAX_STRAYING, Estimate
from ...rl_core.rollout.score_document import ScoreDocument
from .documents import Decision, EstimateSummary, Rollback, RunDocument, ScoreResult, StageResult

WORDS = ("policy", "algo", "protocol", "cached", "model")  # the other columns are numbers
ASSUMPTION = (
    "An estimate assumes that the logs hold everything that moved both the action and the reward, "
    "which no log can show."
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
    episodes = f"{score['episodes']:,} episode{'s' * (score['episodes'] != 1)}"
    return f"{score['score_name']} {number(score['mean_score'])}{interval} over {episodes}"


def estimate_span(estimate: Estimate | EstimateSummary) -> str:
    low, high = estimate["low"], estimate["high"]
    return "cannot tell" if low is None or high is None else span([low, high])


def estimate_words(estimate: Estimate) -> str:
    return (
        f"an estimate, not played: return {number(estimate['value'])} "
        f"({estimate_span(estimate)}) over {estimate['horizon']:,} steps, "
        f"where the logs earned {number(estimate['logged'])}"
    )


def about_estimates(horizon: int, strayings: Iterable[tuple[str, float]]) -> list[str]:
    """What a reader must know before trusting a table of them."""
    far = dict.fromkeys(name for name, straying in strayings if straying > MAX_STRAYING)
    return [
        f"Nothing was played: returns over {horizon:,} steps are estimated from the logs. "
        "Straying is the share of a policy's steps that are unlike any in the logs.",
        ASSUMPTION,
        *(f"{name} strays too far from the logs for its estimate to be trusted." for name in far),
    ]


def score_rows(result: RunDocument) -> tuple[list[str], list[list[str]]]:
    """A run's scores; or with no env, its estimates, or else its figures on held-out episodes."""
    stages = {(stage["name"], stage["seed"]): stage for stage in result["stages"]}
    students = [stage for stage in result["stages"] if stage["kind"] == "student"]
    rows = [_score_row(score, stages) for score in result["scores"]]
    rows = rows or _estimate_rows(result, stages)
    rows = rows or [_held_out_row(stage) for stage in students]
    headings = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    for name in ("seed", "protocol"):
        if name in headings and len({row[name] for row in rows}) == 1:
            headings.remove(name)
    if "algo" in headings and all(stage.get("algo") == stage["name"] for stage in students):
        headings.remove("algo")  # their names say it
    return headings, [[row[name] for name in headings] for row in rows]


def _score_row(score: ScoreResult, stages: dict[tuple[str, int], StageResult]) -> dict[str, str]:
    """A policy's time is that of its training and its default evaluation."""
    policy, seed, protocol = score["policy"], score["seed"], score["protocol"]
    names = [policy, f"evaluate:{policy}"]
    names = names if protocol == "default" else [f"evaluate:{policy}:{protocol}"]
    target = None if score.get("asks_for_the_best") else score.get("target_return")
    asked = "" if target is None else f" (for {target:.4g})"
    trained, success = stages.get((policy, seed)), score["success_rate"]
    row = {
        "policy": policy + asked,
        "algo": trained.get("algo", "") if trained else "",
        "seed": str(seed),
        "protocol": protocol,
        score["score_name"]: number(score["mean_score"]),
        "95% interval": span(score["score_interval"]),
        "normalised": number(score.get("normalized_score")) if score.get("reference") else "",
    }
    row.setdefault("return", number(score["mean_return"]))
    row.setdefault("success", "" if success is None else f"{success:.1%}")
    cost = _cost([stages[name, seed] for name in names if (name, seed) in stages])
    return row | cost | {"model": score["model_uri"] or ""}


def _estimate_rows(
    result: RunDocument, stages: dict[tuple[str, int], StageResult]
) -> list[dict[str, str]]:
    rows = []
    for estimate in result.get("estimates", ()):
        policy, seed = estimate["policy"], estimate["seed"]
        row = {
            "policy": policy,
            "algo": stages[policy, seed].get("algo", ""),
            "seed": str(seed),
            "estimated return": number(estimate["value"]),
            "95% interval": estimate_span(estimate),
            "the logs'": number(estimate["logged"]),
            "straying": f"{estimate['straying']:.0%}",
        }
        cost = _cost([stages[policy, seed], stages[f"estimate:{policy}", seed]])
        rows.append(row | cost | {"model": estimate["model_uri"] or ""})
    return rows


def _held_out_row(stage: StageResult) -> dict[str, str]:
    def held_out(name: str, form: str) -> str:
        value = stage["metrics"].get(f"held_out_{name}") if stage.get("imitates") else None
        return "" if value is None else format(value, form)

    return {
        "policy": stage["name"],
        "algo": stage.get("algo", ""),
        "seed": str(stage["seed"]),
        "held-out loss": held_out("loss", ".4g"),
        "accuracy": held_out("accuracy", ".1%"),
        "action error": held_out("action_error", ".4g"),
        **_cost([stage]),
        "model": stage.get("model_uri") or "",
    }


def not_imitating(names: Iterable[str]) -> list[str]:
    """Why these students have no held-out figures."""
    return [
        f"{name} aims to do better than the demos, so how closely it copies them is no measure "
        "of it, and is left out."
        for name in dict.fromkeys(names)
    ]


def _cost(stages: list[StageResult]) -> dict[str, str]:
    if not stages:
        return {"time": "", "cached": ""}
    cached = [stage["cached"] for stage in stages]
    return {
        "time": f"{sum(stage['seconds'] for stage in stages):.1f} s",
        "cached": "yes" if all(cached) else "model" if cached[0] else "no",
    }


def print_scores(result: RunDocument) -> None:
    headings, rows = score_rows(result)
    if rows:
        print_table(headings, rows, numeric=[name for name in headings if name not in WORDS])
    others = (stage["name"] for stage in result["stages"] if stage.get("imitates") is False)
    if estimates := result.get("estimates"):
        strayings = [(estimate["policy"], estimate["straying"]) for estimate in estimates]
        print("", *about_estimates(estimates[0]["horizon"], strayings), sep="\n")
    elif not result["scores"] and (notes := not_imitating(others)):
        print("", *notes, sep="\n")
    for decision in result.get("promotions", ()):
        print()
        print_promotion(decision)


def print_promotion(decision: Decision) -> None:
    candidate, previous = decision["candidate"], decision["previous"]
    if decision["promoted"]:
        print(f"{candidate} is now the champion{f', in place of {previous}' if previous else ''}.")
    elif decision.get("challenger"):
        print(f"{candidate} is now the challenger. {previous} stays the champion.")
    elif previous != candidate:
        print(f"{candidate} is not promoted{f' over {previous}' if previous else ''}.")
    else:
        print(f"{candidate} is the champion already.")
        return
    print(decision["reason"])


def print_rollback(result: Rollback) -> None:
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
