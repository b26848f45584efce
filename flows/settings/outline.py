"""An experiment's stages by name, with their inputs. Every order of stages follows from these."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING, NamedTuple

from ...rl_core.base.errors import InputError, suggest
from ...tasks.stage import dataset_role, source_role, task_role, without_task
from .overrides import is_within, key_of

if TYPE_CHECKING:
    from .experiment import Experiment


class Outline(NamedTuple):
    name: str
    kind: str
    table: str  # of its own settings, such as "students.bc"
    inputs: dict[str, str]  # role -> the name of another stage
    task: str | None = None  # if it is one task's stage, which is named like `demos/TASK`

    @property
    def policy(self) -> str | None:
        """The one that it trains, records or scores."""
        if self.kind in ("expert", "student"):
            return without_task(self.name)
        policy = self.inputs.get("policy") or self.inputs.get("expert")
        return policy and without_task(policy)


def outline_of(experiment: "Experiment") -> dict[str, Outline]:
    """Each after its inputs. Refuses an unknown name, and a cycle."""
    stages = {stage.name: stage for stage in _datasets_and_policies(experiment)}
    stages = _for_each_task(stages.values(), experiment)
    sorter = TopologicalSorter({name: stage.inputs.values() for name, stage in stages.items()})
    try:
        sorter.prepare()
    except CycleError as error:
        raise InputError(
            f"These stages form a cycle, so none can start: {' → '.join(error.args[1])}."
        ) from None
    order: list[Outline] = []
    while ready := sorter.get_ready():
        order += [stage for stage in stages.values() if stage.name in ready]  # as the file has them
        sorter.done(*ready)
    evaluations = _for_each_task(_evaluations(experiment), experiment)
    return {stage.name: stage for stage in order} | evaluations


def upstream(outline: Mapping[str, Outline], name: str) -> dict[str, Outline]:
    """This stage, and all that it depends on."""
    needed = {name}
    for stage in reversed(list(outline.values())):
        if stage.name in needed:
            needed.update(stage.inputs.values())
    return {name: stage for name, stage in outline.items() if name in needed}


def reaches(key: str, name: str, outline: Mapping[str, Outline]) -> bool:
    """Whether a setting is in this stage's table, or in that of one which it depends on."""
    return any(is_within(key_of(key), stage.table) for stage in upstream(outline, name).values())


def _for_each_task(stages: Iterable[Outline], experiment: "Experiment") -> dict[str, Outline]:
    """Experts, recordings and evaluations become a stage for each task.

    The name of a recording or an evaluation goes to a further stage, which joins the tasks'.
    """
    split: dict[str, Outline] = {}
    for stage in stages:
        is_recording = stage.kind == "demos" and "expert" in stage.inputs
        if not (experiment.tasks and (is_recording or stage.kind in ("expert", "evaluation"))):
            split[stage.name] = stage
            continue
        parts = {}
        for task in experiment.tasks:
            inputs = {r: f"expert/{task}" if n == "expert" else n for r, n in stage.inputs.items()}
            name = parts[task_role(task)] = f"{stage.name}/{task}"
            split[name] = stage._replace(name=name, inputs=inputs, task=task)
        if stage.kind != "expert":
            student = {r: n for r, n in stage.inputs.items() if r == "policy" and n != "expert"}
            split[stage.name] = stage._replace(inputs=student | parts)
    return split


def _policy_names(experiment: "Experiment") -> list[str]:
    return [*(["expert"] if experiment.has_expert else []), *experiment.students]


def _datasets_and_policies(experiment: "Experiment") -> Iterator[Outline]:
    datasets, policies = experiment.all_datasets, _policy_names(experiment)
    if experiment.tasks:
        _refuse_one_expert(experiment)
    if experiment.has_expert:
        yield Outline("expert", "expert", "expert", {})
    for name, dataset in datasets.items():
        table, inputs = name if name == "demos" else f"datasets.{name}", {}
        for index, source in enumerate(dataset.from_):
            inputs[source_role(index)] = _known(f"{table}.from", source, "dataset", datasets)
        if dataset.is_recorded:
            inputs["expert"] = _known(f"{table}.policy", dataset.policy, "policy", policies)
            if dataset.needs_snapshots:
                inputs["snapshots"] = dataset.policy
        yield Outline(name, "demos", table, inputs)
    for name, student in experiment.students.items():
        table = f"students.{name}"
        inputs = {
            dataset_role(index): _known(f"{table}.datasets", dataset, "dataset", datasets)
            for index, dataset in enumerate(sorted(student.datasets))
        }
        if student.needs_expert:
            if not experiment.has_expert:
                raise InputError(f"{table}.algo: '{student.algo}' needs an [expert] to ask.")
            experts = {task_role(task): f"expert/{task}" for task in experiment.tasks}
            inputs |= experts or {"expert": "expert"}
        if student.init is not None and not _is_stored(student.init, experiment):
            inputs["init"] = _known(f"{table}.init", student.init, "policy", policies)
        yield Outline(name, "student", table, inputs)
    for name in experiment.promoted:
        _known("promotion.policies", name, "policy", policies)


def _refuse_one_expert(experiment: "Experiment") -> None:
    """With tasks, there is an expert for each, and none that does them all."""
    for name, student in experiment.students.items():
        if student.init == "expert":
            raise InputError(
                f"students.{name}.init: with [tasks], each task has its own expert, so none can be "
                "the start of one student. Start from a student or a model."
            )
    if "expert" in experiment.promoted:
        raise InputError(
            "promotion.policies: with [tasks], each task has its own expert, and none is a model."
        )


def _evaluations(experiment: "Experiment") -> Iterator[Outline]:
    if experiment.has_env:
        for protocol in dict.fromkeys(["default", *experiment.evaluation.protocols]):
            suffix = "" if protocol == "default" else f":{protocol}"
            yield Outline(f"evaluate:random{suffix}", "evaluation", "evaluation", {})
            for name in _policy_names(experiment):
                inputs = {"policy": name}
                yield Outline(f"evaluate:{name}{suffix}", "evaluation", "evaluation", inputs)
    elif experiment.estimate.enabled:
        for name, student in experiment.students.items():
            logs = experiment.estimate.dataset or list(student.datasets)[-1]
            _known("estimate.dataset", logs, "dataset", experiment.all_datasets)
            inputs = {"policy": name, "demos": logs}
            yield Outline(f"estimate:{name}", "estimate", "estimate", inputs)


def _is_stored(init: str, experiment: "Experiment") -> bool:
    """Whether `init` is a URI or a path. A stage's name comes before a folder's."""
    if init in _policy_names(experiment) or not init.strip():
        return False
    return any(mark in init for mark in "/:.~") or (experiment.base / init).is_dir()


def _known(key: str, name: str, what: str, known: Collection[str]) -> str:
    if name not in known:
        raise InputError(f"{key}: there is no {what} '{name}'. {suggest(name, known)}".strip())
    return name
