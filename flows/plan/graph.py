"""Resolve an experiment in one pass: settings → facts → checks → stages. Imports no torch."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...rl_core.base.errors import InputError, suggest
from ...rl_core.usercode.memo import memoized_lookups
from ...tasks.stage import Stage, without_task
from ..settings.experiment import Experiment, ExperimentSource, load_experiment, running_user_code
from .checks import check_datasets, check_experiment
from .facts import Facts, gather_facts, with_env_defaults
from .inheritance import students_as_trained, with_inherited_acting, without_restated_architectures
from .no_effect import check_effects
from .stages import EACH_SEED
from .task_stages import build_stages


@dataclass(frozen=True)
class Graph:
    """An experiment that has passed its checks, and its stages."""

    experiment: Experiment
    facts: Facts
    stages: list[Stage]  # each after its inputs. Those that take the run's seed have EACH_SEED
    refreshed: set[str]  # the names of those to compute although they are cached
    variants: Sequence[Experiment]  # the others of its sweep or study

    def seeded(self, seed: int) -> list[Stage]:
        return [replace(s, seed=seed) if s.seed == EACH_SEED else s for s in self.stages]

    def check_datasets(self, made: Mapping[str, Path]) -> None:
        """What can be refused only once these datasets, by name, are made."""
        check_datasets(self.experiment, self.facts, made, self.variants)

    def for_present_hardware(self) -> "Graph":
        """Devices are in the keys, and a cluster's are known only once it is reached."""
        return replace(self, stages=build_stages(self.experiment, self.facts))


def load_graph(
    source: ExperimentSource,
    overrides: Sequence[str] = (),
    seeds: Sequence[int | str] | None = None,
    workspace: str | os.PathLike[str] | None = None,
    refresh: Sequence[str] = (),
) -> Graph:
    return resolve(load_experiment(source, overrides, seeds, workspace), refresh)


@memoized_lookups()
def resolve(
    experiment: Experiment,
    refresh: Sequence[str] = (),
    variants: Sequence[Experiment] = (),
    on_checked: Callable[[Experiment], None] | None = None,
) -> Graph:
    """All that can be refused before any work is refused here."""
    refreshed = {name for given in refresh for name in _stages_called(given, experiment)}
    with running_user_code(experiment.base):
        facts = gather_facts(experiment)
        experiment = with_env_defaults(experiment, facts.envs)
        students = students_as_trained(experiment, facts, imported={})
        check_experiment(experiment, facts, students)
        check_effects(experiment, students, facts.envs, {}, variants)
        if on_checked:  # hashing the stages' code takes a moment
            on_checked(experiment)
        experiment = without_restated_architectures(experiment, students)
        experiment = with_inherited_acting(experiment, facts)
        stages = build_stages(experiment, facts)
    return Graph(experiment, facts, stages, refreshed, variants)


def _stages_called(name: str, experiment: Experiment) -> list[str]:
    """The stage of this name, with each task's; or else all of this kind."""
    outline = experiment.outline
    if called := [stage for stage in outline if name in (stage, without_task(stage))]:
        return called
    kinds = {s.name: "datasets" if s.kind == "demos" else s.kind for s in outline.values()}
    if name not in kinds.values():
        hint = suggest(name, [*kinds, *kinds.values()])
        raise InputError(f"--refresh: there is no stage '{name}'. {hint}")
    return [stage for stage, kind in kinds.items() if kind == name]
