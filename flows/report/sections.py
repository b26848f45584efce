"""What goes into an experiment's report."""

import tempfile
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np

from ...artifacts.datasets.reader import Dataset
from ...artifacts.loading import stored_env
from ...artifacts.store.journal import JournalReader
from ...artifacts.store.outputs import Output
from ...artifacts.store.results import StoredVariant
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.mlflow_adapter import upload
from ...artifacts.tracking.mlflow_client import readable_errors
from ...artifacts.tracking.registry import open_registry
from ...artifacts.tracking.text import as_params
from ...rl_core.base.errors import DamagedError, DemoflowError, InputError
from ...rl_core.base.schema import Part as SchemaPart
from ...tasks.runtime import Listener
from ..compare import comparison_tables
from ..compare.entries import experiment_entries, titled
from ..compare.ranking import compare
from ..terminal.monitor import ListeningMonitor, like_a_stage
from ..terminal.scored_env import scored_env
from ..terminal.tables import counted, held_out_cells, held_out_notes, number
from . import charts
from .episodes import best_and_worst, target_and_achieved
from .film_process import FilmProcess
from .held_out import predictions
from .page import Code, Figure, Part, Table, render
from .stages import StoredStage, stages_by_name

# By kind of stage. An expert's loss says little about its score.
CURVES = {
    "expert": {"validation_score": "validation score"},
    "student": {
        "validation_score": "validation score",
        "loss": "loss",
        "held_out_loss": "held-out loss",
    },
}
MAX_VARIANTS = len(charts.COLOURS)  # of one stage, in its figures
MAX_OPEN_ROWS = 20


@dataclass(frozen=True)
class Report:
    name: str
    variants: list[StoredVariant]
    workspace: Workspace
    episodes: int  # for each of a DT's targets; with 0, no policy is run
    trust: bool
    listener: Listener

    def page(self) -> str:
        with FilmProcess() as films:
            predicted, targets, episodes = self._run_policies(films)
        sections = {
            "Scores": list(self._scores()),
            "Learning curves": _notes_first(self._curves()),
            "Datasets": _notes_first(self._datasets()),
            "Predicted and demonstrated actions": _notes_first(predicted),
            "Target and achieved returns": targets,
            "Best and worst episodes": _notes_first(episodes),
            "Lineage": [self._graph(), *self._lineage()],
        }
        seeds = sorted({record["seed"] for v in self.variants for record in v["seeds"]})
        about = [f"{'Seeds' if len(seeds) > 1 else 'Seed'} {', '.join(map(str, seeds))}"]
        if len(self.variants) > 1:
            about.append(f"{len(self.variants)} variants")
        about.append(f"written {datetime.now():%Y-%m-%d %H:%M} by demoflow {version('demoflow')}")
        return render(name=self.name, subtitle=" · ".join(about), sections=sections)

    def log(self, page: str) -> str | None:
        """To the experiment's latest run, or to the first variant's. Returns that run's id."""
        run_id = self.variants[0]["mlflow_run_id"]
        try:
            if run_id is None:
                raise InputError("MLflow was out of reach during the experiment's last run.")
            with readable_errors(self.workspace), tempfile.TemporaryDirectory() as scratch:
                client = open_registry(self.workspace)
                (Path(scratch) / "report.html").write_text(page, encoding="utf-8")
                upload(client, Path(scratch), str(client.get_run(run_id).info.artifact_uri))
        except (DemoflowError, OSError) as error:
            self.listener.warning(f"The report is written, but not logged to MLflow. {error}")
            return None
        return run_id

    def _scores(self) -> Iterator[Part]:
        comparison = compare(experiment_entries(self.variants), self.workspace)
        for ranking in comparison_tables.rankings(comparison):
            yield ranking.heading
            wide, narrow = (charts.means(ranking.means, ranking.measure, n) for n in (False, True))
            caption = "Means with their 95% intervals. A grey mark is one seed."
            yield Figure(wide, caption, "wide", narrow)
            yield from (Table.of(rows) for rows in ranking.tables if rows)
        yield from comparison_tables.notes(comparison)
        for words, commands in comparison_tables.advice(comparison):
            yield from [words, *map(Code, commands)]
        if not comparison["groups"]:
            yield from self._held_out_figures()
        for variant in self.variants:
            for record in variant["seeds"]:
                for stage in record["failed"]:
                    yield f"Failed: {titled(variant, stage, stage)}, seed {record['seed']}."

    def _held_out_figures(self) -> Iterator[Part]:
        students = self._of_kind("student")
        if imitators := [made for made in students if made.stage.get("imitates")]:
            yield (
                "No policy was scored in an env. These figures say how closely each copies the "
                "held-out episodes."
            )
            yield Table.of([{"policy": m.caption} | held_out_cells(m.stage) for m in imitators])
        yield from held_out_notes(made.stage for made in students)

    def _curves(self) -> Iterator[Part]:
        for name, members in self._stages.items():
            kind, shown = members[0].stage["kind"], _first_variants(members)
            if len(shown) < len(members):
                yield f"{name}: {MAX_VARIANTS} of its variants are shown."
            lines = defaultdict(lambda: defaultdict[str, list[charts.Curve]](list))
            for made in shown if kind in CURVES else ():
                try:
                    for metric, curve in _curves_of(made.output).items():
                        lines[metric][made.title.removeprefix(name)[2:-1]].append(curve)
                except DamagedError as error:
                    yield str(error)
            for metric, words in CURVES.get(kind, {}).items():
                if metric in lines:
                    unit = "env steps" if kind == "expert" else "updates"
                    uri = charts.curves(lines[metric], unit, words)
                    yield Figure(uri, f"{name}: {words}, a line for each seed.")

    def _datasets(self) -> Iterator[Part]:
        seeds: dict[str, list[Dataset]] = defaultdict(list)
        for members in self._stages.values():
            for made in _first_variants(members) if members[0].stage["kind"] == "demos" else ():
                try:
                    dataset = made.dataset()
                    seeds[made.title].append(dataset)
                except DamagedError as error:
                    yield str(error)
        if seeds:
            yield Table.of([_dataset_row(title, datasets) for title, datasets in seeds.items()])
        for title, datasets in seeds.items():
            if not all(dataset.has_rewards for dataset in datasets):
                yield f"The dataset '{title}' has no rewards."
                continue
            returns = np.concatenate([dataset.returns() for dataset in datasets])  # type: ignore
            caption = (
                f"{title}: {len(returns):,} episodes of {counted(len(datasets), 'seed')}, with "
                f"returns from {number(returns.min())} to {number(returns.max())}, and a mean of "
                f"{number(returns.mean())}."
            )
            yield Figure(charts.histogram(returns), caption)

    def _run_policies(self, films: FilmProcess) -> tuple[list[Part], list[Part], list[Part]]:
        """Each one's best seed: on held-out episodes, for several targets, and filmed."""
        predicted, targets, episodes = list[Part](), list[Part](), list[Part]()
        for made, *_ in self._stages.values() if self.episodes else ():
            if made.stage["kind"] == "student":
                with self._running(made, predicted):
                    predicted += predictions(made, self.trust)
            if made.score:
                with self._running(made, episodes) as monitor:
                    stored = stored_env(made.output.path, self.workspace, self.trust)
                    assert stored
                    with scored_env(made.output.path, stored, self.workspace) as env:
                        episodes += best_and_worst(made, env, self.trust, films, monitor)
                        targets += target_and_achieved(
                            made, env, self.trust, self.episodes, monitor
                        )
        return predicted, targets, episodes

    @contextmanager
    def _running(self, made: StoredStage, parts: list[Part]) -> Iterator[ListeningMonitor]:
        """A failure becomes a note among the `parts`."""
        monitor = ListeningMonitor(self.listener, f"report:{made.stage['name']}")
        try:
            with like_a_stage(made.title, monitor):
                yield monitor
            monitor.end()
        except DemoflowError as error:
            monitor.end("failed")
            parts.append(note := f"{made.title} could not be run. {error}")
            self.listener.warning(note)

    def _graph(self) -> Part:
        """Who learned from what."""
        edges, order = {}, []
        for name, (made, *_) in self._stages.items():
            for edge in made.stage["made_from"]:
                label = "init" if edge["role"] == "init" else "acts"
                edges[edge["name"], name] = f"{edge['share']:.0%}" if "share" in edge else label
                order.append(edge["name"])
            order.append(name)
        if not edges:
            return "No stage was made from another."
        caption = "Who learned from what. A percentage is a dataset's share of each batch."
        return Figure(charts.graph(edges, list(dict.fromkeys(order))), caption, "wide")

    def _lineage(self) -> Iterator[Part]:
        rows = []
        everything = self._of_kind("expert", "demos", "student")
        for made in sorted(everything, key=lambda made: made.record["seed"]):
            stage = made.stage
            sources = ", ".join(f"{e['name']} {e['digest'][:8]}" for e in stage["made_from"])
            cells = [made.title, made.record["seed"], stage["algo"], stage["digest"][:8], sources]
            cells += [stage["model_uri"], stage["mlflow_run_id"]]
            rows.append(["" if cell is None else str(cell) for cell in cells])
        headings = ["stage", "seed", "algo", "digest", "made from", "model", "MLflow run"]
        yield Table(headings, rows, (), f"{len(rows)} stages" if len(rows) > MAX_OPEN_ROWS else "")
        settings = [as_params(variant["settings"]) for variant in self.variants]
        rows = [
            [name, " | ".join(dict.fromkeys(one[name] for one in settings if name in one))]
            for name in {name: None for one in settings for name in one}
        ]
        rows = [row for row in rows if row[1] != "null" and row[0] != "seeds"]
        yield Table(["setting", "value"], rows, folded_under="Settings")

    @cached_property
    def _stages(self) -> dict[str, list[StoredStage]]:
        return stages_by_name(self.variants, self.workspace)

    def _of_kind(self, *kinds: str) -> list[StoredStage]:
        return [m for members in self._stages.values() for m in members if m.stage["kind"] in kinds]


def _curves_of(output: Output) -> dict[str, charts.Curve]:
    curves = defaultdict(lambda: ([], []))
    for point in JournalReader(output.folder).read()[0]:
        curves[point.name][0].append(point.step)
        curves[point.name][1].append(point.value)
    if "validation_return" in curves:  # earlier releases logged no score where it was the return
        curves.setdefault("validation_score", curves["validation_return"])
    return dict(curves)


def _dataset_row(title: str, seeds: list[Dataset]) -> dict[str, str]:
    schema = seeds[0].schema
    return {
        "dataset": title,
        "episodes": f"{sum(map(len, seeds)):,}",
        "steps": f"{sum(dataset.lengths.sum() for dataset in seeds):,}",
        "Hz": number(schema.rate),
        "robot": schema.robot or "",
        "observations": _names(schema.observations),
        "actions": _names(schema.actions),
    }


def _names(parts: Sequence[SchemaPart]) -> str:
    names = (n for p in parts for n in p.names or [f"{p.name} {p.shape}" if p.shape else p.name])
    return textwrap.shorten(", ".join(names), 200)


def _first_variants(members: list[StoredStage]) -> list[StoredStage]:
    """As many as can be told apart in a figure."""
    titles = list(dict.fromkeys(made.title for made in members))[:MAX_VARIANTS]
    return [made for made in members if made.title in titles]


def _notes_first(parts: Iterable[Part]) -> list[Part]:
    """Each note once, and none among the figures, which lie side by side."""
    parts = list(parts)
    notes = dict.fromkeys(part for part in parts if isinstance(part, str))
    return [*notes, *(part for part in parts if not isinstance(part, str))]
