"""Refuse a student that would need an instruction and get none, or one that it cannot know."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from ...artifacts.policies.description import instructions_in, needs_tasks_in
from ...rl_core.base.errors import InputError
from ...rl_core.base.language import TASK, Language
from ...rl_core.base.parsing import about
from ...rl_core.base.schema import Schema
from ...rl_core.base.vocabulary import Vocabulary
from ...rl_core.base.words import distinct, words_of
from ..settings.experiment import Experiment
from .facts import Facts

if TYPE_CHECKING:
    from ...artifacts.datasets.reader import Dataset

WAY_ON = "Add a [tasks.NAME] with its `instruction`, for each task that it should be scored on"


def check_instructions(
    experiment: Experiment, facts: Facts, datasets: Mapping[str, "Dataset"]
) -> None:
    """As far as is known with the datasets that are made so far."""
    if facts.env is None:
        return
    for name, init in facts.inits.items():
        if init.description and needs_tasks_in(init.description) and not experiment.tasks:
            raise InputError(
                f"students.{name}.init: this model must be told its task, and [env] tells none. "
                f"{WAY_ON}."
            )
    if _may_show_task(facts.env.student):  # only the data says whether it does
        return
    for name in experiment.students:
        chain = [experiment.students[each] for each in _with_inits(name, experiment)]
        chain = [each for each in chain if each.algo != "finetune"]  # which learns no new words
        needed = {dataset for student in chain for dataset in student.datasets}
        if not needed <= datasets.keys():
            continue
        episodes = Counter(task for d in needed for task in datasets[d].tasks if task)
        stored = facts.inits.get([*_with_inits(name, experiment)][-1])
        if stored and stored.description:
            episodes.update(instructions_in(stored.description))
        sentences = distinct(sorted(filter(words_of, episodes)))
        if len(sentences) > 1 and not experiment.tasks:
            raise InputError(
                f"students.{name}: its demos have {len(sentences)} sentences, such as "
                f"'{sentences[0]}', so it must be told its task, and [env] tells none. {WAY_ON}. "
                "If they are all one task, give them one sentence with the import option `task`."
            )
        # A sentence model decides for itself what it knows, and a stored init may have one.
        if sentences and not (stored or any(each.text_encoder for each in chain)):
            language = Language(sentences)
            if len(sentences) > 1:
                language = Language(sentences, {TASK: Vocabulary().extended(episodes)})
            for task, config in experiment.tasks.items():
                with about(f"tasks.{task}.instruction, for the student '{name}'"):
                    language.check_tasks(config.instruction)


def _with_inits(name: str | None, experiment: Experiment) -> Iterator[str]:
    """A student, and those that it starts from."""
    while name and name in experiment.students:
        yield name
        name = experiment.students[name].init


def _may_show_task(schema: Schema) -> bool:
    return any(
        part.kind == "text" or "task_index" in (part.name, *(part.names or ()))
        for part in schema.observations
    )
