"""What goes into an experiment's report."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..artifacts.dataset import open_dataset
from ..artifacts.journal import JournalReader
from ..artifacts.loading import load_policy, stored_env
from ..artifacts.mlflow_client import plain_failures, upload
from ..artifacts.outputs import Output, Slot
from ..artifacts.registry import open_registry
from ..artifacts.tracking import as_params
from ..artifacts.workspace import Workspace
from ..rl_core.config import EnvConfig
from ..rl_core.env_pool import EnvPool
from ..rl_core.errors import DemoflowError, InputError
from ..rl_core.filming import film
from ..rl_core.rollouts import evaluate
from ..tasks.runtime import Listener
from . import comparison_tables, report_charts
from .compare import compare
from .entries import experiment_entries, titled
from .playing import as_in_a_run
from .report_page import Picture, Section, Table, render
from .tables import number

if TYPE_CHECKING:
    from ..rl_core.policy import Policy

CURVES = ("validation_return", "loss", "held_out_loss")
TARGETS = 6  # returns that a DT is asked for, across those of its demos
MOST_SHOWN = len(report_charts.COLOURS)  # of a stage's variants in a sweep
Part = str | Picture | Table


@dataclass(frozen=True)
class Made:
    """One stage's result, with the seed and the variant that it was made for."""

    stage: dict[str, Any]
    record: dict[str, Any]
    variant: dict[str, Any]

    @property
    def title(self) -> str:
        return titled(self.variant, self.stage["name"], self.stage["name"])

    @property
    def score(self) -> dict[str, Any] | None:
        wanted = f"evaluate:{self.stage['name']}"
        return next((s for s in self.record["scores"] if s["stage"] == wanted), None)

    @property
    def mean_return(self) -> float:
        return self.score["mean_return"] if self.score else -np.inf


@dataclass(frozen=True)
class Report:
    name: str
    variants: list[dict[str, Any]]
    workspace: Workspace
    episodes: int  # for each of a DT's targets; with 0, nothing is played
    trust: bool
    listener: Listener

    def page(self) -> str:
        sections = [
            Section("Scores", list(self._scores())),
            Section("Learning curves", list(self._curves())),
            Section("Returns in the demos", list(self._demos())),
        ]
        if self.episodes:
            with as_in_a_run():
                sections += self._played()
        sections.append(Section("Lineage", list(self._lineage())))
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
            with plain_failures(self.workspace), tempfile.TemporaryDirectory() as scratch:
                client = open_registry(self.workspace)
                (Path(scratch) / "report.html").write_text(page, encoding="utf-8")
                upload(client, Path(scratch), str(client.get_run(run_id).info.artifact_uri))
        except (DemoflowError, OSError) as error:
            self.listener.warning(f"The report is written, but not logged to MLflow. {error}")
            return None
        return run_id

    def _scores(self) -> Iterator[Part]:
        comparison = compare(experiment_entries(self.variants))
        for group in comparison["groups"]:
            yield comparison_tables.heading(group, comparison["differences"])
            caption = "Means with their 95% intervals. Each grey mark is one seed."
            yield Picture(report_charts.scores(group["entries"]), caption, wide=True)
            for make in (comparison_tables.score_table, comparison_tables.pair_table):
                headings, rows = make(group)
                if rows:
                    numeric = [name for name in headings if name not in comparison_tables.WORDS]
                    yield Table(headings, rows, numeric)
        yield from comparison_tables.notes(comparison)
        if not comparison["groups"] and (students := self._made("student")):
            yield "No policy was scored in an env. These figures are from held-out episodes."
            names = sorted({n for m in students for n in m.stage["metrics"] if "held_out_" in n})
            rows = [
                [m.title, str(m.record["seed"])]
                + [f"{m.stage['metrics'][n]:.4g}" if n in m.stage["metrics"] else "" for n in names]
                for m in students
            ]
            headings = [
                "seed",
                *(name.removeprefix("held_out_").replace("_", " ") for name in names),
            ]
            yield Table(["policy", *headings], rows, headings)
        for variant in self.variants:
            for record in variant["seeds"]:
                for stage in record["failed"]:
                    yield f"Failed: {titled(variant, stage, stage)}, seed {record['seed']}."

    def _curves(self) -> Iterator[Part]:
        for name, members in self._by_stage("expert", "student").items():
            titles = list(dict.fromkeys(made.title for made in members))
            lines: dict[str, dict[str, list[report_charts.Curve]]] = defaultdict(dict)
            for made in members:
                if made.title in titles[:MOST_SHOWN]:
                    if (output := self._output(made)) is None:
                        yield self._gone(made)
                        continue
                    points, _ = JournalReader(output.folder).read()
                    label = made.title.removeprefix(name).removeprefix(" (").removesuffix(")")
                    for metric in CURVES:
                        if curve := [(p.step, p.value) for p in points if p.name == metric]:
                            lines[metric].setdefault(label, []).append(
                                tuple(zip(*curve, strict=True))
                            )  # type: ignore[arg-type]
            expert = members[0].stage["kind"] == "expert"
            some = f" The best {MOST_SHOWN} of {len(titles)} variants." * (len(titles) > MOST_SHOWN)
            for metric in CURVES[:1] if expert else CURVES:
                if metric in lines:
                    words = metric.replace("held_out", "held-out").replace("_", " ")
                    uri = report_charts.curves(
                        lines[metric], "env steps" if expert else "updates", words
                    )
                    yield Picture(uri, f"{name}: {words}, a line for each seed.{some}")

    def _demos(self) -> Iterator[Part]:
        pooled: dict[str, list[np.ndarray]] = defaultdict(list)
        for made in self._made("demos"):
            if made.title not in pooled and len(pooled) == MOST_SHOWN:
                continue
            if (output := self._output(made)) is None:
                yield self._gone(made)
            elif (returns := open_dataset(output.path).returns()) is None:
                yield f"{made.title} has no rewards."
            else:
                pooled[made.title].append(returns)
        for title, seeds in pooled.items():
            returns = np.concatenate(seeds)
            over = f" of {len(seeds)} seeds" * (len(seeds) > 1)
            caption = (
                f"{title}: {len(returns):,} episodes{over}, "
                f"from {number(returns.min())} to {number(returns.max())}, "
                f"with a mean of {number(returns.mean())}."
            )
            yield Picture(report_charts.spread(returns), caption)

    def _played(self) -> list[Section]:
        """Each policy's best model plays."""
        asked, episodes = (
            Section("Asked for and achieved", []),
            Section("Best and worst episodes", []),
        )
        for made, *_ in self._by_stage("expert", "student").values():
            if (score := made.score) is None or (output := self._output(made)) is None:
                continue
            self.listener.started(task := f"play:{made.stage['name']}")
            try:
                env = stored_env(output.path, self.workspace, self.trust)
                acting = {k: v for k, v in made.stage["acting"].items() if k == "sample"}
                policy = load_policy(
                    output.path,
                    workspace=self.workspace.root,
                    trust=self.trust,
                    target_return=score.get("target_return"),
                    **acting,
                )
                assert env  # or there would be no score
                episodes.parts.extend(self._films(made, score, env, policy))
                if "target_return" in score:
                    asked.parts.extend(self._obedience(made, score, env, policy))
            except DemoflowError as error:
                self.listener.warning(note := f"{made.title} could not play: {error}")
                episodes.parts.append(note)
            self.listener.ended(task, "done")
        episodes.parts.sort(key=lambda part: not isinstance(part, str))
        episodes.parts[:] = dict.fromkeys(episodes.parts)
        return [asked, episodes]

    def _films(
        self, made: Made, score: dict[str, Any], env: EnvConfig, policy: "Policy"
    ) -> Iterator[Part]:
        returns = score["returns"]
        best, worst = int(np.argmax(returns)), int(np.argmin(returns))
        for word, index in {"best": best, "worst": worst}.items() if best != worst else [("", 0)]:
            seed = score["conditions"]["evaluation"]["seed"] + index
            made_film = film(env, policy, seed)
            caption = (
                f"{made.title}, seed {made.record['seed']}: "
                f"{f'its {word} episode' if word else 'every episode scored alike'}. "
                f"Return {number(sum(made_film.rewards))} in {len(made_film.rewards):,} steps, "
                f"from reset seed {seed}."
            )
            if made_film.frames:
                pace = made_film.stride / made_film.steps_per_second
                yield Picture(report_charts.animation(made_film.frames, pace), caption)
            else:
                yield f"The env cannot be drawn ({made_film.problem}), so rewards are shown."
                so_far = np.cumsum([0, *made_film.rewards]).tolist()
                line = {"": [(range(len(so_far)), so_far)]}
                yield Picture(report_charts.curves(line, "step", "return so far"), caption)

    def _obedience(
        self, made: Made, score: dict[str, Any], env: EnvConfig, policy: Any
    ) -> Iterator[Part]:
        stage = next(stage for stage in made.record["stages"] if stage["kind"] == "demos")
        demos = self._output(Made(stage, made.record, made.variant))
        returns = None if demos is None else open_dataset(demos.path).returns()
        if returns is None:
            return
        seen, usual = (float(returns.min()), float(returns.max())), score["target_return"]
        # If the demos are all alike, what matters is whether it can do worse on request.
        low = min(seen[0], score.get("random_return", seen[0]))
        targets = sorted({*np.linspace(low, seen[1], TARGETS).tolist(), usual})
        first, achieved = score["conditions"]["evaluation"]["seed"], []
        with EnvPool(env) as pool:
            for policy.target_return in targets:
                achieved.append(evaluate(pool, policy, range(first, first + self.episodes)).returns)
                self.listener.progress(
                    f"play:{made.stage['name']}", len(achieved), len(targets), ""
                )
        caption = (
            f"{made.title}, seed {made.record['seed']}: {self.episodes} episodes for each target. "
            f"It is scored asking for {number(usual)}."
        )
        yield Picture(report_charts.obedience(targets, np.array(achieved), seen), caption)
        rows = [
            [number(t), number(np.mean(r).item())] for t, r in zip(targets, achieved, strict=True)
        ]
        headings = ["asked for", "achieved"]
        yield Table(headings, rows, headings, folded_under="As a table")

    def _lineage(self) -> Iterator[Part]:
        rows = []
        for made in self._made("expert", "demos", "student"):
            stage, digests = made.stage, {s["name"]: s["digest"] for s in made.record["stages"]}
            sources = ", ".join(f"{name} {digests[name][:8]}" for name in stage["inputs"])
            cells = [made.title, made.record["seed"], stage["algo"], stage["digest"][:8], sources]
            cells += [stage["model_uri"], stage["mlflow_run_id"]]
            rows.append(["" if cell is None else str(cell) for cell in cells])
        yield Table(["stage", "seed", "algo", "digest", "made from", "model", "MLflow run"], rows)
        settings = [as_params(variant["settings"]) for variant in self.variants]
        rows = [
            [name, " | ".join(dict.fromkeys(one[name] for one in settings if name in one))]
            for name in {name: None for one in settings for name in one}
        ]
        rows = [row for row in rows if row[1] != "null" and row[0] != "seeds"]
        yield Table(["setting", "value"], rows, folded_under="Settings")

    def _all(self, *kinds: str) -> list[Made]:
        return [
            Made(stage, record, variant)
            for variant in self.variants
            for record in variant["seeds"]
            for stage in record["stages"]
            if stage["kind"] in kinds
        ]

    def _made(self, *kinds: str) -> list[Made]:
        return _once_each(self._all(*kinds))

    def _by_stage(self, *kinds: str) -> dict[str, list[Made]]:
        """The highest score first."""
        groups: dict[str, list[Made]] = defaultdict(list)
        for made in self._all(*kinds):
            groups[made.stage["name"]].append(made)
        return {
            name: _once_each(sorted(members, key=lambda made: -made.mean_return))
            for name, members in groups.items()
        }

    def _output(self, made: Made) -> Output | None:
        output = Slot(self.workspace, made.stage["kind"], made.stage["key"]).usable()
        return output if output and output.ref.digest == made.stage["digest"] else None

    def _gone(self, made: Made) -> str:
        return (
            f"The files of {made.title}, seed {made.record['seed']}, are gone or damaged. "
            "Run the experiment again."
        )


def _once_each(members: list[Made]) -> list[Made]:
    """Seeds and variants may share a stage."""
    first: dict[tuple[str, str], Made] = {}
    for made in members:
        first.setdefault((made.stage["name"], made.stage["key"]), made)
    return list(first.values())
