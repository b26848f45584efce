"""Refuse an algorithm that cannot take the actions, and datasets that do not fit a student."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from gymnasium import Space

from ...rl_core.algorithms import EXPERTS, STUDENTS
from ...rl_core.base.actions import ActionKind, action_kind
from ...rl_core.base.errors import InputError
from ...rl_core.base.expert_config import ExpertConfig
from ...rl_core.base.parsing import about
from ...rl_core.base.student_config import ALWAYS_THERE, FROM_REWARDS, StudentConfig
from ...rl_core.experts.load_config import LoadConfig
from ..settings.experiment import Experiment
from .facts import Facts
from .inheritance import students_as_trained
from .no_effect import check_against_data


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
    if (
        isinstance(config, StudentConfig)
        and "logits" in config.batch_columns
        and kind != "discrete"
    ):
        key = "labels" if config.labels == "probabilities" else "algo"
        raise InputError(f"{place}.{key}: learning from probabilities needs Discrete actions.")


def check_datasets(
    experiment: Experiment, facts: Facts, made: Mapping[str, Path], variants: Sequence[Experiment]
) -> None:
    """For the datasets that are made so far, before their students train. It reads no steps."""
    needed = {name for student in experiment.students.values() for name in student.batch_columns}
    if not facts.sources and needed <= ALWAYS_THERE | FROM_REWARDS:
        return  # recorded demos have the env's schema, rewards and endings

    from ...artifacts.datasets.reader import open_dataset  # slow to import

    datasets = {name: open_dataset(path) for name, path in made.items()}
    for name, dataset in datasets.items():
        owner = f"the dataset '{name}'"
        columns = [*dataset.extras, "rewards"] if dataset.has_rewards else dataset.extras
        for student, config in experiment.students.items():
            if name in config.datasets:
                check_actions(f"students.{student}", config, dataset.action_space, owner)
                with about(f"students.{student}"):
                    config.require_columns(columns, dataset.endings, owner)
    schemas = {name: dataset.schema for name, dataset in datasets.items()}
    students = students_as_trained(experiment, facts, schemas)
    check_against_data(experiment, students, datasets, variants)


def _takes(config: type[ExpertConfig | StudentConfig], kind: ActionKind) -> bool:
    return {"discrete": config.discrete, "continuous": config.continuous}.get(
        kind, config.composite
    )
