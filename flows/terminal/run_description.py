"""Describe a run, a tuning or an evaluation, from the document that `--json` prints."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from ...artifacts.store.results import PolicyEstimate
from ...rl_core.estimation.config import MAX_OOD_SHARE
from .description import Block, Command, Description, Heading, Links, Table
from .documents import RunDocument, ScoreResult, StageResult
from .promotion_description import champion_blocks, describe_promotion
from .tables import (
    Row,
    estimate_cells,
    estimate_notes,
    held_out_cells,
    held_out_notes,
    listed,
    number,
    score_cells,
)

Stages = dict[tuple[str, int], StageResult]  # by name and seed

BASELINES = ("expert", "random")
MAX_TASK_COLUMNS, MAX_TRIALS, MAX_REASONS, MAX_LINKS = 8, 10, 12, 12


def describe_run(result: RunDocument) -> Description:
    """Its errors are not among its blocks, as a command prints them on standard error."""
    promotions = [describe_promotion(decision) for decision in result.get("promotions", ())]
    blocks = list(score_blocks(result))
    for promotion in promotions:
        blocks += promotion.blocks
    crowned = [each["champion"] for each in result.get("promotions", ()) if each["promoted"]]
    blocks += champion_blocks(
        c for c in result.get("champions", ()) if c["model_uri"] not in crowned
    )
    blocks += stage_blocks(result["stages"], result.get("overrides", ()))
    headline = " ".join([_best_words(result), *(promotion.headline for promotion in promotions)])
    models = _ranked_models(result)
    best = next(iter(models), None)
    unscored = (stage["model_uri"] for stage in result["stages"] if stage["kind"] == "student")
    models = models or dict.fromkeys(filter(None, unscored), "")
    return Description(headline, [*blocks, *links(result["stages"])], models, best)


def describe_evaluation(score: ScoreResult) -> Description:
    run = describe_run({"name": "", "stages": [], "scores": [score], "mlflow_run_id": None})
    told = "; ".join(f'"{sentence}"' for sentence in score.get("instructions", ()))
    notes = [f"In place of its own instructions, it was told: {told}"] if told else []
    headline = " ".join([run.headline, *notes])
    return Description(headline, [*run.blocks, *notes], dict.fromkeys(run.models, ""))


def describe_tuning(result: Mapping[str, Any], command: str = "") -> Description:
    """`command` runs the experiment, before the best trial's overrides."""
    if not (best := result["best"]):
        return Description("No trial has a score.", [])
    scored = [trial for trial in result["trials"] if trial["score"] is not None]
    rows = [
        [str(trial["number"]), number(trial["score"]), *map(str, trial["params"].values())]
        for trial in sorted(scored, key=lambda trial: -trial["score"])[:MAX_TRIALS]
    ]
    headings = ["trial", f"{result['judged_by']} {result['score_name']}", *best["params"]]
    winner = f"The best of {len(scored)} scored trials is trial {best['number']}."
    then = "On the evaluation's episodes:"
    if result["judged_by"] == "estimated":
        then = "Its estimate was chosen as the highest, so is likely too high:"
    run = describe_run(result["run"])
    blocks = [Table(headings, rows, headings), f"{winner} {then}", *run.blocks]
    if command:
        blocks += ["To run it again:", Command(f"{command} {best['set']}")]
    return replace(run, headline=f"{winner} {run.headline}", blocks=blocks)


def score_blocks(result: RunDocument) -> Iterator[Block]:
    """The table of `score_rows`, what must be known to trust it, and the scores for each task."""
    if rows := score_rows(result):
        yield Table.of(rows)
    if estimates := result.get("estimates"):
        yield from estimate_notes(estimates, [(e["policy"], e["straying"]) for e in estimates])
    elif not result["scores"]:
        yield from held_out_notes(result["stages"])
    for protocol in dict.fromkeys(s["protocol"] for s in result["scores"] if s.get("tasks")):
        scores = [score for score in result["scores"] if score["protocol"] == protocol]
        seeds = defaultdict(list)
        for score in scores:
            seeds[score["policy"]].append(score.get("tasks", {}))
        columns = {policy: mean_by_task(tasks) for policy, tasks in seeds.items()}
        baselines = {name: columns.pop(name) for name in BASELINES if name in columns}
        measure = scores[0]["score_name"] + ("" if protocol == "default" else f" ({protocol})")
        yield from task_blocks(measure, columns, baselines)


def mean_by_task(seeds: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The worst first."""
    means = {task: fmean(seed[task] for seed in seeds) for task in seeds[0]}
    return dict(sorted(means.items(), key=lambda task: task[1]))


def task_blocks(
    measure: str,
    students: Mapping[str, Mapping[str, float]],  # each one's scores, by task
    baselines: Mapping[str, Mapping[str, float]],
) -> Iterator[Block]:
    """A row for each task, in the order of the first column."""
    columns = {**dict(list(students.items())[:MAX_TASK_COLUMNS]), **baselines}
    name, first = next(iter(columns.items()))
    tasks = sorted(first, key=lambda task: first[task])
    rows = [[task, *(number(scores[task]) for scores in columns.values())] for task in tasks]
    order = f"the worst for {name} first" if len(students) > 1 else "the worst first"
    each = f"each of {len(tasks)} tasks, {order}" if len(tasks) > 1 else "its task"
    yield Heading(f"Mean {measure} for {each}")
    yield Table(["task", *columns], rows, columns)
    if len(students) > MAX_TASK_COLUMNS:
        yield f"{MAX_TASK_COLUMNS} of {len(students)} policies are shown. The JSON has them all."


def override_notes(overrides: Sequence[str]) -> list[str]:
    return [f"Overrides: {'; '.join(overrides)}"] if overrides else []


def stage_blocks(stages: Sequence[StageResult], overrides: Sequence[str]) -> Iterator[Block]:
    """What was cached, and why the rest ran. Seeds and variants may share a stage."""
    ran = {stage["key"]: stage for stage in stages if not stage["cached"]}
    cached = {stage["key"]: stage for stage in stages if stage["key"] not in ran}
    if stages:
        yield Heading(f"Stages: {len(ran):,} ran, {len(cached):,} cached")
    yield from override_notes(overrides)
    if ran and cached:
        yield f"Cached: {_stage_names(cached.values())}"
    by_reason = defaultdict(list)
    for stage in ran.values():
        why = listed(stage.get("reasons", ()), "; ")  # as `plan` said it, before the run
        by_reason["first run" if why == "not run yet" else why].append(stage)
    rows = [{"stages": _stage_names(own), "why they ran": why} for why, own in by_reason.items()]
    if len(rest := list(by_reason.values())[MAX_REASONS:]) > 1:
        others = _stage_names(stage for own in rest for stage in own)
        rows[MAX_REASONS:] = [{"stages": others, "why they ran": "see `reasons` in the JSON"}]
    if rows:
        yield Table.of(rows)


def _stage_names(stages: Iterable[StageResult]) -> str:
    """The parts of one stage for many tasks are counted."""
    names = defaultdict(dict[str, None])
    for stage in stages:
        part = stage["name"].removesuffix(stage["task"]) if "task" in stage else stage["name"]
        names[part][stage["name"]] = None
    return listed(
        f"{part}… ({len(own)} tasks)" if len(own) > 1 else name
        for part, own in names.items()
        for name in own
    )


def links(stages: Sequence[StageResult]) -> list[Links]:
    seeds = len({stage["seed"] for stage in stages})
    datasets = {
        stage["name"] + (f" (seed {stage['seed']})" if seeds > 1 else ""): f"datasets:/{key}"
        for key, stage in {s["key"]: s for s in stages}.items()
        if stage["kind"] == "demos" and "task" not in stage
    }
    models = {uri: uri for stage in stages if (uri := stage["model_uri"])}
    return [Links("Datasets", datasets), Links("Models", dict(list(models.items())[:MAX_LINKS]))]


def _ranked(result: RunDocument) -> list[list[Any]]:
    """Each student's scores or estimates, one for each seed. The best come first."""
    scores = [score for score in result["scores"] if score["protocol"] == "default"]
    scores = [score for score in scores if score["policy"] not in BASELINES] or scores
    by_policy = defaultdict(list)
    for record in sorted(scores or result.get("estimates", []), key=_figure, reverse=True):
        by_policy[record["policy"]].append(record)
    return sorted(by_policy.values(), key=lambda seeds: -fmean(map(_figure, seeds)))


def _figure(record: Any) -> float:
    return record["mean_score"] if "mean_score" in record else record["value"]


def figure_words(seeds: Sequence[Any]) -> str:
    """The mean of these scores or estimates. An estimate is never shown bare."""
    figure = number(fmean(map(_figure, seeds)))
    if "score_name" in seeds[0]:
        return f"{seeds[0]['score_name']} {figure}"
    far = any(estimate["straying"] > MAX_OOD_SHARE for estimate in seeds)
    doubt = ", with too many OOD steps to trust it" if far else ""
    return f"return {figure} by an estimate from the logs{doubt}"


def _best_words(result: RunDocument) -> str:
    for seeds in _ranked(result):
        return f"{seeds[0]['policy']}: {figure_words(seeds)}."
    return "No policy was scored."


def _ranked_models(result: RunDocument) -> dict[str, str]:
    return {
        record["model_uri"]: record["policy"]
        + (f" (seed {record['seed']})" if len(seeds) > 1 else "")
        + f", {figure_words([record])}"
        for seeds in _ranked(result)
        for record in seeds
        if record["model_uri"]
    }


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


def _cost(stages: list[StageResult]) -> Row:
    if not stages or "cached" not in stages[0]:  # stored results do not say
        return {"time": "", "cached": ""}
    cached = [stage["cached"] for stage in stages]
    return {
        "time": f"{sum(stage['seconds'] for stage in stages):.1f} s",
        "cached": "yes" if all(cached) else "model" if cached[0] else "no",
    }
