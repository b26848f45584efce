"""The report's scores and champions, from the descriptions that the terminal prints."""

from collections.abc import Iterator, Sequence
from typing import Any

from ...artifacts.store.results import StoredVariant, reference_scores
from ...artifacts.store.trials import read_trials, trials_of_models
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.mlflow_client import readable_errors
from ...artifacts.tracking.registry import open_registry
from ...rl_core.base.comparison import normalized
from ...rl_core.base.errors import DemoflowError
from ..compare import comparison_tables
from ..compare.entries import experiment_entries, model_names, titled
from ..compare.promotion import champions
from ..compare.ranking import compare
from ..terminal.description import Table
from ..terminal.promotion_description import champion_blocks
from ..terminal.run_description import override_notes, score_rows
from ..terminal.tables import held_out_cells, held_out_notes
from . import charts
from .page import Figure, Part
from .stages import StoredStage


def score_parts(
    variants: Sequence[StoredVariant], stages: Sequence[StoredStage], workspace: Workspace
) -> Iterator[Part]:
    yield from override_notes(variants[0].get("invocation", {}).get("overrides", []))
    trials = trials_of_models(model_names(variants), read_trials(workspace))
    comparison = compare(experiment_entries(variants), workspace, trials)
    for entries, (heading, *tables) in comparison_tables.rankings(comparison):
        caption = "Means with their 95% intervals. A grey mark is one seed."
        plot = Figure(charts.means(entries, False), caption, "wide", charts.means(entries, True))
        yield from [heading, plot, *tables]
    yield from comparison_tables.closing_blocks(comparison)
    if len(variants) == 1 and (rows := score_rows(_as_run(variants[0]))):
        yield Table.of(rows, folded_under="Each seed's scores")
    if not comparison["groups"]:
        if imitators := [made for made in stages if made.stage.get("imitates")]:
            yield "No policy was scored in an env. This is how well each copies held-out episodes."
            yield Table.of([{"policy": m.caption} | held_out_cells(m.stage) for m in imitators])
        yield from held_out_notes(made.stage for made in stages)
    for variant in variants:
        for record in variant["seeds"]:
            for stage in record["failed"]:
                yield f"Failed: {titled(variant, stage, stage)}, seed {record['seed']}."


def _as_run(variant: StoredVariant) -> Any:
    seeds = variant["seeds"]
    return {
        "stages": [stage | {"seed": seed["seed"]} for seed in seeds for stage in seed["stages"]],
        "scores": [
            score
            | {
                "protocol": score["conditions"]["protocol"],
                "normalized_score": normalized(score["mean_score"], *reference_scores(score)),
            }
            for seed in seeds
            for score in seed["scores"]
        ],
        "estimates": [estimate for seed in seeds for estimate in seed["estimates"]],
    }


def champion_notes(variants: Sequence[StoredVariant], workspace: Workspace) -> list[Part]:
    try:
        with readable_errors(workspace):
            return list(champion_blocks(champions(open_registry(workspace), model_names(variants))))
    except DemoflowError as error:
        return [f"The champions are not known. {error}"]
