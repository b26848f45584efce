"""What goes into an experiment's report."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np

from ...artifacts.store.journal import JournalReader
from ...artifacts.store.results import StoredVariant
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.mlflow_adapter import upload
from ...artifacts.tracking.mlflow_client import readable_errors
from ...artifacts.tracking.registry import open_registry
from ...artifacts.tracking.text import as_params
from ...rl_core.base.errors import DemoflowError, InputError
from ...tasks.runtime import Listener
from ..compare import comparison_tables
from ..compare.entries import experiment_entries, titled
from ..compare.ranking import compare
from ..terminal.monitor import ListeningMonitor, like_a_stage
from ..terminal.tables import not_imitating, number
from . import charts as report_charts
from .episodes import player_of
from .film_process import FilmProcess
from .held_out import predictions
from .page import Code, Part, Picture, Section, Table, render
from .stages import StoredStage, stages_by_name

CURVES = {
    "validation_score": "validation score",
    "validation_return": "validation return",
    "loss": "loss",
    "held_out_loss": "held-out loss",
}
MAX_VARIANTS = len(report_charts.COLOURS)  # of one stage, in its pictures
MAX_OPEN_ROWS = 20


@dataclass(frozen=True)
class Report:
    name: str
    variants: list[StoredVariant]
    workspace: Workspace
    episodes: int  # for each of a DT's targets; with 0, nothing is played
    trust: bool
    listener: Listener

    def page(self) -> str:
        with FilmProcess() as films:
            asked, episodes = self._played(films)
        sections = [
            Section("Scores", list(self._scores())),
            Section("Learning curves", _notes_first(list(self._curves()))),
            Section("Returns in the demos", _notes_first(list(self._demos()))),
            Section("Predicted and demonstrated actions", _notes_first(self._predicted())),
            Section("Asked for and achieved", asked),
            Section("Best and worst episodes", _notes_first(episodes)),
            Section("Lineage", list(self._lineage())),
        ]
        seeds = sorted({record["seed"] for v in self.variants for record in v["seeds"]})
        about = [f"Seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"]
        about += [f"{len(self.variants)} variants"] * (len(self.variants) > 1)
        about += [f"written {datetime.now():%Y-%m-%d %H:%M} by demoflow {version('demoflow')}"]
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
        for group in comparison["groups"]:
            yield comparison_tables.heading(group, comparison["differences"])
            caption = "Means with their 95% intervals. Each grey mark is one seed."
            wide, narrow = (report_charts.scores(group["entries"], n) for n in (False, True))
            yield Picture(wide, caption, "wide", narrow)
            yield from _tables(
                [comparison_tables.score_table(group), comparison_tables.pair_table(group)]
            )
        for estimated in comparison["estimates"]:
            yield comparison_tables.estimate_heading(estimated)
            wide, narrow = (report_charts.estimates(estimated["entries"], n) for n in (False, True))
            yield Picture(wide, "Estimates with their 95% intervals.", "wide", narrow)
            yield from _tables(comparison_tables.estimate_tables(estimated))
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
            names = sorted({n for m in imitators for n in m.stage["metrics"] if "held_out_" in n})
            rows = [
                [m.title, m.stage["algo"] or "", str(m.record["seed"])]
                + [f"{m.stage['metrics'][n]:.4g}" if n in m.stage["metrics"] else "" for n in names]
                for m in imitators
            ]
            numeric = ["seed", *(n.removeprefix("held_out_").replace("_", " ") for n in names)]
            yield Table(["policy", "algo", *numeric], rows, numeric)
        yield from not_imitating(m.stage["name"] for m in students if not m.stage.get("imitates"))

    def _curves(self) -> Iterator[Part]:
        for name, members in self._stages.items():
            if (kind := members[0].stage["kind"]) == "demos":
                continue
            shown, some = _first_variants(members)
            lines = defaultdict(lambda: defaultdict[str, list[report_charts.Curve]](list))
            for made in shown:
                if (output := made.output()) is None:
                    yield made.gone
                    continue
                points, _ = JournalReader(output.folder).read()
                label = made.title.removeprefix(name)[2:-1]
                for metric in CURVES:
                    if curve := [point for point in points if point.name == metric]:
                        line = [point.step for point in curve], [point.value for point in curve]
                        lines[metric][label].append(line)
            # An expert's loss says little about how well it plays.
            for metric in ["validation_score", "validation_return"] if kind == "expert" else CURVES:
                if metric in lines:
                    unit = "env steps" if kind == "expert" else "updates"
                    uri = report_charts.curves(lines[metric], unit, CURVES[metric])
                    yield Picture(uri, f"{name}: {CURVES[metric]}, a line for each seed.{some}")

    def _demos(self) -> Iterator[Part]:
        pooled: dict[str, list[np.ndarray]] = defaultdict(list)
        shown, some = _first_variants(self._of_kind("demos"))
        yield from [some.strip()] if some else []
        for made in shown:
            if (returns := made.demo_returns()) is not None:
                pooled[made.title].append(returns)
            else:
                yield f"The {made.title} have no rewards." if made.output() else made.gone
        for title, seeds in pooled.items():
            returns = np.concatenate(seeds)
            over = f" of {len(seeds)} seeds" * (len(seeds) > 1)
            caption = (
                f"{title}: {len(returns):,} episodes{over}, "
                f"from {number(returns.min())} to {number(returns.max())}, "
                f"with a mean of {number(returns.mean())}."
            )
            yield Picture(report_charts.spread(returns), caption)

    def _played(self, films: FilmProcess) -> tuple[list[Part], list[Part]]:
        """Each policy's best model plays."""
        asked: list[Part] = []
        episodes: list[Part] = []
        for made, *_ in self._stages.values():
            if made.score and self.episodes:
                monitor = ListeningMonitor(self.listener, f"play:{made.stage['name']}")
                try:
                    with (
                        like_a_stage(made.title, monitor),
                        player_of(made, self.trust, monitor) as player,
                    ):
                        episodes += player.best_and_worst(films)
                        asked += player.asked_and_achieved(self.episodes)
                    monitor.end()
                except DemoflowError as error:
                    monitor.end("failed")
                    self.listener.warning(note := f"{made.title} could not play. {error}")
                    episodes.append(note)
        return asked, episodes

    def _predicted(self) -> list[Part]:
        parts: list[Part] = []
        for made, *_ in self._stages.values():
            if made.stage["kind"] == "student" and self.episodes:
                try:
                    with like_a_stage(made.title, ListeningMonitor(self.listener, made.title)):
                        parts += predictions(made, self.trust)
                except DemoflowError as error:
                    self.listener.warning(note := f"{made.title} could not predict. {error}")
                    parts.append(note)
        return parts

    def _lineage(self) -> Iterator[Part]:
        rows = []
        everything = self._of_kind("expert", "demos", "student")
        for made in sorted(everything, key=lambda made: made.record["seed"]):
            stage, digests = made.stage, {s["name"]: s["digest"] for s in made.record["stages"]}
            sources = ", ".join(f"{name} {digests[name][:8]}" for name in stage["inputs"])
            cells = [made.title, made.record["seed"], stage["algo"], stage["digest"][:8], sources]
            cells += [stage["model_uri"], stage["mlflow_run_id"]]
            rows.append(["" if cell is None else str(cell) for cell in cells])
        headings = ["stage", "seed", "algo", "digest", "made from", "model", "MLflow run"]
        yield Table(headings, rows, [], f"{len(rows)} stages" * (len(rows) > MAX_OPEN_ROWS))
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


def _tables(tables: list[comparison_tables.Table]) -> Iterator[Table]:
    for headings, rows in tables:
        if rows:
            yield Table(headings, rows, [n for n in headings if n not in comparison_tables.WORDS])


def _first_variants(members: list[StoredStage]) -> tuple[list[StoredStage], str]:
    """As many as can be told apart in a picture, and a sentence if that is not all."""
    titles = list(dict.fromkeys(made.title for made in members))
    note = f" {MAX_VARIANTS} of {len(titles)} variants are shown." * (len(titles) > MAX_VARIANTS)
    return [made for made in members if made.title in titles[:MAX_VARIANTS]], note


def _notes_first(parts: list[Part]) -> list[Part]:
    """Each note once, and none among the pictures, which lie side by side."""
    notes = dict.fromkeys(part for part in parts if isinstance(part, str))
    return [*notes, *(part for part in parts if not isinstance(part, str))]
