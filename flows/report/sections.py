"""What goes into an experiment's report."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from importlib.metadata import version

import numpy as np

from ...artifacts.datasets.reader import Dataset
from ...artifacts.store.journal import JournalReader
from ...artifacts.store.results import StoredVariant, input_words
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.text import as_params
from ...rl_core.base.errors import DemoflowError
from ...tasks.runtime import Listener
from ..terminal.description import Table
from ..terminal.monitor import ListeningMonitor, like_a_stage
from ..terminal.scored_tasks import scored_tasks
from ..terminal.tables import counted, number
from . import charts
from .episodes import best_and_worst, target_and_achieved
from .film_process import FilmProcess
from .held_out import predictions
from .page import Figure, Part, render
from .scores import champion_notes, score_parts
from .stages import GONE, StoredStage, stages_by_name

# By kind of stage. An expert's loss says little about its score.
CURVES = {
    "expert": ["validation_score"],
    "student": ["validation_score", "loss", "held_out_loss"],
    "finetune": ["training_success", "training_return"],
}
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
    sections = {
        "Scores": [*score_parts(variants, stages, workspace), *gone],
        "Champions": champion_notes(variants, workspace),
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


def _learning_curves(stages: Sequence[StoredStage]) -> Iterator[Part]:
    """A figure for each policy and metric, with a colour for each of its best variants."""
    figures = defaultdict(lambda: defaultdict[str, list[charts.Curve]](list))
    for made in stages:
        name, kind = made.stage["name"], made.stage["kind"]
        kind = "finetune" if made.stage["algo"] == "finetune" else kind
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
        unit = "updates" if kind == "student" else "env steps"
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
