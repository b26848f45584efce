"""The stages of an experiment with `[tasks]`.

One task's stage is that of an experiment with only this task's env and expert. So its key holds
nothing of the other tasks, nor the task's name.
"""

from dataclasses import replace
from typing import Any

from ...artifacts.policies.description import needs_tasks_in
from ...tasks.stage import Stage, is_task_role, without_task
from ..settings.experiment import Experiment
from ..settings.outline import Outline
from .facts import Facts
from .stages import ON_ONE_CORE, StageBuilder


class TaskStageBuilder(StageBuilder):
    def __init__(self, experiment: Experiment, facts: Facts) -> None:
        super().__init__(experiment, facts)
        self.each_task = {
            name: StageBuilder(_validated_briefly(alone), facts.tasks[name])
            for name, alone in experiment.each_task.items()
        }

    def build(self, outline: Outline) -> Stage:
        if outline.task:
            return self._of_task(outline, outline.task)
        if outline.kind != "student" and any(map(is_task_role, outline.inputs)):
            return self._joined(outline) if outline.kind == "demos" else self._combined(outline)
        return super().build(outline)

    def asked_experts(self) -> tuple[list[str], dict[str, Any]]:
        each = {name: builder.asked_experts() for name, builder in self.each_task.items()}
        code = [reference for references, _ in each.values() for reference in references]
        acting = {name: settings for name, (_, settings) in each.items() if settings}
        return list(dict.fromkeys(code)), acting

    def _of_task(self, outline: Outline, task: str) -> Stage:
        builder = self.each_task[task]
        stage = builder.build(builder.outline[without_task(outline.name)])
        settings, details, expert = dict(stage.settings), dict(stage.details), builder.facts.expert
        is_told = outline.policy in self.experiment.students
        if outline.policy == "expert" and expert and expert.description:
            is_told = needs_tasks_in(expert.description)
        if is_told:
            settings["instructions"] = list(self.experiment.tasks[task].instruction)
        if outline.kind == "evaluation" and outline.policy and details["protocol"] == "default":
            details["check_env"] = False  # the random policy's evaluation checks this env
        return replace(stage, **outline._asdict(), settings=settings, details=details)

    def _joined(self, outline: Outline) -> Stage:
        sentences = {name: list(task.instruction) for name, task in self.experiment.tasks.items()}
        stage = self.stage(outline, "joined_demos", {"sentences": sentences}, env=None)
        return replace(stage, seed=0, steps_env=False)

    def _combined(self, outline: Outline) -> Stage:
        evaluation, details = self.evaluation_settings(outline)
        settings = {"evaluation": evaluation, "task_names": list(self.experiment.tasks)}
        stage = self.stage(outline, "combined_evaluation", settings, env=None, details=details)
        return replace(stage, runtime=ON_ONE_CORE, steps_env=False)


def build_stages(experiment: Experiment, facts: Facts) -> list[Stage]:
    builder = (TaskStageBuilder if experiment.tasks else StageBuilder)(experiment, facts)
    return [builder.build(outline) for outline in builder.outline.values()]


def _validated_briefly(alone: Experiment) -> Experiment:
    """One episode shows that a loaded expert runs. With no target, its evaluation says the rest."""
    expert = alone.expert
    if not expert or expert.algo != "load" or "episodes" in expert.validation.model_fields_set:
        return alone
    if expert.target_return is not None or expert.target_score is not None:
        return alone
    validation = expert.validation.model_copy(update={"episodes": 1})
    return alone.model_copy(update={"expert": expert.model_copy(update={"validation": validation})})
