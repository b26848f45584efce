"""Refuse an algorithm that cannot take the actions, or a student whose demos lack what it needs."""

from pathlib import Path

from gymnasium import Space

from ...rl_core.algorithms import EXPERTS, STUDENTS
from ...rl_core.base.actions import ActionKind, action_kind
from ...rl_core.base.errors import InputError
from ...rl_core.base.expert_config import ExpertConfig
from ...rl_core.base.student_config import StudentConfig
from ...rl_core.experts.load_config import LoadConfig
from ..settings.experiment import Experiment
from .no_effect import check_against_demos

# The columns that any demos give a student, and those that their rewards give.
ALWAYS = {"actions", "played_actions", "timesteps", "next_observations", "terminated"}
FROM_REWARDS = {"rewards", "returns_to_go"}


def check_actions(
    place: str, config: ExpertConfig | StudentConfig, space: Space, owner: str
) -> None:
    kind = action_kind(space)
    if not (isinstance(config, LoadConfig) or _takes(type(config), kind)):
        algorithms = EXPERTS if isinstance(config, ExpertConfig) else STUDENTS
        suited = [name for name, a in algorithms.items() if a.learner and _takes(a.config, kind)]
        named = type(space).__name__ if kind == "composite" else kind
        raise InputError(
            f"{place}.algo: '{config.algo}' does not suit the {named} actions of {owner}. "
            f"These do: {', '.join(suited)}."
        )
    if kind != "discrete" and isinstance(config, StudentConfig) and "logits" in columns_for(config):
        key = "labels" if config.labels == "probabilities" else "algo"
        raise InputError(f"{place}.{key}: learning from probabilities needs Discrete actions.")


def columns_for(config: StudentConfig) -> set[str]:
    """Those that it needs, and that demos may lack."""
    return {*config.needs, *["logits"] * (config.labels == "probabilities")} - ALWAYS


def check_demos(experiment: Experiment, path: Path) -> None:
    """For finished demos, before any student trains. It reads none of their steps."""
    students = experiment.students
    if not (
        experiment.demos.source or any(columns_for(s) - FROM_REWARDS for s in students.values())
    ):
        return  # recorded demos have the env's spaces, rewards and endings

    from ...artifacts.datasets.reader import open_dataset

    demos = open_dataset(path)
    columns = {*demos.extras, *(FROM_REWARDS if demos.has_rewards else ())}
    for name, config in students.items():
        place = f"students.{name}"
        check_actions(place, config, demos.action_space, "the demos")
        if missing := columns_for(config) - columns:
            lacking = "rewards" if missing & FROM_REWARDS else min(missing)
            raise InputError(
                f"{place}: '{config.algo}' needs {lacking}, which these demos do not record. "
                "Plain 'bc' needs only their actions."
            )
        unknown = (demos.endings == "unknown").mean() > 0.5 and not config.assumed_ending()
        if "terminated" in config.needs and unknown:
            can_assume = type(config).assumed_ending is not StudentConfig.assumed_ending
            raise InputError(
                f"{place}: '{config.algo}' needs to know how episodes ended, which most of "
                "these demos do not record."
                + can_assume
                * " Set its unknown_endings to 'terminated' or 'truncated'."
            )
        if not demos.has_rewards:
            try:
                config.choose_episodes(demos.lengths.tolist(), None)
            except InputError as error:
                raise InputError(f"{place}: {error}") from error
    check_against_demos(experiment, demos)


def _takes(config: type[ExpertConfig | StudentConfig], kind: ActionKind) -> bool:
    return {"discrete": config.discrete, "continuous": config.continuous}.get(
        kind, config.composite
    )
