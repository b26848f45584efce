"""What an experiment's file cannot say: its env's schemas, the expert's defaults for that kind of
env, and what its sources are.

They are looked up once, and the checks and the stages are made from them.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium.spaces import Box

from ...artifacts.interop.models import is_foreign_model, model_files
from ...artifacts.interop.remote.sources import local_path, policies_in
from ...artifacts.interop.remote.urls import is_url
from ...artifacts.interop.source_checks import check_sources
from ...artifacts.loading import policy_folder
from ...artifacts.policies.bundles import policy_references, references_to_trust, require_trust
from ...artifacts.policies.description import Description, read_description
from ...artifacts.store.content_hashes import hash_content
from ...rl_core.algorithms import POLICIES
from ...rl_core.base.errors import InputError
from ...rl_core.base.expert_config import EnvKind, ExpertConfig
from ...rl_core.base.parsing import about, parse
from ...rl_core.base.schema import Schema
from ...rl_core.base.sentence_model import find_model
from ...rl_core.base.spaces import is_image
from ...rl_core.envs.config import EnvConfig
from ...rl_core.envs.independence import refuse_running_statistics
from ...rl_core.envs.making import make_env, require_scripted_expert
from ...rl_core.envs.schemas import env_schema
from ...rl_core.experts.load_config import SCRIPTED, LoadConfig
from ...rl_core.usercode.sources import find_sources, is_reference
from ..settings.dataset_config import Demos
from ..settings.experiment import Experiment
from .task_checks import shared_schema

SMALLEST_LARGE_ENV = 8  # observed numbers. Classic control has up to 6, and LunarLander 8


class EnvViews(NamedTuple):
    student: Schema
    expert: Schema


@dataclass(frozen=True)
class PolicySource:
    """A policy that the user brings. Its content identifies it, and never its name."""

    place: str  # a path on this machine, a `models:/` URI, or a reference to a function
    code: tuple[str, ...]  # references to what runs it, but for what it bundles
    settings: dict[str, Any] = field(default_factory=dict)  # that stand for it in a key
    files: tuple[str, ...] = ()
    description: Description | None = None  # if it is stored in our format


@dataclass(frozen=True)
class Facts:
    env: EnvViews | None  # with tasks, the schema that they share
    sources: dict[str, list[Path]]  # of each imported dataset
    expert: PolicySource | None  # if it is loaded
    inits: dict[str, PolicySource]  # by student, where `init` is no stage
    text_encoders: dict[str, Path]  # by student: the folder of its sentence model
    tasks: "dict[str, Facts]" = field(default_factory=dict)  # each with its own env and expert

    @property
    def each_task(self) -> "dict[str, Facts]":
        """As `Experiment.each_task`."""
        return self.tasks or {"": self}

    @property
    def envs(self) -> dict[str, EnvViews | None]:
        return {name: facts.env for name, facts in self.each_task.items()}


def gather_facts(experiment: Experiment) -> Facts:
    outline, sources, inits = experiment.outline, {}, {}
    for name, dataset in experiment.all_datasets.items():
        if dataset.source:
            with about(f"{outline[name].table}.source"):
                sources[name] = _dataset_paths(dataset, experiment)
    encoders, each = {}, {}
    for name, student in experiment.students.items():
        if student.text_encoder:
            with about(f"students.{name}"):
                encoders[name] = find_model(student.text_encoder, experiment.base)
    for name, alone in experiment.each_task.items():
        with about(name and f"tasks.{name}"):
            each[name] = Facts(env_views(alone), sources, _expert_source(alone), inits, encoders)
    for name, student in experiment.students.items():
        if student.init and "init" not in outline[name].inputs:
            with about(f"students.{name}.init"):
                place = _place_of(student.init, experiment)
                inits[name] = _stored_policy(place, f"students.{name}", student.trust, experiment)
    if not experiment.tasks:
        return each[""]
    schema = shared_schema({name: facts.env.student for name, facts in each.items() if facts.env})
    return Facts(EnvViews(schema, schema), sources, None, inits, encoders, each)


def env_views(experiment: Experiment) -> EnvViews | None:
    if (env := experiment.env) is None:
        return None
    student = _schema_of(env.for_student(), has_scripted_expert(experiment))
    return EnvViews(student, _schema_of(env.for_expert()) if env.expert_observe else student)


def with_env_defaults(experiment: Experiment, envs: Mapping[str, EnvViews | None]) -> Experiment:
    """`envs` go by the names of `Experiment.each_task`."""
    tasks = {
        name: task.model_copy(update={"expert": _with_defaults(task.expert, envs[name])})
        for name, task in experiment.tasks.items()
    }
    expert = _with_defaults(experiment.expert, envs.get(""))
    return experiment.model_copy(update={"expert": expert, "tasks": tasks})


def _with_defaults(expert: ExpertConfig | None, env: EnvViews | None) -> ExpertConfig | None:
    if expert is None or env is None:
        return expert
    for name, value in expert.defaults_by_env.get(_kind_of(env.expert), {}).items():
        # Each alone gives way to settings that it does not fit, such as a budget below its round.
        with contextlib.suppress(InputError):
            expert = parse(type(expert), {name: value, **expert.model_dump(exclude_unset=True)})
    return expert


def has_scripted_expert(experiment: Experiment) -> bool:
    return isinstance(expert := experiment.expert, LoadConfig) and expert.source == SCRIPTED


def has_function_expert(experiment: Experiment) -> bool:
    """The user's, or a simulator's script."""
    if not isinstance(expert := experiment.expert, LoadConfig):
        return False
    if expert.source == SCRIPTED:
        return True
    file = experiment.base / Path(expert.source.partition("#")[0]).expanduser()
    return is_reference(expert.source) and not (is_url(expert.source) or file.exists())


def _schema_of(config: EnvConfig, needs_script: bool = False) -> Schema:
    with contextlib.closing(make_env(config)) as env:
        refuse_running_statistics(config, env)
        if needs_script:
            with about("expert.source"):
                require_scripted_expert(env)
        return env_schema(env)


def _kind_of(schema: Schema) -> EnvKind:
    if any(part.path[:1] == ("desired_goal",) for part in schema.observations):
        return "goals"
    boxes = [part.space for part in schema.observations if isinstance(part.space, Box)]
    if not boxes or any(map(is_image, boxes)):
        return "other"
    return "large" if sum(box.low.size for box in boxes) >= SMALLEST_LARGE_ENV else "small"


def _dataset_paths(dataset: Demos, experiment: Experiment) -> list[Path]:
    """In the order of their content, so that neither their order nor a copy changes the data."""
    paths = [local_path(source, experiment.base, experiment.workspace) for source in dataset.source]
    for path in paths:
        if dataset.where_from and not path.exists():
            raise InputError(f"There is no {path}. {dataset.where_from}")
    check_sources(paths, dataset.options)
    by_digest = {hash_content(path, experiment.workspace.hashes): path for path in paths}
    return [by_digest[digest] for digest in sorted(by_digest)]


def _expert_source(experiment: Experiment) -> PolicySource | None:
    if not isinstance(experiment.expert, LoadConfig):
        return None
    with about("expert.source"):
        return _loaded_expert(experiment.expert, experiment)


def _loaded_expert(config: LoadConfig, experiment: Experiment) -> PolicySource:
    if config.source == SCRIPTED:  # the env's code and library are in the key already
        return PolicySource(SCRIPTED, (POLICIES["scripted"],))
    if has_function_expert(experiment):
        settings = {"source": config.source, "files": list(config.files)}
        return PolicySource(config.source, (POLICIES["function"],), settings, config.files)
    path = Path(place := _place_of(config.source, experiment))
    if is_foreign_model(path):
        files = tuple(map(str, model_files(path)))
        return PolicySource(place, (POLICIES["imported-mlp"],), files=files)
    if path.suffix == ".py":
        raise InputError(f"name a function in a file of your own, as in {path.name}:act.")
    return _stored_policy(place, "expert", config.trust, experiment)


def _place_of(source: str, experiment: Experiment) -> str:
    if source.startswith("models:/"):
        return source
    return str(local_path(source, experiment.base, experiment.workspace, policies_in))


def _stored_policy(place: str, table: str, trust: bool, experiment: Experiment) -> PolicySource:
    with policy_folder(place, experiment.workspace) as folder:
        description = read_description(folder)
        try:
            require_trust(references_to_trust(description), folder, experiment.workspace, trust)
        except InputError as error:
            way_on = f"set {table}.trust = true"
            raise InputError(str(error).replace("pass trust=True or --trust", way_on)) from error
        code = [*find_sources(policy_references(description), folder / "code").outside()]
    if description["kind"] in POLICIES:
        code.insert(0, POLICIES[description["kind"]])
    acting = {k: v for k, v in description["acting"].items() if v is not None and v is not False}
    model = {"digest": description["digest"], "acting": acting}  # its digest leaves `acting` out
    return PolicySource(place, tuple(code), {"model": model}, description=description)
