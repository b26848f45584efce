"""Refuse tasks that one student cannot learn."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations, islice

import numpy as np

from ...rl_core.base.alignment import align, merge_schemas
from ...rl_core.base.errors import InputError
from ...rl_core.base.monitor import Monitor, warnings_to
from ...rl_core.base.parsing import about
from ...rl_core.base.policy import RandomPolicy
from ...rl_core.base.schema import Schema
from ...rl_core.base.spaces import leaf_at, leaves
from ...rl_core.base.words import words_of
from ...rl_core.envs.pool import EnvPool
from ...rl_core.rollout.adapter import check_action_bounds
from ...rl_core.rollout.rollouts import roll_out
from ...rl_core.rollout.tasks import Task
from ..settings.experiment import Experiment

TRIAL_EPISODES, TRIAL_STEPS = 3, 20  # in which two tasks' observations must differ


def shared_schema(schemas: Mapping[str, Schema]) -> Schema:
    """The one that the tasks, by name, all align to."""
    distinct: dict[str, Schema] = {}  # every two are compared, and most are the same
    for name, schema in schemas.items():
        if schema not in distinct.values():
            distinct[f"the task '{name}'"] = schema
    with about("tasks: one student cannot do them all"):
        merged = merge_schemas(distinct)
        for owner, schema in distinct.items():
            check_action_bounds(align(schema, merged, (owner, "the policy")), owner)
    return merged


def check_tasks(experiment: Experiment) -> None:
    _check_episodes_for_each_wording(experiment)
    sharing: dict[tuple[str, ...], dict[str, Task]] = defaultdict(dict)
    for task in experiment.student_tasks if experiment.students else ():
        for sentence in task.instructions:
            sharing[words_of(sentence)][task.name] = task
    seen: dict[str, list[list[bytes]]] = {}
    for words, tasks in sharing.items():
        if len(tasks) > 1:
            seen |= {name: _observed(task) for name, task in tasks.items() if name not in seen}
        for one, other in combinations(tasks, 2):
            if all(map(_start_alike, seen[one], seen[other])):
                raise InputError(
                    f"tasks: '{one}' and '{other}' share the instruction '{' '.join(words)}', and "
                    "their observations are the same, so a student could not tell them apart. "
                    "Give each its own instruction."
                )


def _check_episodes_for_each_wording(experiment: Experiment) -> None:
    """A student would meet words in its evaluation that no demo had."""
    for student in experiment.students.values():
        for name in student.datasets:
            episodes = experiment.all_datasets[name].episodes
            if not episodes or len(student.datasets) > 1:
                continue
            for task, config in experiment.tasks.items():
                if episodes < len(config.instruction):
                    raise InputError(
                        f"{experiment.outline[name].table}.episodes: {episodes} cannot use all "
                        f"{len(config.instruction)} instructions of the task '{task}'. Raise it."
                    )


def _observed(task: Task) -> list[list[bytes]]:
    """What a student sees at each step of a few episodes' starts, under random actions."""
    env = task.env.model_copy(update={"subprocesses": 0})
    with warnings_to(Monitor()), contextlib.chdir(env.base), EnvPool(env) as pool:
        return [list(islice(_steps(pool, seed), TRIAL_STEPS)) for seed in range(TRIAL_EPISODES)]


def _steps(pool: EnvPool, seed: int) -> Iterator[bytes]:
    paths = [path for path, _ in leaves(pool.observation_space)]
    for step in roll_out(pool, RandomPolicy(pool.observation_space, pool.action_space), [seed]):
        yield b"".join(np.asarray(leaf_at(step.observations, path)).tobytes() for path in paths)


def _start_alike(one: list[bytes], other: list[bytes]) -> bool:
    """One episode may end sooner, as it reaches its own task's goal."""
    return one[: len(other)] == other[: len(one)]
