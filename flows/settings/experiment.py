"""An experiment's settings, and how they are read: document → overrides → configs."""

import contextlib
import os
import re
import sys
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeAlias

from pydantic import Field, PrivateAttr, SerializeAsAny, ValidationInfo, field_validator

from ...artifacts.store.workspace import Workspace
from ...rl_core.base.config import Config, Device, NonNegative, Seed, Size
from ...rl_core.base.errors import InputError, suggest
from ...rl_core.base.expert_config import ExpertConfig
from ...rl_core.base.parsing import about, parse
from ...rl_core.base.student_config import StudentConfig
from ...rl_core.envs.config import EnvConfig
from ...rl_core.estimation.config import EstimateConfig
from ...rl_core.rollout.evaluation_config import EvaluationConfig
from ...rl_core.rollout.tasks import Task
from ...rl_core.usercode.references import starting_from
from .algorithm_tables import parse_expert, parse_student
from .dataset_config import Demos
from .documents import plain, read_document, table_at
from .jobs import MAX_JOBS
from .outline import Outline, outline_of
from .overrides import Changes, apply_overrides, dataset_tables
from .promotion_config import PromotionConfig
from .recipe_book import recipe_files
from .schedule_config import ScheduleConfig
from .task_tables import TaskConfig, parse_tasks, task_tables

ExperimentSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]


class Origin(NamedTuple):
    """How an experiment was asked for."""

    source: ExperimentSource
    overrides: tuple[str, ...]
    base: Path
    workspace: Workspace


class Experiment(Config):
    name: Annotated[str, Field(coerce_numbers_to_str=True)]
    """Names the MLflow experiment and the registered models. Default: the file's stem."""
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1, max_length=1000)] = (0,)
    """Each seed runs every stage."""
    threads: Annotated[Size, Field(le=1024)] = 1
    """Torch threads for each stage. Part of the cache key, as it changes rounding."""
    device: Device = "cpu"
    """Where networks run. `auto` is CUDA, where there is one, for images and large networks.
    `mps` is untested."""
    jobs: Annotated[Size, Field(le=MAX_JOBS)] | None = None
    """Stages computed at once, unless `--jobs` says otherwise. Changes no result. Default: 1, or
    as many as a cluster has threads."""
    checkpoint_seconds: NonNegative = 60.0
    """The most work that an interruption can lose. Not part of the cache key."""
    assume_unchanged: bool = False
    """Reuse stages whose code uses what the cache cannot see, such as a server. By default, every
    run computes them. Not part of the cache key."""
    env: EnvConfig | None = None
    expert: SerializeAsAny[ExpertConfig] | None = None
    tasks: Mapping[str, TaskConfig] = {}  # with any, `env` and `expert` are None: each has its own
    demos: Demos | None = None
    datasets: Mapping[str, Demos] = {}
    students: Mapping[str, SerializeAsAny[StudentConfig]] = {}
    evaluation: EvaluationConfig = EvaluationConfig()
    estimate: EstimateConfig = EstimateConfig()
    schedule: ScheduleConfig | None = None
    promotion: PromotionConfig | None = None

    _origin: Origin = PrivateAttr()  # private, as no file may set it

    def model_post_init(self, origin: Origin, /) -> None:
        self._origin = origin

    @property
    def origin(self) -> Origin:
        return self._origin

    @property
    def workspace(self) -> Workspace:
        """Where its stages are kept, and its `models:/…` URIs are looked up."""
        return self._origin.workspace

    @property
    def base(self) -> Path:
        """The folder that relative paths start from."""
        return self._origin.base

    @property
    def has_env(self) -> bool:
        return bool(self.env or self.tasks)

    @property
    def has_expert(self) -> bool:
        return bool(self.expert) or any(task.expert for task in self.tasks.values())

    @property
    def each_task(self) -> "dict[str, Experiment]":
        """By name, the experiment with only that task's env and expert. Or itself, with no name."""
        return {
            name: self.model_copy(update={"env": task.env, "expert": task.expert, "tasks": {}})
            for name, task in self.tasks.items()
        } or {"": self}

    @property
    def student_tasks(self) -> list[Task]:
        return [Task(name, t.env.for_student(), t.instruction) for name, t in self.tasks.items()]

    @property
    def all_datasets(self) -> dict[str, Demos]:
        return ({"demos": self.demos} if self.demos else {}) | dict(self.datasets)

    @property
    def policies(self) -> dict[str, ExpertConfig | StudentConfig]:
        return {**({"expert": self.expert} if self.expert else {}), **self.students}

    @property
    def promoted(self) -> list[str]:
        """The policies whose models may become champions."""
        if self.promotion is None:
            return []
        return list(dict.fromkeys(self.promotion.policies or self.students or self.policies))

    @property
    def outline(self) -> dict[str, Outline]:
        return outline_of(self)

    @field_validator("env")
    @classmethod
    def _beside_the_file(cls, env: EnvConfig | None, info: ValidationInfo) -> EnvConfig | None:
        assert info.context
        return env and env.within(info.context.base)

    @field_validator("name")
    @classmethod
    def _is_a_name(cls, name: str) -> str:
        if not re.fullmatch(r"[^/\\\x00-\x1f]{1,100}", name) or not re.search(r"\w", name):
            raise ValueError(f"{name!r} should be 1 to 100 characters, with a letter and no slash")
        return unicodedata.normalize("NFC", name.strip())

    @field_validator("seeds", mode="before")
    @classmethod
    def _one_seed_or_many(cls, seeds: Any) -> Any:
        if isinstance(seeds, str):
            return seeds.split(",")
        return seeds if isinstance(seeds, list | tuple) else [seeds]

    @field_validator("seeds")
    @classmethod
    def _differ(cls, seeds: tuple[int, ...]) -> tuple[int, ...]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("a seed is given twice")
        return seeds


def load_experiment(
    source: ExperimentSource,
    overrides: Sequence[str] = (),
    seeds: Sequence[int | str] | None = None,
    workspace: str | os.PathLike[str] | None = None,
) -> Experiment:
    """The settings alone: it makes no env and opens no source. `load_graph` goes on from here."""
    if isinstance(source, Mapping):
        data, stem, base = plain(dict(source)), "experiment", Path.cwd()
    else:
        path, is_recipe = find_file(source)
        data, stem = read_document(path), path.stem
        base = Path.cwd() if is_recipe else path.resolve().parent

    changes = apply_overrides(data, overrides)
    if seeds:
        if changes.touch("seeds"):
            raise InputError("--seeds and --set seeds=… say the same thing. Give one of them.")
        data["seeds"] = list(seeds)

    # In YAML, a heading with nothing under it is null.
    data = {"name": stem} | {key: value for key, value in data.items() if value is not None}
    origin = Origin(source, tuple(overrides), base, Workspace.find(workspace))
    with about("" if isinstance(source, Mapping) else str(source)), running_user_code(base):
        experiment = parse(Experiment, data | _stage_tables(data, changes, base), context=origin)
        used = {name for stage in experiment.outline.values() for name in stage.inputs.values()}
    for key in changes.unseen:
        _check_known(experiment, key)
    for name in changes.added:
        if name not in used and len(experiment.all_datasets) > 1:
            _check_meant(experiment, name)
    return experiment


@contextlib.contextmanager
def running_user_code(base: Path) -> Iterator[None]:
    """References start from `base`. Standard output is kept for results, whatever it prints."""
    with starting_from(base), contextlib.redirect_stdout(sys.stderr):
        yield


def find_file(source: str | os.PathLike[str]) -> tuple[Path, bool]:
    """The file, and whether it is a recipe."""
    recipes, path = recipe_files(), Path(source).expanduser()
    if str(source) in recipes:
        return recipes[str(source)], True
    if os.path.isfile(path):
        return path, False
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"There is no experiment file {path}.")
    raise InputError(f"There is no recipe or file '{source}'. {suggest(source, recipes)}")


def _stage_tables(data: dict[str, Any], changes: Changes, base: Path) -> dict[str, Any]:
    """The students, datasets, tasks and expert, with a `demos` and an expert that are implied."""
    _check_names(data)
    tasks = task_tables(data)
    students = {
        name: parse_student(name, settings)
        for name, settings in table_at(data.get("students"), "students").items()
    }
    datasets = {
        place.removeprefix("datasets."): parse(Demos, table, place)
        for place, table in dataset_tables(data).items()
    }
    listed = any("demos" in student.datasets for student in students.values())
    listed |= any("demos" in dataset.from_ for dataset in datasets.values())
    needed = not students or any(student.datasets for student in students.values())
    if (needed and not datasets) or (listed and ("env" in data or tasks)):
        datasets.setdefault("demos", Demos())
    recorded = [dataset.policy for dataset in datasets.values() if dataset.is_recorded]
    inits = [student.init for student in students.values()]
    has_expert = "expert" in (*recorded, *inits)
    if any("expert" in table for table in (data, *tasks.values())) and not has_expert:
        # An expert whose demos were replaced by `--set` stays only if it is still needed.
        promotion = parse(PromotionConfig, data.get("promotion", {}), "promotion")
        has_expert = (
            not changes.replaced_recording
            or changes.touch("expert")
            or any(student.needs_expert for student in students.values())
            or "expert" in (promotion.policies or ())
        )
    tables = {"demos": datasets.pop("demos", None), "datasets": datasets, "students": students}
    if tasks:
        parsed = parse_tasks(data, has_expert, changes, base)
        return tables | {"env": None, "expert": None, "tasks": parsed}
    tables["expert"] = parse_expert(data.get("expert")) if has_expert else None
    return tables | ({"env": data.get("env", {})} if has_expert or recorded else {})


def _check_names(data: dict[str, Any]) -> None:
    students, datasets = (table_at(data.get(key), key) for key in ("students", "datasets"))
    if "demos" in datasets:
        raise InputError("datasets.demos: this is the dataset that [demos] describes. Keep one.")
    for table, what, names in ("students", "student", students), ("datasets", "dataset", datasets):
        for name in names:
            if not re.fullmatch(r"\w[\w-]{0,59}", name) or name in ("random", "expert", "demos"):
                raise InputError(
                    f"{table}.{name}: a {what}'s name is letters, digits, - and _, "
                    "and is not random, expert or demos."
                )
    for name in datasets:
        if name in students:
            raise InputError(f"datasets.{name}: a student has this name too. Rename one of them.")


def _check_known(experiment: Experiment, key: str) -> None:
    """For a key that `null` found unset already, which no parser has seen."""
    table: Any = experiment
    inherited = False
    for name in key.split("."):
        if not isinstance(table, Config | Mapping):
            return
        if name not in (known := {k.rstrip("_"): v for k, v in dict(table).items()}):  # `from_`
            raise InputError(f"--set {key}: there is no '{name}' to unset. {suggest(name, known)}")
        inherited = name in (table.model_fields_set if isinstance(table, Config) else table)
        table = known[name]
    if re.match(r"tasks\.[^.]+\.(env|expert)\.", key) and inherited:
        raise InputError(f"--set {key}: the task has this from [{key.split('.')[2]}]. Set a value.")


def _check_meant(experiment: Experiment, name: str) -> None:
    """For a dataset that `--set` created and that nothing uses, whose name may be a typo."""
    dataset, others = experiment.all_datasets[name], experiment.all_datasets.keys() - {name}
    has_origin = {"source", "policy", "from_"} & dataset.model_fields_set
    if get_close_matches(name, others) or not has_origin:
        table = experiment.outline[name].table
        raise InputError(
            f"--set {table}: there is no dataset '{name}'. {suggest(name, sorted(others))} "
            f"To add one, first set {table}={{}}."
        )
