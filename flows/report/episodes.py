"""The parts of a report for which a policy runs in its env."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ...rl_core.base.monitor import Monitor, warn
from ...rl_core.envs.config import EnvConfig
from ...rl_core.envs.pool import EnvPool
from ...rl_core.rollout.rollouts import evaluate, roll_out
from ..terminal.tables import number
from . import charts
from .film_process import TO_INSTALL, FilmProcess, has_display
from .page import Figure, Part
from .stages import StoredStage

TARGETS = 6  # of a DT, beside the one that it was scored with


def best_and_worst(
    made: StoredStage, env: EnvConfig, trust: bool, films: FilmProcess, monitor: Monitor
) -> Iterator[Part]:
    score = made.score
    best, worst = int(np.argmax(score["scores"])), int(np.argmin(score["scores"]))
    episodes = {"best episode": best, "worst episode": worst}
    if best == worst:
        episodes = {"all episodes scored alike": 0}
    for done, (words, index) in enumerate(episodes.items()):
        monitor.progress(done, len(episodes))
        seed = score["conditions"]["evaluation"]["seed"] + index
        shot = films.film(env, partial(made.policy, trust), seed)
        if not shot.rewards:
            with EnvPool(env) as pool:
                steps = roll_out(pool, made.policy(trust), [seed])
                shot.rewards = [float(step.result.rewards[0]) for step in steps]
        figures = {score["score_name"]: score["scores"][index], "return": sum(shot.rewards)}
        measured = " and ".join(f"{name} {number(value)}" for name, value in figures.items())
        caption = (
            f"{made.caption}: {words}, with {measured} in {len(shot.rewards):,} steps, "
            f"from reset seed {seed}."
        )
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


def target_and_achieved(
    made: StoredStage, env: EnvConfig, trust: bool, episodes: int, monitor: Monitor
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
    seeds = range(first_seed, first_seed + episodes)
    with EnvPool(env) as pool:
        for target in targets:
            policy.target_return = target
            achieved.append(evaluate(pool, policy, seeds).returns)
            monitor.progress(len(achieved), len(targets))
    usual = number(score["target_return"])
    if score.get("asks_for_the_best"):
        usual = "the best return from each state"
    caption = f"{made.caption}: {episodes} episodes for each target. Its own target is {usual}."
    yield Figure(charts.target_vs_achieved(targets, np.array(achieved), logged), caption)
