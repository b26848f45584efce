"""The tasks that a stored policy was trained for, ready to run again."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...artifacts.loading import stored_tasks
from ...artifacts.store.workspace import Workspace
from ...rl_core.rollout.tasks import Task
from .scored_env import scored_env


@contextlib.contextmanager
def scored_tasks(policy: Path, workspace: Workspace, trust: bool) -> Iterator[list[Task]]:
    """As `stored_tasks`. Their envs find the files that they read while the block lasts."""
    if not (tasks := stored_tasks(policy, workspace, trust)):
        yield []
        return
    with scored_env(policy.resolve(), tasks[0].env, workspace) as env:  # they share one folder
        yield [replace(task, env=task.env.within(env.base)) for task in tasks]
