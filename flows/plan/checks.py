"""Refuse, before any training, an experiment that cannot work in its env or on its datasets."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from gymnasium import Space

from ...rl_core.algorithms import EXPERTS, STUDENTS
from ...rl_core.base.actions import action_kind
from ...rl_core.base.config import mlp_products
from ...rl_core.base.errors import InputError
from ...rl_core.base.expert_config import ExpertConfig
from ...rl_core.base.machine import usable_memory
from ...rl_core.base.monitor import Monitor, warnings_to
from ...rl_core.base.packing import Packer
from ...rl_core.base.parsing import about
from ...rl_core.base.policy import RandomPolicy
from ...rl_core.base.schema import Schema
from ...rl_core.base.spaces import is_image
from ...rl_core.base.student_config import ALWAYS_THERE, FROM_REWARDS, StudentConfig
from ...rl_core.envs.config import EnvConfig
from ...rl_core.envs.goals import Goals
from ...rl_core.envs.independence import check_independence
from ...rl_core.envs.making import frame_stack, make_env
from ...rl_core.envs.pool import EnvPool
from ...rl_core.experts.load_config import LoadConfig
from ...rl_core.experts.replay_config import ReplayConfig
from ...rl_core.finetuning.config import FinetuneConfig
from ...rl_core.rollout.evaluation_config import EvaluationConfig
from ...rl_core.rollout.rollouts import evaluate
from ...rl_core.students.chunk_config import ChunkConfig
from ...rl_core.usercode.references import load_reference
from ...rl_core.usercode.sources import is_reference, locate
from ..settings.experiment import Experiment, running_user_code
from .facts import Facts, has_function_expert, has_scripted_expert
from .inheritance import Students, students_as_trained
from .instruction_checks import check_instructions
from .no_effect import check_effects
from .task_checks import check_tasks


def check_experiment(experiment: Experiment, facts: Facts, students: Students) -> None:
    for name, student in experiment.students.items():
        _check_student(f"students.{name}", student, experiment)
    for name, alone in experiment.each_task.items():
        with about(name and f"tasks.{name}"):
            _check_in_env(alone, facts.each_task[name], students)
    check_tasks(experiment)
    check_instructions(experiment, facts, {})


def _check_in_env(experiment: Experiment, facts: Facts, students: Students) -> None:
    if not (experiment.env and facts.env):
        return
    env, schema = experiment.env, facts.env.student
    for table, config in {"env": env, "expert": experiment.expert}.items():
        for name in getattr(config, "files", ()):
            if not (path := experiment.base / name).exists():
                raise InputError(f"{table}.files: {path} does not exist.")
    if experiment.expert:
        _check_expert(experiment.expert, experiment, env.for_expert(), facts.env.expert)
    _check_recordings(experiment)
    for name, student in students.items():
        _check_student_in_env(f"students.{name}", student, env, schema)
    _check_env_kwargs(experiment, env)
    if not experiment.expert:
        _check_by_rollouts(env.for_student(), experiment.evaluation)


def check_datasets(
    experiment: Experiment, facts: Facts, made: Mapping[str, Path], variants: Sequence[Experiment]
) -> None:
    """For the datasets that are made so far, before their students train. It reads no steps."""
    needed = {name for student in experiment.students.values() for name in student.batch_columns}
    recorded = all(dataset.is_recorded for dataset in experiment.all_datasets.values())
    if recorded and not experiment.tasks and needed <= ALWAYS_THERE | FROM_REWARDS:
        return  # recorded demos have the env's schema, rewards and endings

    from ...artifacts.datasets.reader import open_dataset  # slow to import

    datasets = {name: open_dataset(path) for name, path in made.items()}
    for name, dataset in datasets.items():
        owner = f"the dataset '{name}'"
        columns = [*dataset.extras, "rewards"] if dataset.has_rewards else dataset.extras
        for student, config in experiment.students.items():
            if name in config.datasets:
                _check_actions(f"students.{student}", config, dataset.action_space, owner)
                with about(f"students.{student}"):
                    config.require_columns(columns, dataset.endings, owner)
    check_instructions(experiment, facts, datasets)
    schemas = {name: dataset.schema for name, dataset in datasets.items()}
    students = students_as_trained(experiment, facts, schemas)
    with running_user_code(experiment.base):
        check_effects(experiment, students, facts.envs, datasets, variants)


def _check_student(place: str, config: StudentConfig, experiment: Experiment) -> None:
    validation = config.validation
    if isinstance(config, FinetuneConfig) and not (config.init and experiment.has_env):
        need = "an [env] to act in" if config.init else 'a policy to improve, such as init = "bc"'
        raise InputError(f"{place}: 'finetune' needs {need}.")
    if not experiment.has_env and (validation.episodes or validation.stop_return is not None):
        raise InputError(f"{place}.validation: running episodes needs an [env].")
    for reference in config.code_references():
        with about(f"{place}.encoder" if reference == dict(config).get("encoder") else place):
            _check_reference(reference, experiment.base)
    if "logits" not in config.batch_columns:
        return
    each_task = experiment.each_task.values()
    for name in config.datasets:
        dataset, need = experiment.all_datasets[name], f"{place}: it needs an expert's logits"
        if not dataset.is_recorded:
            continue
        if dataset.policy != "expert" and experiment.tasks:
            raise InputError(f"{need}, and a student that is told its task gives none.")
        if dataset.policy == "expert" and any(map(has_function_expert, each_task)):
            raise InputError(f"{need}, and a function gives none.")
        if dataset.replay:
            raise InputError(f"{need}, and {experiment.outline[name].table}.replay records none.")


def _check_student_in_env(
    place: str, config: StudentConfig, env: EnvConfig, schema: Schema
) -> None:
    if env.action_mask and isinstance(config, ChunkConfig) and config.executed > 1:
        raise InputError(
            f"{place}.execute: with env.action_mask it must be 1, as later steps' masks are not "
            "known yet."
        )
    _check_actions(place, config, schema.action_space, env.id)
    _check_size(place, config, Packer(schema.observation_space), 1)
    if isinstance(config, FinetuneConfig) and config.reward == "success":
        with warnings_to(Monitor()), contextlib.chdir(env.base), EnvPool(env) as pool:
            policy = RandomPolicy(pool.observation_space, pool.action_space)
            if not evaluate(pool, policy, [0]).successes:
                raise InputError(
                    f"{place}.reward: 'success' needs info['is_success'] or info['success'], and "
                    f"'{env.id}' gives neither. Add one, or learn from its rewards with 'env'."
                )


def _check_expert(
    config: ExpertConfig, experiment: Experiment, env: EnvConfig, schema: Schema
) -> None:
    if isinstance(config, LoadConfig):
        if has_function_expert(experiment) and not has_scripted_expert(experiment):
            with about("expert.source"):
                _check_reference(config.source, experiment.base)
        return
    for part in (part for part in schema.observations if part.kind == "text"):
        raise InputError(
            f"expert.algo: '{config.algo}' cannot read the text in '{part.name}'. Leave it out "
            "with env.expert_observe, or load an expert with expert.source."
        )
    _check_actions("expert", config, schema.action_space, env.id)
    stack = frame_stack(env) if is_image(schema.observation_space) else 1
    _check_size("expert", config, Packer(schema.observation_space), stack)
    if not isinstance(config, ReplayConfig):
        return
    budget = config.max_steps - config.discarded_steps
    for key in ("warmup_steps", "batch_size"):
        if (steps := getattr(config, key) or 0) >= budget:
            raise InputError(
                f"expert.{key}: updates begin after {steps:,} steps, and there are only "
                f"{budget:,} to train in. Lower it, or raise expert.max_steps."
            )
    if config.her:
        with contextlib.closing(make_env(env)) as made, about("expert.her"):
            Goals(made)


def _check_recordings(experiment: Experiment) -> None:
    for stage in experiment.outline.values():
        if "snapshots" not in stage.inputs:
            continue
        policy, place = experiment.policies[stage.inputs["snapshots"]], stage.table
        if isinstance(policy, LoadConfig | StudentConfig):
            who = "a loaded expert" if isinstance(policy, LoadConfig) else "a student"
            if experiment.all_datasets[stage.name].replay:
                raise InputError(f"{place}.replay: {who} has no training episodes. Use its mix.")
            raise InputError(f"{place}.mix: {who} has no earlier checkpoint. Use noise.")


def _check_env_kwargs(experiment: Experiment, env: EnvConfig) -> None:
    """The env can be made with each table's changes to its arguments."""
    outline, protocols = experiment.outline, experiment.evaluation.protocols
    tables = {
        "expert": experiment.expert,
        **{outline[name].table: d for name, d in experiment.all_datasets.items() if d.is_recorded},
        **{f"students.{name}.validation": s.validation for name, s in experiment.students.items()},
        **{f"evaluation.protocols.{name}": protocol for name, protocol in protocols.items()},
    }
    for place, table in tables.items():
        if table and table.env_kwargs:
            with about(f"{place}.env_kwargs"):
                make_env(env.with_kwargs(table.env_kwargs)).close()


def _check_by_rollouts(config: EnvConfig, evaluation: EvaluationConfig) -> None:
    """What an expert's stage finds at once. With none, it would be found after the students."""
    with warnings_to(Monitor()), contextlib.chdir(config.base):  # the evaluations will warn
        check_independence(config)
        if evaluation.score not in ("return", "max_reward"):
            with EnvPool(config) as pool:
                policy = RandomPolicy(pool.observation_space, pool.action_space)
                evaluate(pool, policy, [evaluation.seed], score=evaluation.score)


def _check_actions(
    place: str, config: ExpertConfig | StudentConfig, space: Space, owner: str
) -> None:
    kind = action_kind(space)  # also the name of the flag by which a config takes it
    if not getattr(config, kind):
        algorithms = EXPERTS if isinstance(config, ExpertConfig) else STUDENTS
        suited = [name for name, a in algorithms.items() if a.learner and getattr(a.config, kind)]
        suited = [name for name in suited if name != "finetune"]  # which replaces no learner
        named = type(space).__name__ if kind == "composite" else kind
        raise InputError(
            f"{place}.algo: '{config.algo}' does not suit the {named} actions of {owner}. "
            f"These do: {', '.join(suited)}."
        )
    needs_logits = isinstance(config, StudentConfig) and "logits" in config.batch_columns
    if needs_logits and kind != "discrete":
        raise InputError(f"{place}: learning from probabilities needs Discrete actions.")


def _check_reference(reference: str, base: Path) -> None:
    """Its code is run only if its name cannot be seen in it, as that may import torch."""
    if not is_reference(reference):
        raise InputError(f"'{reference}' should read like my_file.py:Name.")
    module, name = locate(reference, base), re.escape(reference.rpartition(":")[2])
    text = module.file.read_text(errors="replace") if module and module.file else ""
    if not re.search(rf"(?m)^(def|class) {name}\b", text):
        load_reference(reference)


def _check_size(
    place: str, config: ExpertConfig | StudentConfig, packer: Packer, stack: int
) -> None:
    """Lower bounds on memory, which catch only what could never fit."""
    settings = config.model_dump() if config.algo in {*EXPERTS, *STUDENTS} else {}
    row = packer.size * packer.dtype().itemsize
    width, blocks = settings.get("width", 0), settings.get("blocks", 0)
    batch = settings.get("batch_size", 0) * settings.get("context", 1)
    needs = {
        # Weights, gradients and Adam's two moments, at four bytes each.
        "hidden": 16 * mlp_products(settings.get("hidden", ()), settings.get("head_hidden", ())),
        "width": 16 * 12 * blocks * width**2,
        "replay_size": settings.get("replay_size", 0) * (row // stack + 16),
        "steps_per_round": settings.get("steps_per_round", 0) * 2 * row,
        "batch_size": batch * settings.get("updates_per_round", 1) * (row + 120 * blocks * width),
    }
    memory = usable_memory()
    for key, size in needs.items():
        if size > memory:
            raise InputError(
                f"{place}.{key}: {settings[key]} needs at least {size / 1e9:,.0f} GB of memory, "
                f"and this machine has {memory / 1e9:.0f} GB."
            )
