"""Refuse settings that can have no effect. Imports no torch.

One that `--set` or a sweep switches off is accepted: it has its effect in the file as written, or
in another variant. The rules for a student alone, which `fit` shares, are in rl_core/no_effect.py.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ...rl_core.algorithms import EXPERTS
from ...rl_core.base.config import Config
from ...rl_core.base.errors import InputError
from ...rl_core.base.expert_config import ExpertConfig
from ...rl_core.base.student_config import StudentConfig
from ...rl_core.experts.dqn_config import DQNConfig
from ...rl_core.experts.load_config import LoadConfig
from ...rl_core.experts.ppo_config import BasePPOConfig
from ...rl_core.experts.replay_config import ReplayConfig
from ...rl_core.experts.sac_config import SACConfig
from ...rl_core.no_effect import Rules, given, has_images, refusals, space_rules, student_rules
from ..settings.dataset_config import EDITS, Demos
from ..settings.experiment import Experiment, load_experiment
from ..settings.overrides import RECORDING
from .facts import EnvViews, env_views, has_function_expert, has_scripted_expert, with_env_defaults
from .inheritance import Students

if TYPE_CHECKING:
    from ...artifacts.datasets.reader import Dataset

Datasets = Mapping[str, "Dataset"]  # those that are made so far
Envs = Mapping[str, EnvViews | None]  # by the names of `Experiment.each_task`


def check_effects(
    experiment: Experiment,
    students: Students,
    envs: Envs,
    datasets: Datasets,
    variants: Sequence[Experiment],
) -> None:
    def unused_in(other: Experiment) -> dict[str, str]:
        views, own = {}, experiment.each_task
        for name, alone in other.each_task.items():
            is_same = name in own and alone.env == own[name].env
            views[name] = envs[name] if is_same else env_views(alone)
        ours, theirs = experiment.all_datasets, other.all_datasets
        shared = {name: data for name, data in datasets.items() if theirs.get(name) == ours[name]}
        return _unused_in_tasks(with_env_defaults(other, views), other.students, views, shared)

    for key, message in _unused_in_tasks(experiment, students, envs, datasets).items():
        others = _others_with(key, experiment, variants)
        with contextlib.suppress(InputError):  # the file as written may not work at all
            if any(key not in unused_in(other) for other in others):
                continue
        raise InputError(message)


def _others_with(
    key: str, experiment: Experiment, variants: Sequence[Experiment]
) -> Iterator[Experiment]:
    """The variants that give this setting too, and the file as written if the value is its own."""
    yield from (variant for variant in variants if _values(variant, key))
    if experiment.origin.overrides:
        written = load_experiment(experiment.origin.source)
        values = list(_values(written, key).values())
        if all(value in values for value in _values(experiment, key).values()):
            yield written


def _values(experiment: Experiment, key: str) -> dict[str, Any]:
    """By the tasks that give this setting."""
    values = {name: given(alone, key) for name, alone in experiment.each_task.items()}
    return {name: value for name, value in values.items() if value is not None}


def _unused_in_tasks(
    experiment: Experiment, students: Students, envs: Envs, datasets: Datasets
) -> dict[str, str]:
    """A setting that tasks share need have its effect in only one of them."""
    each, found = experiment.each_task, {}
    unused = {name: _unused(alone, students, envs[name], datasets) for name, alone in each.items()}
    for key in dict.fromkeys(key for messages in unused.values() for key in messages):
        first, *_ = givers = list(_values(experiment, key))
        if all(key in unused[name] for name in givers):
            found[key] = ("" if len(givers) == len(each) else f"tasks.{first}.") + unused[first][
                key
            ]
    if experiment.tasks and not experiment.students:
        found |= refusals(experiment, iter([("promotion", "there is no student", "add one")]))
    return found


def _unused(
    experiment: Experiment, students: Students, env: EnvViews | None, datasets: Datasets
) -> dict[str, str]:
    """By key, a message for each setting that is given and has no effect."""
    found = refusals(experiment, _whole_graph(experiment))
    found |= refusals(experiment, _evaluation(experiment, datasets))
    for name, dataset in experiment.all_datasets.items():
        table = experiment.outline[name].table
        found |= refusals(experiment, _dataset(dataset, table, experiment), f"{table}.")
    if env and experiment.expert:
        found |= refusals(experiment, _expert(experiment.expert, env, experiment), "expert.")
    for name, student in students.items():
        rules = _student(student, experiment, env, datasets)
        found |= refusals(experiment, rules, f"students.{name}.")
    return found


def _whole_graph(experiment: Experiment) -> Rules:
    expert, students = experiment.expert, experiment.students
    if expert and not students:
        why = "an expert does not learn from demos, and there is no student"
        yield "demos.source", why, "add one, such as [students.bc]"
    if not expert:
        yield "env.expert_observe", "there is no expert", ""
    if not (expert or students):
        yield "promotion", "no policy is trained", "add a student, such as [students.bc]"
    seeded = [
        *(policy for policy in experiment.policies.values() if not isinstance(policy, LoadConfig)),
        *(
            data
            for data in experiment.all_datasets.values()
            if data.is_recorded and not data.replay
        ),
    ]
    if all(stage.seed is not None for stage in seeded):
        yield "seeds", "each stage that draws random numbers has its own `seed`", "remove theirs"
    if experiment.schedule and experiment.schedule.interval:
        yield "schedule.timezone", "an interval is the same in any zone", "use cron"


def _evaluation(experiment: Experiment, datasets: Datasets) -> Rules:
    estimate = experiment.estimate
    if not estimate.enabled:
        yield _keys("estimate.", estimate, but="enabled"), "estimate.enabled is false", ""
    elif experiment.env:
        yield "estimate", "it is for experiments with no [env] to evaluate in", ""
    elif not experiment.students:
        yield "estimate", "there is no student", "add one, such as [students.bc]"
    if experiment.env:
        yield "promotion.on_estimates", "policies are evaluated in the env, and not estimated", ""
    else:
        keys = _keys("evaluation.", experiment.evaluation) + " promotion.episodes"
        yield keys, "no episode is run without an env", "add an [env]"
        if not estimate.enabled:
            yield "promotion", "no policy gets a score", "remove estimate.enabled"
    logs = [s.inputs["demos"] for s in experiment.outline.values() if s.kind == "estimate"]
    if logs and all(name in datasets and not datasets[name].has_rewards for name in logs):
        way_on = f"name them with {experiment.outline[logs[0]].table}.options.reward_key"
        yield "promotion estimate", "these demos record no rewards", way_on


def _dataset(config: Demos, table: str, experiment: Experiment) -> Rules:
    if config.from_:
        keys = _keys("", config).split()
        keys = " ".join(
            key for key in keys if key not in (*EDITS, "from_", "successful", "options")
        )
        keys += " " + _keys("options.", config.options)
        yield keys, f"the episodes come from {table}.from", ""
        return
    yield " ".join(EDITS), f"it is for curating, and there is no {table}.from", "set one"
    if config.source:
        keys = " ".join(RECORDING) + " num_envs processes threads device"
        yield keys, f"it is for recording, and the demos come from {table}.source", ""
        if not config.options.steps:
            yield "seed", f"all of {table}.source is imported", ""
        return
    keys = "where_from " + _keys("options.", config.options)
    yield keys, f"there is no {table}.source", "set one"
    if config.replay:
        why = f"{table}.replay takes the episodes of the expert's training"
        yield "mix sample env_kwargs seed", why, f"remove {table}.replay"
    if config.episodes:
        yield "steps", f"{table}.episodes takes its place", ""
    if len(config.mix) == 1 and config.mix[0].share != 1:
        yield "mix", "a share splits the steps between levels, and there is one", "add a level"
    if not any(level.sample is None and not level.temperature for level in config.mix):
        yield "sample", f"each level of {table}.mix says whether it samples", ""
    if config.policy == "expert" and has_function_expert(experiment):
        keys = "sample mix" if any(level.samples(False) for level in config.mix) else "sample"
        yield keys, "a function cannot sample", "use a level's noise"


def _expert(config: ExpertConfig, env: EnvViews, experiment: Experiment) -> Rules:
    if isinstance(config, LoadConfig):
        keys = "seed max_steps starts start_steps num_envs clip_rewards return_ends_at"
        keys += " average_weights validation.every validation.margin"
        yield keys, "a loaded expert is not trained", ""
        if not has_function_expert(experiment):
            yield "files", "it is for a function, and expert.source is a model", ""
        if has_scripted_expert(experiment):
            yield "files trust", "a scripted expert is a part of the env", "use env.files"
    if config.target_return is None and config.target_score is None:
        yield "validation.margin", "there is no target", "set target_return or target_score"
    if config.starts == 1:
        yield "start_steps", "there is one start", "raise expert.starts"
    elif config.trials == 1:
        yield "starts", "only one start fits in half of max_steps", "lower expert.start_steps"
    if config.algo not in EXPERTS:
        return
    if not has_images(env.expert.observation_space):
        yield "channels", "the expert's observations hold no image", ""
    if isinstance(config, BasePPOConfig) and not (config.hidden or config.head_hidden):
        yield "activation", "there is no hidden layer", "add one to hidden"
    if isinstance(config, ReplayConfig):
        if config.episodes_per_round:
            yield "steps_per_round", "episodes_per_round takes its place", ""
        if config.her and config.n_step > 1:
            yield "n_step", "hindsight replay takes one step at a time", "remove expert.her"
    if isinstance(config, SACConfig) and not config.epsilon:
        yield "epsilon_hold_steps", "no random action follows the warm-up", "raise expert.epsilon"
    if isinstance(config, DQNConfig):
        if config.epsilon_start == config.epsilon_end:
            yield "epsilon_decay_steps", "epsilon_start equals epsilon_end", ""
        if experiment.env and experiment.env.action_mask and config.hold_steps > 1:
            yield "hold_steps", "no action is held under env.action_mask", ""


def _student(
    config: StudentConfig, experiment: Experiment, env: EnvViews | None, datasets: Datasets
) -> Rules:
    yield from student_rules(config)
    if isinstance(config.datasets, Mapping) and len(config.datasets) == 1:
        for name in (name for name, share in config.datasets.items() if share != 1):
            why = "shares split a batch between datasets, and there is one"
            yield f"datasets.{name}", why, "add another"
    if config.init is None or config.init in experiment.policies:
        yield "trust", "it is for an `init` that is a model from elsewhere", ""
    tables = [experiment.all_datasets[name] for name in config.datasets]
    if all(table.is_recorded for table in tables):
        yield "unknown_endings", "recorded demos say how each episode ended", ""
        noisy = any(level.noise for table in tables for level in table.mix)
        if config.labels == "intended" and not noisy:
            yield "labels", "the demos are recorded without noise", "add noise in their mix"
    if env:
        yield from space_rules(config, env.student.observation_space, env.student.action_space)
    if all(name in datasets for name in config.datasets):
        own = [datasets[name] for name in config.datasets]
        if config.labels == "intended" and not any("intended_actions" in d.extras for d in own):
            yield "labels", "these demos record no intended actions", ""
        if env is None:
            yield from space_rules(config, own[0].observation_space, own[0].action_space)


def _keys(prefix: str, table: Config, but: str = "") -> str:
    return " ".join(prefix + name for name in type(table).model_fields if name != but)
