"""Refuse, before any training, an experiment that cannot work in its env."""

import contextlib
import re
import sys
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from ...artifacts.interop.source_checks import check_sources
from ...rl_core.algorithms import EXPERTS, STUDENTS
from ...rl_core.base.errors import InputError
from ...rl_core.base.expert_config import ExpertConfig
from ...rl_core.base.machine import usable_memory
from ...rl_core.base.monitor import Monitor, warnings_to
from ...rl_core.base.packing import Packer
from ...rl_core.base.policy import RandomPolicy
from ...rl_core.base.spaces import is_image
from ...rl_core.base.student_config import StudentConfig
from ...rl_core.envs.config import EnvConfig
from ...rl_core.envs.goals import Goals
from ...rl_core.envs.independence import check_independence, refuse_running_statistics
from ...rl_core.envs.making import frame_stack, make_env
from ...rl_core.envs.pool import EnvPool
from ...rl_core.experts.load_config import LoadConfig
from ...rl_core.experts.replay_config import ReplayConfig
from ...rl_core.rollout.evaluation_config import EvaluationConfig
from ...rl_core.rollout.rollouts import evaluate
from ...rl_core.students.supervised_config import SupervisedConfig
from ...rl_core.usercode.references import load_reference, starting_from
from ...rl_core.usercode.sources import is_reference, locate
from ..settings.experiment import Experiment
from .demo_sources import demo_paths
from .expert_source import is_function
from .no_effect import check_settings
from .suitability import check_actions, columns_for


def check_experiment(experiment: Experiment) -> None:
    # Standard output is kept for results, whatever the user's code prints.
    with starting_from(experiment.base), contextlib.redirect_stdout(sys.stderr):
        _check_demos(experiment)
        if isinstance(experiment.expert, ReplayConfig):
            _check_warmup(experiment.expert)
        for name, student in experiment.students.items():
            _check_student(f"students.{name}", student, experiment)
        if env := experiment.env:
            for name, protocol in experiment.evaluation.protocols.items():
                _check_changes(f"evaluation.protocols.{name}", env, protocol.env_kwargs)
            _check_in_env(experiment, env)
        check_settings(experiment)


@contextlib.contextmanager
def _about(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from error


def _check_demos(experiment: Experiment) -> None:
    demos, expert = experiment.demos, experiment.expert
    if demos.source:
        with _about("demos.source"):
            paths = demo_paths(experiment)
            if demos.where_from and (missing := [path for path in paths if not path.exists()]):
                raise InputError(f"There is no {missing[0]}. {demos.where_from}")
            check_sources(paths, demos.options)
    elif demos.replay and isinstance(expert, LoadConfig):
        raise InputError("demos.replay: a loaded expert has no training episodes. Use demos.mix.")
    elif isinstance(expert, LoadConfig) and any(level.checkpoint < 1 for level in demos.mix):
        raise InputError("demos.mix: a loaded expert has no earlier checkpoint. Use noise.")


def _check_warmup(config: ReplayConfig) -> None:
    budget = config.max_steps - config.discarded_steps
    less = ", less the other starts' steps" * (config.trials > 1)
    for key in ("warmup_steps", "batch_size"):
        if (steps := getattr(config, key) or 0) >= budget:
            raise InputError(
                f"expert.{key}: updates begin after {steps:,} steps, which leaves none of "
                f"max_steps{less} ({budget:,}) to train in. Lower it, or raise expert.max_steps."
            )


def _check_student(place: str, config: StudentConfig, experiment: Experiment) -> None:
    validation = config.validation
    if experiment.env is None and (validation.episodes or validation.stop_return is not None):
        raise InputError(f"{place}.validation: playing episodes needs an [env].")
    if config.needs_expert and experiment.expert is None:
        raise InputError(f"{place}.algo: '{config.algo}' needs an [expert] to ask.")
    encoder = config.encoder if isinstance(config, SupervisedConfig) else None
    for reference in config.code_references():
        with _about(f"{place}.encoder" if reference == encoder else place):
            _check_reference(reference, experiment.base)
    if "logits" in columns_for(config) and not experiment.demos.source:
        expert, need = experiment.expert, f"{place}: it needs an expert's logits"
        if isinstance(expert, LoadConfig) and is_function(expert, experiment):
            raise InputError(f"{need}, and a function gives none.")
        if experiment.demos.replay:
            raise InputError(f"{need}, and demos.replay records none.")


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
        with _about(f"{place}.env_kwargs"):
            make_env(env.with_kwargs(kwargs)).close()


def _check_in_env(experiment: Experiment, config: EnvConfig) -> None:
    with contextlib.closing(make_env(config.for_student())) as env:
        refuse_running_statistics(config, env)
        for name, student in experiment.students.items():
            check_actions(f"students.{name}", student, env.action_space, config.id)
            _check_size(f"students.{name}", student, Packer(env.observation_space), 1)
            _check_changes(f"students.{name}.validation", config, student.validation.env_kwargs)
    _check_changes("demos", config, experiment.demos.env_kwargs)
    if (expert := experiment.expert) is None:
        _check_by_playing(config.for_student(), experiment.evaluation)
        return
    _check_changes("expert", config.for_expert(), expert.env_kwargs)
    if isinstance(expert, LoadConfig) and is_function(expert, experiment):
        with _about("expert.source"):
            _check_reference(expert.source, experiment.base)
    with contextlib.closing(make_env(config.for_expert())) as env:
        check_actions("expert", expert, env.action_space, config.id)
        stack = frame_stack(config) if is_image(env.observation_space) else 1
        _check_size("expert", expert, Packer(env.observation_space), stack)
        if isinstance(expert, ReplayConfig) and expert.her:
            with _about("expert.her"):
                Goals(env)


def _check_by_playing(config: EnvConfig, evaluation: EvaluationConfig) -> None:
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
