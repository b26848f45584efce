"""The parts of a report for which a policy runs in its env."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from ...rl_core.base.monitor import Monitor, warn
from ...rl_core.base.statistics import by_task
from ...rl_core.envs.pool import EnvPool
from ...rl_core.rollout.evaluation_config import EvaluationConfig
from ...rl_core.rollout.instructing import instructed
from ...rl_core.rollout.rollouts import roll_out
from ...rl_core.rollout.score_document import ScoreDocument
from ...rl_core.rollout.task_scoring import score_tasks
from ...rl_core.rollout.tasks import Task, instruction_for
from ..terminal.tables import number
from . import charts
from .film_process import TO_INSTALL, FilmProcess, has_display
from .page import Figure, Part
from .stages import StoredStage

FILMED_TASKS = 3
TARGETS = 6  # of a DT, beside the one that it was scored with


def best_and_worst(
    made: StoredStage, tasks: Sequence[Task], trust: bool, films: FilmProcess, monitor: Monitor
) -> Iterator[Part]:
    score, episodes = made.score, _episodes_to_film(made.score)
    names = score.get("episode_tasks") or [""] * len(score["scores"])
    for done, (index, words) in enumerate(episodes.items()):
        monitor.progress(done, len(episodes))
        task = next(task for task in tasks if task.name == names[index])
        seed = score["conditions"]["evaluation"]["seed"] + index - names.index(task.name)
        shot = films.film(task.env, partial(made.policy, trust), seed, task.instructions)
        if not shot.rewards:
            with EnvPool(task.env) as pool:
                policy = instructed(pool, made.policy(trust), task.instructions)
                steps = roll_out(pool, policy, [seed])
                shot.rewards = [float(step.result.rewards[0]) for step in steps]
        words += f" of the task {task.name}" if task.name else ""
        figures = {score["score_name"]: score["scores"][index], "return": sum(shot.rewards)}
        measured = " and ".join(f"{name} {number(value)}" for name, value in figures.items())
        caption = (
            f"{made.caption}: {words}, with {measured} in {len(shot.rewards):,} steps, "
            f"from reset seed {seed}."
        )
        if (sentence := instruction_for(seed, task.instructions)) not in (None, task.name):
            caption += f' Its instruction: "{sentence}"'
        if shot.frames:
            seconds = shot.stride / shot.steps_per_second
            yield Figure(charts.animation(shot.frames, seconds), caption, "film")
            continue
        note = f"The env cannot be drawn ({shot.problem}), so rewards are shown."
        if shot.has_renderer:
            note = note if has_display() else f"{note} {TO_INSTALL}"
            warn(note)
        yield note
        line = {"": [list(enumerate(np.cumsum([0, *shot.rewards])))]}
        yield Figure(charts.curves(line, "step", "return so far"), caption)


def _episodes_to_film(score: ScoreDocument) -> dict[int, str]:
    """By their places among the scores. With tasks, the worst is that of each of the worst few."""
    scores = np.array(score["scores"])
    if not np.ptp(scores):
        return {0: "all episodes scored alike; the first"}
    places = by_task(np.arange(len(scores)), score.get("episode_tasks") or [""] * len(scores))
    tasks = sorted(places.values(), key=lambda own: scores[own].mean())
    best = max(reversed(tasks), key=lambda own: scores[own].max())
    failing = [own for own in tasks if scores[own].min() < scores.max()][:FILMED_TASKS]
    worst = {int(own[scores[own].argmin()]): "worst episode" for own in failing}
    return {int(best[scores[best].argmax()]): "best episode"} | worst


def target_and_achieved(
    made: StoredStage, tasks: Sequence[Task], trust: bool, episodes: int, monitor: Monitor
) -> Iterator[Part]:
    """For a Decision Transformer."""
    score = made.score
    if "target_return" not in score or not made.datasets:
        return
    logged = [float(r) for each in made.datasets for r in each.dataset().returns()]  # type: ignore
    # If the demos are all alike, what matters is whether it can do worse on request.
    scores = made.record["scores"]
    low = min([*logged, *(s["mean_return"] for s in scores if s["stage"] == "evaluate:random")])
    targets = sorted({*np.linspace(low, max(logged), TARGETS).tolist(), score["target_return"]})
    first_seed, policy, achieved = score["conditions"]["evaluation"]["seed"], made.policy(trust), []
    config = EvaluationConfig(episodes=math.ceil(episodes / len(tasks)), seed=first_seed)
    for target in targets:
        policy.target_return = target
        achieved.append(score_tasks(tasks, policy, config, Monitor())["returns"])
        monitor.progress(len(achieved), len(targets))
    usual = number(score["target_return"])
    if score.get("asks_for_the_best"):
        usual = "the best return from each state"
    runs = f"{len(achieved[0])} episodes for each target"
    caption = f"{made.caption}: {runs}. Its own target is {usual}."
    yield Figure(charts.target_vs_achieved(targets, np.array(achieved), logged), caption)
