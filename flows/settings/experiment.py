"""An experiment: its settings, from a recipe, a file or a dict."""

import contextlib
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar

from pydantic import Field, PrivateAttr, SerializeAsAny, field_validator

from ...artifacts.interop.import_options import ImportOptions
from ...artifacts.store.workspace import Workspace
from ...rl_core.algorithms import STUDENTS, Algorithm, expert_algorithm, student_algorithm
from ...rl_core.base.config import Config, Device, NonNegative, Seed, Size
from ...rl_core.base.errors import InputError, suggest
from ...rl_core.base.expert_config import ExpertConfig
from ...rl_core.base.parsing import parse
from ...rl_core.base.student_config import StudentConfig
from ...rl_core.envs.config import EnvConfig
from ...rl_core.estimation.config import EstimateConfig
from ...rl_core.rollout.demos_config import DemosConfig
from ...rl_core.rollout.evaluation_config import EvaluationConfig
from ...rl_core.students.chunk_config import ChunkConfig
from ...rl_core.usercode.references import starting_from
from .documents import plain, read_document, setting_value
from .env_defaults import with_env_defaults
from .jobs import MAX_JOBS
from .promotion_config import PromotionConfig
from .recipe_book import recipe_files
from .schedule_config import ScheduleConfig

C = TypeVar("C", bound=Config)
ExperimentSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]
SHORT_FORMS = {"env": "id", "her": "strategy"}  # tables that may be written as this key's value
# The settings of [demos] that need an expert.
RECORDING = ("replay", "steps", "sample", "mix", "env_kwargs")

# Students' names that would be taken for a method, though it is not one of our students.
OTHER_METHODS = """
    a2c act airl awac awr bcq bear bet cal-ql crr ddpg decision-transformer diffusion
    distillation dqn edac flow gail gcbc gmm ibc iq-learn lstm marwil mopo ppo rebrac rnn rvs
    sac sqil td3 transformer trpo vla vq-bet
""".split()  # noqa: SIM905


class Demos(DemosConfig):
    where_from: str | None = None
    """How to get `source`, which is said to whoever runs the experiment without it."""
    options: ImportOptions = ImportOptions()


class Experiment(Config):
    name: Annotated[str, Field(coerce_numbers_to_str=True)]
    """Names the MLflow experiment and the registered models. Default: the file's stem."""
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1, max_length=1000)] = (0,)
    """Each seed runs the whole chain."""
    threads: Annotated[Size, Field(le=1024)] = 1
    """Torch threads for each stage. Part of the cache key, as it changes rounding."""
    device: Device = "cpu"
    """Where networks run. `auto` is CUDA, where there is one, for pictures and large networks.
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
    demos: Demos = Demos()
    students: Mapping[str, SerializeAsAny[StudentConfig]] = {}
    evaluation: EvaluationConfig = EvaluationConfig()
    estimate: EstimateConfig = EstimateConfig()
    schedule: ScheduleConfig | None = None
    promotion: PromotionConfig | None = None

    _base: Path = PrivateAttr(default_factory=Path.cwd)
    _workspace: Workspace = PrivateAttr(default_factory=Workspace.find)
    _overridden: ExperimentSource | None = PrivateAttr(default=None)
    _variants: Callable[[], Iterable["Experiment"]] = PrivateAttr(default_factory=lambda: tuple)

    @property
    def workspace(self) -> Workspace:
        """Where its `models:/…` URIs are looked up."""
        return self._workspace

    @property
    def base(self) -> Path:
        """The folder that relative paths start from."""
        return self._base

    def among(self, variants: Callable[[], Iterable["Experiment"]]) -> "Experiment":
        """This experiment, as one of the variants that a sweep or a study tries."""
        copy = self.model_copy()
        copy._variants = variants
        return copy

    def alternatives(self) -> Iterator["Experiment"]:
        """Those variants, and the file without its overrides."""
        yield from self._variants()
        if self._overridden is not None:
            yield load_experiment(self._overridden, workspace=self.workspace.root)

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
    """`overrides` are `a.b=value`, the value being TOML or else plain text."""
    if isinstance(source, Mapping):
        origin, base, name = "", Path.cwd(), "experiment"
        try:
            data = plain(dict(source))
        except ValueError as error:
            raise InputError(f"{error}.") from error
    else:
        path, is_recipe = find_file(source)
        origin, name = f"{source}: ", path.stem
        data, base = read_document(path), Path.cwd() if is_recipe else path.resolve().parent
    recorded = not _table(data.get("demos"), "demos").get("source")
    unset: list[str] = []
    changed = [_apply(data, override, unset) for override in overrides]
    if seeds:
        if "seeds" in changed:
            raise InputError("--seeds and --set seeds=… say the same thing. Give one of them.")
        data["seeds"] = list(seeds)
    try:
        with starting_from(base), contextlib.redirect_stdout(sys.stderr):  # their code may print
            if recorded and _table(data.get("demos"), "demos").get("source"):
                _drop_recording(data, changed)
            experiment = _parse_experiment(data, name)
    except InputError as error:
        raise InputError(f"{origin}{error}") from None
    for key in unset:
        _check_known(experiment, key)
    if experiment.env:
        env = experiment.env.within(base)
        with contextlib.redirect_stdout(sys.stderr):
            expert = experiment.expert and with_env_defaults(experiment.expert, env)
        experiment = experiment.model_copy(update={"env": env, "expert": expert})
    experiment._base, experiment._workspace = base, Workspace.find(workspace)
    experiment._overridden = source if overrides else None
    return experiment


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


def _drop_recording(data: dict[str, Any], changed: Sequence[str]) -> None:
    """So that `--set demos.source=…` trains any experiment's students on other demos.

    What another override names stays, and so does an expert that is still needed.
    """
    for key in RECORDING:
        if not any(f"{other}.".startswith(f"demos.{key}.") for other in changed):
            data["demos"].pop(key, None)
    asked = any(student.needs_expert for student in _parse_students(data).values())
    policies = _table(data.get("promotion"), "promotion").get("policies")
    promoted = "expert" in (policies if isinstance(policies, list) else [policies])
    if not (asked or promoted or any(key.split(".")[0] == "expert" for key in changed)):
        data.pop("expert", None)


def _apply(data: dict[str, Any], override: str, unset: list[str]) -> str:
    """Gives its key. One that is `null`, and was not set, is added to `unset`."""
    key, equals, text = (part.strip() for part in override.partition("="))
    *parents, last = key.split(".")
    if not equals or not all([*parents, last]) or len(parents) > 20:
        raise InputError(f"--set takes KEY=VALUE, such as students.bc.lr=3e-4, not '{override}'.")
    if parents[:1] == ["students"] and len(parents) > 1:
        student, known = parents[1], data.get("students") or {}
        if student not in known and student not in STUDENTS and parents[2:] + [last] != ["algo"]:  # noqa: RUF005
            raise InputError(
                f"--set {key}: there is no student '{student}'. {suggest(student, known)} "
                f"To add one, first set students.{student}.algo."
            )
    for parent in parents:
        short = data.get(parent)
        if short is None or (parent == "her" and isinstance(short, bool)):
            data[parent] = {}
        elif isinstance(short, str) and parent in SHORT_FORMS:
            data[parent] = {SHORT_FORMS[parent]: short}
        if not isinstance(data := data[parent], dict):
            raise InputError(f"--set {key}: '{parent}' is not a table.")
    if (value := setting_value(text)) is not None:
        data[last] = value
    elif last in data:
        del data[last]
    else:
        unset.append(key)
    return key


def _check_known(experiment: Experiment, key: str) -> None:
    """For a key that `null` found unset already, which no parser has seen."""
    table: Any = experiment
    for name in key.split("."):
        if isinstance(table, Config | Mapping) and name not in (known := dict(table)):
            raise InputError(f"--set {key}: there is no '{name}' to unset. {suggest(name, known)}")
        table = table and dict(table)[name]


def _parse_experiment(data: dict[str, Any], stem: str) -> Experiment:
    # In YAML, a heading with nothing under it is null.
    data = {"name": stem} | {key: value for key, value in data.items() if value is not None}
    imported = bool(_table(data.get("demos"), "demos").get("source"))
    if "expert" in data or not imported:
        default = "load" if "source" in _table(data.get("expert"), "expert") else "ppo"
        data["expert"] = _parse_algorithm(expert_algorithm, data.get("expert"), "expert", default)
        data.setdefault("env", {})
    data["students"] = _parse_students(data)
    experiment = parse(Experiment, data)
    for name, student in experiment.students.items():
        blind = isinstance(student, ChunkConfig) and student.executed > 1
        if blind and experiment.env and experiment.env.action_mask:
            raise InputError(
                f"students.{name}.execute: with env.action_mask it must be 1, as later steps' "
                "masks are not known yet."
            )
    return experiment


def _parse_students(data: dict[str, Any]) -> dict[str, StudentConfig]:
    students = _table(data.get("students"), "students")
    for name in students:
        if not re.fullmatch(r"\w[\w-]{0,59}", name) or name in ("random", "expert", "demos"):
            raise InputError(
                f"students.{name}: a student's name is letters, digits, - and _, "
                "and is not random, expert or demos."
            )
    return {
        name: _parse_algorithm(
            student_algorithm,
            settings,
            f"students.{name}",
            _algo_by_name(name, _table(settings, f"students.{name}")),
        )
        for name, settings in students.items()
    }


def _algo_by_name(name: str, settings: dict[str, Any]) -> str:
    """For a student with no `algo`. A known method's name never means another method."""
    words = re.split(r"[-_]+|(?<=[a-z]{2})(?=\d+$)", name.lower())
    spans = ("".join(words[i:j]) for i in range(len(words)) for j in range(len(words), i, -1))
    known = {algo.replace("-", ""): algo for algo in (*STUDENTS, *OTHER_METHODS)}
    named = [known[span] for span in spans if span in known]
    if "algo" in settings or set(named) <= {"bc"}:
        return "bc"
    if (whole := known.get(re.sub("[-_]", "", name.lower()))) in STUDENTS:
        return whole
    raise InputError(
        f"students.{name}: this reads like the method '{next(n for n in named if n != 'bc')}', but "
        f"with no `algo` it would be trained as 'bc'. Set its algo to one of ours "
        f"({', '.join(STUDENTS)}), or to your own."
    )


def _parse_algorithm(
    find: Callable[[str], Algorithm[C]], settings: Any, place: str, default: str
) -> C:
    settings = _table(settings, place)
    algo = str(settings.get("algo", default)).strip()
    algo = algo if ":" in algo else algo.lower().replace("_", "-")
    try:
        config = find(algo).config
    except InputError as error:
        raise InputError(f"{place}.algo: {error}") from error
    return parse(config, settings | {"algo": algo}, place)


def _table(value: Any, place: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise InputError(f"{place}: should be a table of settings, not {value!r}.")
    return value or {}
