"""Refuse an algorithm that cannot take the actions, and datasets that do not fit a student."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gymnasium import Space

from ...artifacts.policies.description import schema_in
from ...rl_core.algorithms import EXPERTS, STUDENTS
from ...rl_core.base.actions import ActionKind, action_kind
from ...rl_core.base.alignment import align, merge_schemas
from ...rl_core.base.errors import InputError
from ...rl_core.base.expert_config import ExpertConfig
from ...rl_core.base.parsing import about
from ...rl_core.base.schema import Schema
from ...rl_core.base.student_config import StudentConfig
from ...rl_core.experts.load_config import LoadConfig
from ..settings.experiment import Experiment
from .facts import Facts
from .no_effect import check_against_data

if TYPE_CHECKING:
    from ...artifacts.datasets.reader import Dataset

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
    labels = ["logits"] if config.labels == "probabilities" else []
    return {*config.needs, *labels} - ALWAYS


def check_schemas(experiment: Experiment, facts: Facts, imported: Mapping[str, Schema]) -> None:
    """Each student's datasets must align with its init, or else with one another.

    What is not known yet is left out, and so checked by a later call.
    """
    known = dict(imported)  # by stage. A student's is the one that it will have
    for name, stage in experiment.outline.items():
        if facts.env and stage.kind == "expert" and not facts.expert:
            known[name] = facts.env.expert
        elif facts.expert and stage.kind == "expert" and facts.expert.description:
            known[name] = schema_in(facts.expert.description)
        elif facts.env and stage.kind == "demos" and name not in facts.sources:
            known[name] = facts.env.student
        elif stage.kind == "student":
            config, stored = experiment.students[name], facts.inits.get(name)
            datasets = {f"the dataset '{d}'": known[d] for d in config.datasets if d in known}
            if stored and stored.description:
                known[name] = schema_in(stored.description)
            elif config.init in known:
                known[name] = known[stage.inputs["init"]]
            if name in known:
                with about(f"{stage.table}.init"):
                    env = {"the env": facts.env.student} if facts.env else {}
                    for owner, schema in (env | datasets).items():
                        align(schema, known[name], (owner, "the init"))
            elif datasets and config.init is None:
                with about(f"{stage.table}.datasets"):
                    known[name] = merge_schemas(datasets)
        elif stage.kind == "estimate" and {*stage.inputs.values()} <= known.keys():
            logs, policy = stage.inputs["demos"], stage.inputs["policy"]
            with about("estimate.dataset"):
                align(known[logs], known[policy], (f"the dataset '{logs}'", f"'{policy}'"))


def check_datasets(
    experiment: Experiment, facts: Facts, made: Mapping[str, Path], variants: Sequence[Experiment]
) -> None:
    """For the datasets that are made so far, before their students train. It reads no steps."""
    students = experiment.students
    if not (facts.sources or any(columns_for(s) - FROM_REWARDS for s in students.values())):
        return  # recorded demos have the env's schema, rewards and endings

    from ...artifacts.datasets.reader import open_dataset  # slow to import

    datasets = {name: open_dataset(path) for name, path in made.items()}
    check_schemas(experiment, facts, {name: data.schema for name, data in datasets.items()})
    for student, config in students.items():
        for name in (name for name in config.datasets if name in datasets):
            owner = "these demos" if name == "demos" else f"the demos of '{name}'"
            _check_dataset(f"students.{student}", config, datasets[name], owner)
    check_against_data(experiment, datasets, variants)


def _check_dataset(place: str, config: StudentConfig, dataset: "Dataset", owner: str) -> None:
    check_actions(place, config, dataset.action_space, owner)
    columns = {*dataset.extras, *(FROM_REWARDS if dataset.has_rewards else ())}
    if missing := columns_for(config) - columns:
        lacking = "rewards" if missing & FROM_REWARDS else min(missing)
        raise InputError(
            f"{place}: '{config.algo}' needs {lacking}, which {owner} do not record. "
            "Plain 'bc' needs only their actions."
        )
    unknown = (dataset.endings == "unknown").mean() > 0.5 and not config.assumed_ending()
    if "terminated" in config.needs and unknown:
        can_assume = type(config).assumed_ending is not StudentConfig.assumed_ending
        way_on = " Set its unknown_endings to 'terminated' or 'truncated'." if can_assume else ""
        raise InputError(
            f"{place}: '{config.algo}' needs to know how episodes ended, which most of {owner} "
            f"do not record.{way_on}"
        )
    if not dataset.has_rewards:
        with about(place):
            config.choose_episodes(dataset.lengths.tolist(), None)


def _takes(config: type[ExpertConfig | StudentConfig], kind: ActionKind) -> bool:
    return {"discrete": config.discrete, "continuous": config.continuous}.get(
        kind, config.composite
    )
