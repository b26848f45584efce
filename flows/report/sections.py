"""What goes into an experiment's report."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from importlib.metadata import version
from typing import Any

import numpy as np

from ...artifacts.datasets.reader import Dataset
from ...artifacts.store.journal import JournalReader
from ...artifacts.store.results import StoredVariant, input_words, reference_scores
from ...artifacts.store.trials import read_trials, trials_of_models
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.text import as_params
from ...rl_core.base.comparison import normalized
from ...rl_core.base.errors import DemoflowError
from ...tasks.runtime import Listener
from ..compare import comparison_tables
from ..compare.entries import experiment_entries, model_names, titled
from ..compare.promotion import champions
from ..compare.ranking import compare
from ..terminal.description import Table
from ..terminal.monitor import ListeningMonitor, like_a_stage
from ..terminal.run_description import override_notes, score_rows
from ..terminal.scored_tasks import scored_tasks
from ..terminal.tables import counted, held_out_cells, held_out_notes, number
from . import charts
from .episodes import best_and_worst, target_and_achieved
from .film_process import FilmProcess
from .held_out import predictions
from .page import Figure, Part, render
from .stages import GONE, StoredStage, stages_by_name

# By kind of stage. An expert's loss says little about its score.
CURVES = {"expert": ["validation_score"], "student": ["validation_score", "loss", "held_out_loss"]}
MAX_OPEN_ROWS = 20


def report_page(
    name: str,
    variants: Sequence[StoredVariant],
    workspace: Workspace,
    episodes: int,  # for each of a DT's targets; with 0, no policy is run
    trust: bool,
    listener: Listener,
) -> str:
    groups = stages_by_name(variants, workspace).values()
    stages, best = [made for group in groups for made in group], [group[0] for group in groups]
    intact = [made for made in stages if made.intact_output]
    gone = [GONE.format(made.caption) for made in stages if not made.intact_output]
    predicted, targets, films = _run_policies(best if episodes else [], episodes, trust, listener)
    overrides = variants[0].get("invocation", {}).get("overrides", [])
    sections = {
        "Scores": [*override_notes(overrides), *_scores(variants, stages, workspace), *gone],
        "Champions": _champions(variants, workspace),
        "Learning curves": list(_learning_curves(intact)),
        "Datasets": _notes_first(_datasets(intact)),
        "Predicted and demonstrated actions": _notes_first(predicted),
        "Target and achieved returns": targets,
        "Best and worst episodes": _notes_first(films),
        "Lineage": [_lineage(stages), _settings(variants)],
    }
    seeds = sorted({record["seed"] for variant in variants for record in variant["seeds"]})
    subtitle = (
        f"Seeds: {', '.join(map(str, seeds))} · {counted(len(variants), 'variant')} · "
        f"written {datetime.now():%Y-%m-%d %H:%M} by demoflow {version('demoflow')}"
    )
    return render(name, subtitle, sections)


def _run_policies(
    stages: Sequence[StoredStage], episodes: int, trust: bool, listener: Listener
) -> tuple[list[Part], list[Part], list[Part]]:
    """On held-out episodes, for several targets, and filmed."""
    predicted, targets, filmed = [], [], []
    with closing(FilmProcess()) as films:
        for made in stages:
            if made.stage["kind"] == "student":
                with _running(made, predicted, listener):
                    predicted += predictions(made, trust)
            if made.score:
                with (
                    _running(made, filmed, listener) as monitor,
                    scored_tasks(made.output.path, made.workspace, trust) as tasks,
                ):
                    filmed += best_and_worst(made, tasks, trust, films, monitor)
                    targets += target_and_achieved(made, tasks, trust, episodes, monitor)
    return predicted, targets, filmed


@contextmanager
def _running(
    made: StoredStage, parts: list[Part], listener: Listener
) -> Iterator[ListeningMonitor]:
    """A failure becomes a note among the `parts`."""
    monitor = ListeningMonitor(listener, f"report:{made.stage['name']}")
    try:
        with like_a_stage(made.title, monitor):
            yield monitor
        monitor.end()
    except DemoflowError as error:
        monitor.end("failed")
        parts.append(note := f"{made.title} could not be run. {error}")
        listener.warning(note)


def _notes_first(parts: Iterable[Part]) -> list[Part]:
    """Each note once, and none among the figures, which lie side by side."""
    parts = list(parts)
    notes = dict.fromkeys(part for part in parts if isinstance(part, str))
    return [*notes, *(part for part in parts if not isinstance(part, str))]


def _scores(
    variants: Sequence[StoredVariant], stages: Sequence[StoredStage], workspace: Workspace
) -> Iterator[Part]:
    trials = trials_of_models(model_names(variants), read_trials(workspace))
    comparison = compare(experiment_entries(variants), workspace, trials)
    for entries, (heading, *tables) in comparison_tables.rankings(comparison):
        caption = "Means with their 95% intervals. A grey mark is one seed."
        plot = Figure(charts.means(entries, False), caption, "wide", charts.means(entries, True))
        yield from [heading, plot, *tables]
    yield from comparison_tables.closing_blocks(comparison)
    if len(variants) == 1 and (rows := score_rows(_as_run(variants[0]))):
        yield Table.of(rows, folded_under="Each seed, as `run` prints it")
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


def _champions(variants: Sequence[StoredVariant], workspace: Workspace) -> list[Part]:
    try:
        found = champions(model_names(variants), workspace)
    except DemoflowError as error:
        return [f"The champions are not known. {error}"]
    return [f"{uri} is the champion. {why}" for uri, why in found.items()]


def _learning_curves(stages: Sequence[StoredStage]) -> Iterator[Part]:
    """A figure for each policy and metric, with a colour for each of its best variants."""
    figures = defaultdict(lambda: defaultdict[str, list[charts.Curve]](list))
    for made in stages:
        name, kind = made.stage["name"], made.stage["kind"]
        points, _ = JournalReader(made.output.folder).read()
        curves = defaultdict(list)
        for point in points:
            curves[point.name].append((point.step, point.value))
        # Earlier releases logged no score where it was the return.
        curves.setdefault("validation_score", curves["validation_return"])
        for metric in filter(curves.get, CURVES.get(kind, ())):
            figures[name, kind, metric][made.title.removeprefix(name)[2:-1]].append(curves[metric])
    for (name, kind, metric), lines in figures.items():
        words = metric.replace("held_out", "held-out").replace("_", " ")
        caption = f"{name}: {words}, a line for each seed."
        if len(lines) > len(charts.COLOURS):
            caption += f" {len(charts.COLOURS)} of its {len(lines)} variants are shown."
        unit = "env steps" if kind == "expert" else "updates"
        yield Figure(charts.curves(lines, unit, words), caption)


def _datasets(stages: Sequence[StoredStage]) -> Iterator[Part]:
    by_title: dict[str, list[Dataset]] = defaultdict(list)  # each seed's
    for made in stages:
        if made.stage["kind"] == "demos":
            by_title[made.title].append(made.dataset())
    for title, seeds in by_title.items():
        if not all(dataset.has_rewards for dataset in seeds):
            yield f"The dataset '{title}' has no rewards."
            continue
        returns = np.concatenate([dataset.returns() for dataset in seeds])  # type: ignore
        caption = (
            f"{title}: {len(returns):,} episodes of {counted(len(seeds), 'seed')}, with returns "
            f"from {number(returns.min())} to {number(returns.max())}, and a mean of "
            f"{number(returns.mean())}."
        )
        yield Figure(charts.histogram(returns), caption)


def _lineage(stages: Sequence[StoredStage]) -> Table:
    rows = [
        {
            "stage": made.title,
            "seed": str(made.record["seed"]),
            "algo": made.stage["algo"] or "",
            "digest": made.stage["digest"][:8],
            "made from": ", ".join(map(input_words, made.stage["made_from"])),
            "model": made.stage["model_uri"] or "",
            "MLflow run": made.stage["mlflow_run_id"] or "",
        }
        for made in sorted(stages, key=lambda made: made.record["seed"])
    ]
    return Table.of(rows, f"{len(rows)} stages" if len(rows) > MAX_OPEN_ROWS else "")


def _settings(variants: Sequence[StoredVariant]) -> Table:
    values = defaultdict(list)
    for variant in variants:
        for name, value in as_params(variant["settings"]).items():
            if name != "seeds" and value not in values[name]:
                values[name].append(value)
    rows = [{"setting": k, "value": " | ".join(v)} for k, v in values.items() if v != ["null"]]
    return Table.of(rows, folded_under="Settings")
