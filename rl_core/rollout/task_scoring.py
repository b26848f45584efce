"""Score a policy over some tasks, in this process: for `evaluate`, promotion and the report."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from ..base.episode import Episode
from ..base.errors import InputError, suggest
from ..base.monitor import Monitor
from ..base.parsing import about
from ..base.policy import Policy
from ..envs.pool import EnvPool
from .adapter import schema_of_view
from .collecting import EpisodeCollector
from .evaluation_config import EvaluationConfig
from .rollouts import RolloutStep, roll_out
from .score_document import ScoreDocument
from .scoring import combined_score, score
from .tasks import Task, instruction_for


def choose_tasks(
    tasks: Sequence[Task], names: Sequence[str] = (), instructions: Sequence[str] = ()
) -> list[Task]:
    """Those of these names, or all. With `instructions`, each gets those in place of its own."""
    known = [task.name for task in tasks if task.name]
    for name in names:
        if name not in known:
            hint = suggest(name, known) or "It was trained without [tasks]."
            raise InputError(f"This policy has no task '{name}'. {hint}")
    return [
        replace(task, instructions=tuple(instructions) or task.instructions)
        for task in tasks
        if not names or task.name in names
    ]


def score_tasks(
    tasks: Sequence[Task],
    policy: Policy,
    config: EvaluationConfig,
    monitor: Monitor,
    on_state: Callable[[Task, EnvPool, dict[int, int]], None] | None = None,
    on_episode: Callable[[Task, Episode], None] | None = None,
) -> ScoreDocument:
    """Runs `config.episodes` of each task.

    `on_state` is called after each reset and each step, with the envs that moved: from each one's
    index in the pool to its episode's seed. `on_episode` gets the episodes in the order of the
    scores, each with its sentence and its env's schema.
    """

    def watched(
        task: Task, pool: EnvPool, policy: Policy, seeds: Sequence[int]
    ) -> Iterator[RolloutStep]:
        def moved(envs: list[int]) -> None:
            if on_state:
                on_state(task, pool, {env: seeds[env] for env in envs})

        if on_episode is None:
            yield from roll_out(pool, policy, seeds, moved)
            return
        collector = EpisodeCollector(pool, seeds)
        for step in roll_out(pool, policy, seeds, moved):
            collector.add(step, {})
            yield step
        schema = schema_of_view(pool, pool.config.student_keys)
        for seed, episode in zip(seeds, collector.episodes(), strict=True):
            sentence = instruction_for(seed, task.instructions)
            on_episode(task, replace(episode, task=sentence, schema=schema))

    scores = {}
    for index, task in enumerate(tasks):
        with about(task.name and f"The task '{task.name}'"), EnvPool(task.env) as pool:
            part, rolling = _TaskProgress(monitor, index, len(tasks)), partial(watched, task)
            scores[task.name] = score(
                pool, policy, config, part, task.instructions, roll_out=rolling
            )
    return scores.get("") or combined_score(scores)


class _TaskProgress(Monitor):
    """Shows one task's episodes as a part of all."""

    def __init__(self, whole: Monitor, index: int, count: int) -> None:
        self.whole, self.index, self.count = whole, index, count

    def progress(self, done: int, total: int) -> None:
        self.whole.progress(self.index * total + done, self.count * total)
