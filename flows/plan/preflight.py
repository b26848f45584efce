"""Refuse, before any training, an experiment that cannot work in its env."""

import contextlib
import re
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from ...rl_core.algorithms import EXPERTS, STUDENTS
from ...rl_core.base.errors import InputError
from ...rl_core.base.expert_config import ExpertConfig
from ...rl_core.base.machine import usable_memory
from ...rl_core.base.monitor import Monitor, warnings_to
from ...rl_core.base.packing import Packer
from ...rl_core.base.parsing import about
from ...rl_core.base.policy import RandomPolicy
from ...rl_core.base.schema import Schema
from ...rl_core.base.spaces import is_image
from ...rl_core.base.student_config import StudentConfig
from ...rl_core.envs.config import EnvConfig
from ...rl_core.envs.goals import Goals
from ...rl_core.envs.independence import check_independence
from ...rl_core.envs.making import frame_stack, make_env
from ...rl_core.envs.pool import EnvPool
from ...rl_core.experts.load_config import LoadConfig
from ...rl_core.experts.replay_config import ReplayConfig
from ...rl_core.rollout.evaluation_config import EvaluationConfig
from ...rl_core.rollout.rollouts import evaluate
from ...rl_core.students.chunk_config import ChunkConfig
from ...rl_core.students.supervised_config import SupervisedConfig
from ...rl_core.usercode.references import load_reference
from ...rl_core.usercode.sources import is_reference, locate
from ..settings.experiment import Demos, Experiment
from .facts import Facts, has_function_expert
from .suitability import check_actions


def check_experiment(
    experiment: Experiment, facts: Facts, students: Mapping[str, StudentConfig]
) -> None:
    """`students` are as they will be trained, with their inits' architectures."""
    for name, student in experiment.students.items():
        _check_student(f"students.{name}", student, experiment)
    if not (experiment.env and facts.env):
        return
    env, schema = experiment.env, facts.env.student
    if experiment.expert:
        _check_expert(experiment.expert, experiment, env.for_expert(), facts.env.expert)
    for name, dataset in experiment.all_datasets.items():
        if not dataset.source:
            _check_recording(experiment.outline[name].table, dataset, experiment)
            _check_changes(experiment.outline[name].table, env, dataset.env_kwargs)
    for name, student in students.items():
        _check_student_in_env(f"students.{name}", student, env, schema)
    for name, protocol in experiment.evaluation.protocols.items():
        _check_changes(f"evaluation.protocols.{name}", env, protocol.env_kwargs)
    if not experiment.expert:
        _check_by_rollouts(env.for_student(), experiment.evaluation)


def _check_expert(
    config: ExpertConfig, experiment: Experiment, env: EnvConfig, schema: Schema
) -> None:
    check_actions("expert", config, schema.action_space, env.id)
    stack = frame_stack(env) if is_image(schema.observation_space) else 1
    _check_size("expert", config, Packer(schema.observation_space), stack)
    _check_changes("expert", env, config.env_kwargs)
    if isinstance(config, LoadConfig) and has_function_expert(experiment):
        with about("expert.source"):
            _check_reference(config.source, experiment.base)
    if isinstance(config, ReplayConfig):
        _check_warmup(config)
        if config.her:
            with contextlib.closing(make_env(env)) as made, about("expert.her"):
                Goals(made)


def _check_recording(place: str, dataset: Demos, experiment: Experiment) -> None:
    policy = experiment.policies[dataset.policy]
    if dataset.needs_snapshots and isinstance(policy, LoadConfig | StudentConfig):
        who = "a loaded expert" if isinstance(policy, LoadConfig) else "a student"
        if dataset.replay:
            raise InputError(f"{place}.replay: {who} has no training episodes. Use {place}.mix.")
        raise InputError(f"{place}.mix: {who} has no earlier checkpoint. Use noise.")


def _check_warmup(config: ReplayConfig) -> None:
    budget = config.max_steps - config.discarded_steps
    less = ", less the other starts' steps" if config.trials > 1 else ""
    for key in ("warmup_steps", "batch_size"):
        if (steps := getattr(config, key) or 0) >= budget:
            raise InputError(
                f"expert.{key}: updates begin after {steps:,} steps, which leaves none of "
                f"max_steps{less} ({budget:,}) to train in. Lower it, or raise expert.max_steps."
            )


def _check_student(place: str, config: StudentConfig, experiment: Experiment) -> None:
    validation = config.validation
    if experiment.env is None and (validation.episodes or validation.stop_return is not None):
        raise InputError(f"{place}.validation: running episodes needs an [env].")
    if config.init == "expert" and has_function_expert(experiment):
        raise InputError(f"{place}.init: the expert is a function, with no weights to start from.")
    encoder = config.encoder if isinstance(config, SupervisedConfig) else None
    for reference in config.code_references():
        with about(f"{place}.encoder" if reference == encoder else place):
            _check_reference(reference, experiment.base)
    for name in config.datasets if "logits" in config.batch_columns else ():
        dataset, need = experiment.all_datasets[name], f"{place}: it needs an expert's logits"
        if dataset.source:
            continue
        if dataset.policy == "expert" and has_function_expert(experiment):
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
    check_actions(place, config, schema.action_space, env.id)
    _check_size(place, config, Packer(schema.observation_space), 1)
    _check_changes(f"{place}.validation", env, config.validation.env_kwargs)


def _check_reference(reference: str, base: Path) -> None:
    """Its code is run only if its name cannot be seen in it, as that may import torch."""
    if not is_reference(reference):
        raise InputError(f"'{reference}' should read like my_file.py:Name.")
    module, name = locate(reference, base), re.escape(reference.rpartition(":")[2])
    text = module.file.read_text(errors="replace") if module and module.file else ""
    if not re.search(rf"(?m)^(def|class) {name}\b", text):
        load_reference(reference)


def _check_changes(place: str, env: EnvConfig, kwargs: Mapping[str, Any]) -> None:
    if kwargs:
        with about(f"{place}.env_kwargs"):
            make_env(env.with_kwargs(kwargs)).close()


def _check_by_rollouts(config: EnvConfig, evaluation: EvaluationConfig) -> None:
    """What an expert's stage finds at once. With none, it would be found after the students."""
    with warnings_to(Monitor()), contextlib.chdir(config.base):  # the evaluations will warn
        check_independence(config)
        if evaluation.score not in ("return", "max_reward"):
            with EnvPool(config) as pool:
                policy = RandomPolicy(pool.observation_space, pool.action_space)
                evaluate(pool, policy, [evaluation.seed], score=evaluation.score)


def _check_size(
    place: str, config: ExpertConfig | StudentConfig, packer: Packer, stack: int
) -> None:
    """Lower bounds on memory, which catch only what could never fit."""
    settings = config.model_dump() if config.algo in {*EXPERTS, *STUDENTS} else {}
    row = packer.size * packer.dtype().itemsize
    layers = (*settings.get("hidden", ()), *settings.get("head_hidden", ()))
    width, blocks = settings.get("width", 0), settings.get("blocks", 0)
    batch = settings.get("batch_size", 0) * settings.get("context", 1)
    needs = {
        # Weights, gradients and Adam's two moments, at four bytes each.
        "hidden": 16 * sum(a * b for a, b in pairwise(layers)),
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
