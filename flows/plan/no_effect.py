"""Refuse settings that can have no effect. Imports no torch.

A value is accepted if it is the default, or only says what happens anyway. So is one that `--set`
or a sweep switches off: it has its effect in the file as written, or in another variant.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from gymnasium import Space
from gymnasium.spaces import Box

from ...rl_core.algorithms import EXPERTS, STUDENTS
from ...rl_core.base.actions import option_counts
from ...rl_core.base.config import Config
from ...rl_core.base.errors import InputError
from ...rl_core.base.expert_config import ExpertConfig
from ...rl_core.base.spaces import is_image, leaves
from ...rl_core.base.student_config import StudentConfig
from ...rl_core.envs.config import EnvConfig
from ...rl_core.envs.making import make_env
from ...rl_core.experts.dqn_config import DQNConfig
from ...rl_core.experts.load_config import LoadConfig
from ...rl_core.experts.replay_config import ReplayConfig
from ...rl_core.students.chunk_config import ChunkConfig
from ...rl_core.students.dt_config import DTConfig
from ...rl_core.students.iql_config import IQLConfig
from ...rl_core.students.supervised_config import ParallelConfig, SupervisedConfig
from ...rl_core.students.td3bc_config import TD3BCConfig
from ...rl_core.usercode.sources import is_reference
from ..settings.experiment import RECORDING, Experiment

if TYPE_CHECKING:
    from ...artifacts.datasets.reader import Dataset

# Keys within a table, parted by spaces; why they do nothing; and what would make them work, or "".
Rules = Iterator[tuple[str, str, str]]
Tables = Iterator[tuple[str, Rules]]  # each table's prefix, and its rules


def check_settings(experiment: Experiment) -> None:
    """Call it once the env is known to work."""
    _refuse(experiment, _by_settings)


def check_against_demos(experiment: Experiment, demos: "Dataset") -> None:
    """What shows only once `demos.source` is imported."""
    _refuse(experiment, partial(_by_demos, demos=demos))


def _refuse(experiment: Experiment, tables: Callable[[Experiment], Tables]) -> None:
    def unused(variant: Experiment) -> dict[str, str]:
        return {
            prefix + key: f"this has no effect, as {why}. Remove it{way_on and ', or '}{way_on}."
            for prefix, rules in tables(variant)
            for keys, why, way_on in rules
            for key in keys.split()
            if _given(variant, prefix + key) is not None
        }

    for key, message in unused(experiment).items():
        same = (e for e in experiment.alternatives() if _given(e, key) == _given(experiment, key))
        with contextlib.suppress(InputError):  # the file as written may not work at all
            if any(key not in unused(other) for other in same):
                continue
        raise InputError(f"{key}: {message}")


def _given(experiment: Experiment, key: str) -> Any:
    """A setting's value, or None if it is left at its default. A table counts once it is there."""
    value: Any = experiment
    for name in key.split("."):
        if isinstance(value, Mapping):
            value = value.get(name)
        elif isinstance(value, Config) and name in value.model_fields_set:
            default, value = type(value).model_fields[name].default, getattr(value, name)
            value = None if value == default and not isinstance(value, Config) else value
        else:
            return None
    return value


def _by_settings(experiment: Experiment) -> Tables:
    env = experiment.env
    yield "", _whole_chain(experiment)
    yield "", _judging(experiment)
    yield "demos.", _demos(experiment)
    if env and experiment.expert:
        yield "expert.", _expert(experiment.expert, env)
    spaces = _spaces(env.for_student()) if env and experiment.students else None
    for name, student in experiment.students.items():
        if student.algo in STUDENTS:  # a user's learner may read any setting
            yield f"students.{name}.", _student(student, experiment)
            if spaces:
                yield f"students.{name}.", _student_in_spaces(student, *spaces)
        yield f"students.{name}.validation.", _validation(student)


def _by_demos(experiment: Experiment, demos: "Dataset") -> Tables:
    if experiment.demos.source:
        yield "", _imported(experiment, demos)
    if experiment.env is None:
        spaces = demos.observation_space, demos.action_space
        for name, student in experiment.students.items():
            if student.algo in STUDENTS:
                yield f"students.{name}.", _student_in_spaces(student, *spaces)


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
    if experiment.env is None:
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
    if isinstance(expert, LoadConfig) and is_reference(expert.source):
        sampling = any(level.samples(False) for level in demos.mix)
        yield "sample" + " mix" * sampling, "a function cannot sample", "use a level's noise"


def _expert(config: ExpertConfig, env: EnvConfig) -> Rules:
    if isinstance(config, LoadConfig):
        keys = "seed max_steps starts start_steps num_envs clip_rewards return_ends_at"
        keys += " average_weights validation.every validation.margin"
        yield keys, "a loaded expert is not trained", ""
        if not is_reference(config.source):
            yield "files", "it is for a function, and expert.source is a model", ""
    if config.target_return is None and config.target_score is None:
        yield "validation.margin", "there is no target", "set target_return or target_score"
    if config.starts == 1:
        yield "start_steps", "there is one start", "raise expert.starts"
    elif config.trials == 1:
        yield "starts", "only one start fits in half of max_steps", "lower expert.start_steps"
    if config.algo not in EXPERTS:
        return
    if "channels" in config.model_fields_set and not _has_images(_spaces(env.for_expert())[0]):
        yield "channels", "the expert's observations hold no image", ""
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


def _student(config: StudentConfig, experiment: Experiment) -> Rules:
    demos = experiment.demos
    if config.labels != "probabilities" and "logits" not in config.needs:
        why = "this student does not learn from the expert's logits"
        yield "temperature tie_weight", why, "set labels = 'probabilities'"
    if config.labels == "intended" and "logits" in config.needs:
        yield "labels", f"'{config.algo}' learns from the expert's logits", ""
    if not demos.source:
        yield "unknown_endings", "recorded demos say how each episode ended", ""
        if config.labels == "intended" and not any(level.noise for level in demos.mix):
            yield "labels", "the demos are recorded without noise", "add noise in demos.mix"
    if config.algo in ("td3bc", "cql"):
        yield "loss", f"'{config.algo}' has a loss of its own", ""
    if isinstance(config, SupervisedConfig) and config.encoder:
        yield "channels differences", "it is for our encoder, which `encoder` replaces", ""
    if isinstance(config, ParallelConfig) and config.nodes == 1:
        yield "rendezvous", "there is one node", "raise nodes"
    if isinstance(config, ChunkConfig) and config.history == 1:
        yield "differences", "only one observation is seen", "raise history"
    if isinstance(config, DTConfig) and not config.best_return:
        yield "expectile", "best_return is false", ""
    if isinstance(config, IQLConfig) and config.beta == 0:
        yield "expectile max_weight gamma tau", "all actions weigh the same at beta = 0", ""
    if isinstance(config, TD3BCConfig) and config.target_noise == 0:
        yield "noise_clip", "target_noise is 0", ""


def _student_in_spaces(config: StudentConfig, observations: Space, actions: Space) -> Rules:
    if not _has_images(observations):
        keys = "channels shift pooling backbone picture_history"
        yield keys, "the observations hold no image", ""
    if all(is_image(leaf) for _, leaf in leaves(observations)):
        yield "differences jitter", "it leaves images alone, and nothing else is observed", ""
    if not option_counts(actions):
        yield "sample", "it is for discrete actions, and these are continuous", ""
        if config.algo == "cql":
            yield "squash", "continuous CQL always ends in tanh", ""
        return
    yield "squash", "it is for actions that are all continuous", ""
    if not any(isinstance(leaf, Box) for _, leaf in leaves(actions)):
        yield "loss draws actor_lr", "it is for continuous actions, and these are discrete", ""


def _validation(config: StudentConfig) -> Rules:
    validation = config.validation
    if config.algo in STUDENTS and not isinstance(config, DTConfig):
        yield "target_return", "only a DT is asked for a return", "use validation.stop_return"
    if validation.episodes is None and validation.stop_return is None:
        keys = "max_episode_steps env_kwargs target_return" + " every" * (not validation.fraction)
        yield keys, "validation plays no episodes", "set validation.episodes"


def _keys(prefix: str, table: Config, but: str = "") -> str:
    return " ".join(prefix + name for name in type(table).model_fields if name != but)


def _spaces(config: EnvConfig) -> tuple[Space, Space]:
    with contextlib.closing(make_env(config)) as env:
        return env.observation_space, env.action_space


def _has_images(space: Space) -> bool:
    return any(is_image(leaf) for _, leaf in leaves(space))
