"""Refuse settings that can have no effect. Imports no torch.

One that `--set` or a sweep switches off is accepted: it has its effect in the file as written, or
in another variant. The rules for a student alone, which `fit` shares, are in rl_core/no_effect.py.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from gymnasium import Space

from ...rl_core.algorithms import EXPERTS
from ...rl_core.base.config import Config
from ...rl_core.base.errors import InputError
from ...rl_core.base.expert_config import ExpertConfig
from ...rl_core.base.student_config import StudentConfig
from ...rl_core.envs.config import EnvConfig
from ...rl_core.envs.making import make_env
from ...rl_core.experts.clipped_config import ClippedConfig
from ...rl_core.experts.dqn_config import DQNConfig
from ...rl_core.experts.load_config import LoadConfig
from ...rl_core.experts.replay_config import ReplayConfig
from ...rl_core.no_effect import Rules, given, has_images, refusals, space_rules, student_rules
from ..settings.experiment import RECORDING, Demos, Experiment
from .expert_source import is_function

if TYPE_CHECKING:
    from ...artifacts.datasets.reader import Dataset

Tables = Iterator[tuple[str, Rules]]  # each table's prefix, and its rules


def check_settings(experiment: Experiment) -> None:
    """Call it once the env is known to work."""
    _refuse(experiment, _by_settings)


def check_against_demos(experiment: Experiment, demos: "Dataset") -> None:
    """What shows only once `demos.source` is imported."""
    _refuse(experiment, partial(_by_demos, demos=demos))


def _refuse(experiment: Experiment, tables: Callable[[Experiment], Tables]) -> None:
    def unused(variant: Experiment) -> dict[str, str]:
        found = (refusals(variant, rules, prefix) for prefix, rules in tables(variant))
        return {key: message for messages in found for key, message in messages.items()}

    for key, message in unused(experiment).items():
        same = (e for e in experiment.alternatives() if given(e, key) == given(experiment, key))
        with contextlib.suppress(InputError):  # the file as written may not work at all
            if any(key not in unused(other) for other in same):
                continue
        raise InputError(message)


def _by_settings(experiment: Experiment) -> Tables:
    env = experiment.env
    yield "", _whole_chain(experiment)
    yield "", _judging(experiment)
    yield "demos.", _demos(experiment)
    if env and experiment.expert:
        yield "expert.", _expert(experiment.expert, env, experiment)
    spaces = _spaces(env.for_student()) if env and experiment.students else None
    for name, student in experiment.students.items():
        yield f"students.{name}.", student_rules(student)
        if spaces:
            yield f"students.{name}.", space_rules(student, *spaces)
        if not experiment.demos.source:
            yield f"students.{name}.", _on_recorded_demos(student, experiment.demos)


def _by_demos(experiment: Experiment, demos: "Dataset") -> Tables:
    if experiment.demos.source:
        yield "", _imported(experiment, demos)
    if experiment.env is None:
        spaces = demos.observation_space, demos.action_space
        for name, student in experiment.students.items():
            yield f"students.{name}.", space_rules(student, *spaces)


def _whole_chain(experiment: Experiment) -> Rules:
    expert, demos, students = experiment.expert, experiment.demos, experiment.students
    if expert and not students:
        why = "an expert does not learn from demos, and there is no student"
        yield "demos.source", why, "add one, such as [students.bc]"
    if not expert:
        yield "env.expert_observe", "there is no expert", ""
    if not (expert or students):
        yield "promotion", "no policy is trained", "add a student, such as [students.bc]"
    seeded = [*students.values(), *([] if demos.source or demos.replay else [demos])]
    seeded += [expert] if expert and not isinstance(expert, LoadConfig) else []
    if all(stage.seed is not None for stage in seeded):
        yield "seeds", "each stage that draws random numbers has its own `seed`", "remove theirs"
    if experiment.schedule and experiment.schedule.interval:
        yield "schedule.timezone", "an interval is the same in any zone", "use cron"


def _judging(experiment: Experiment) -> Rules:
    estimate = experiment.estimate
    if not estimate.enabled:
        keys = _keys("estimate.", estimate, but="enabled")
        yield keys, "estimate.enabled is false", ""
    elif experiment.env:
        yield "estimate", "it is for experiments with no [env] to play in", ""
    elif not experiment.students:
        yield "estimate", "there is no student", "add one, such as [students.bc]"
    if experiment.env:
        yield "promotion.on_estimates", "policies are played in the env, and not estimated", ""
    else:
        keys = _keys("evaluation.", experiment.evaluation) + " promotion.episodes"
        yield keys, "no episode is played without an env", "add an [env]"
        if not estimate.enabled:
            yield "promotion", "no policy gets a score", "remove estimate.enabled"


def _imported(experiment: Experiment, demos: "Dataset") -> Rules:
    if not demos.has_rewards and experiment.env is None:
        keys = "promotion estimate" if experiment.estimate.enabled else ""
        yield keys, "these demos record no rewards", "name them with demos.options.reward_key"
    for name, student in experiment.students.items():
        if student.labels == "intended" and "intended_actions" not in demos.extras:
            yield f"students.{name}.labels", "these demos record no intended actions", ""


def _demos(experiment: Experiment) -> Rules:
    demos, expert = experiment.demos, experiment.expert
    if demos.source:
        keys = " ".join(RECORDING) + " num_envs processes threads device"
        yield keys, "it is for recording, and the demos come from demos.source", ""
        if not demos.options.steps:
            yield "seed", "all of demos.source is imported", ""
        return
    yield "where_from " + _keys("options.", demos.options), "there is no demos.source", "set one"
    if demos.replay:
        why = "demos.replay takes the episodes as the expert played them"
        yield "mix sample env_kwargs seed", why, "remove demos.replay"
    if len(demos.mix) == 1 and demos.mix[0].share != 1:
        yield "mix", "a share splits the steps between levels, and there is one", "add a level"
    if not any(level.sample is None and not level.temperature for level in demos.mix):
        yield "sample", "each level of demos.mix says whether it samples", ""
    if isinstance(expert, LoadConfig) and is_function(expert, experiment):
        sampling = any(level.samples(False) for level in demos.mix)
        yield "sample" + " mix" * sampling, "a function cannot sample", "use a level's noise"


def _expert(config: ExpertConfig, env: EnvConfig, experiment: Experiment) -> Rules:
    if isinstance(config, LoadConfig):
        keys = "seed max_steps starts start_steps num_envs clip_rewards return_ends_at"
        keys += " average_weights validation.every validation.margin"
        yield keys, "a loaded expert is not trained", ""
        if not is_function(config, experiment):
            yield "files", "it is for a function, and expert.source is a model", ""
    if config.target_return is None and config.target_score is None:
        yield "validation.margin", "there is no target", "set target_return or target_score"
    if config.starts == 1:
        yield "start_steps", "there is one start", "raise expert.starts"
    elif config.trials == 1:
        yield "starts", "only one start fits in half of max_steps", "lower expert.start_steps"
    if config.algo not in EXPERTS:
        return
    if "channels" in config.model_fields_set and not has_images(_spaces(env.for_expert())[0]):
        yield "channels", "the expert's observations hold no image", ""
    if isinstance(config, ClippedConfig) and not (config.hidden or config.head_hidden):
        yield "activation", "there is no hidden layer", "add one to hidden"
    if isinstance(config, ReplayConfig):
        if config.episodes_per_round:
            yield "steps_per_round", "episodes_per_round takes its place", ""
        if config.her and config.n_step > 1:
            yield "n_step", "hindsight replay takes one step at a time", "remove expert.her"
    if isinstance(config, DQNConfig):
        if config.epsilon_start == config.epsilon_end:
            yield "epsilon_decay_steps", "epsilon_start equals epsilon_end", ""
        if env.action_mask and config.hold_steps > 1:
            yield "hold_steps", "no action is held under env.action_mask", ""


def _on_recorded_demos(config: StudentConfig, demos: Demos) -> Rules:
    yield "unknown_endings", "recorded demos say how each episode ended", ""
    if config.labels == "intended" and not any(level.noise for level in demos.mix):
        yield "labels", "the demos are recorded without noise", "add noise in demos.mix"


def _keys(prefix: str, table: Config, but: str = "") -> str:
    return " ".join(prefix + name for name in type(table).model_fields if name != but)


def _spaces(config: EnvConfig) -> tuple[Space, Space]:
    with contextlib.closing(make_env(config)) as env:
        return env.observation_space, env.action_space
