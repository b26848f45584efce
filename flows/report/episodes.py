"""The parts of a report for which a policy must play."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from ...artifacts.loading import stored_env
from ...rl_core.base.errors import DamagedError
from ...rl_core.base.monitor import Monitor, warn
from ...rl_core.envs.config import EnvConfig
from ...rl_core.envs.pool import EnvPool
from ...rl_core.rollout.rollouts import evaluate, play
from ..terminal.scored_env import scored_env
from ..terminal.tables import number
from . import charts as report_charts
from .film_process import TO_INSTALL, FilmProcess, has_display
from .page import Part, Picture, Table
from .stages import StoredStage

TARGETS = 6  # returns that a DT is asked for, beside the one that it was scored with


@contextmanager
def player_of(made: StoredStage, trust: bool, monitor: Monitor) -> Iterator["Player"]:
    if (output := made.output()) is None:
        raise DamagedError(made.gone)
    stored = stored_env(output.path, made.workspace, trust)
    assert stored
    with scored_env(output.path, stored, made.workspace) as env:
        yield Player(made, env, trust, monitor)


class Player:
    """A scored policy, set up to act as it did in its evaluation."""

    def __init__(self, made: StoredStage, env: EnvConfig, trust: bool, monitor: Monitor) -> None:
        score = made.score
        assert score
        self.made, self.env, self.score, self.monitor = made, env, score, monitor
        self.first_seed: int = score["conditions"]["evaluation"]["seed"]
        self.load = partial(made.policy, trust)
        self.policy = self.load()

    def best_and_worst(self, films: FilmProcess) -> Iterator[Part]:
        best, worst = (int(pick(self.score["scores"])) for pick in (np.argmax, np.argmin))
        episodes = {"best episode": best, "worst episode": worst}
        for words, index in (
            {"all episodes scored alike": 0} if best == worst else episodes
        ).items():
            self.monitor.progress(int(index != best), 2)
            shot = films.film(self.env, self.load, seed := self.first_seed + index)
            if not shot.rewards:
                with EnvPool(self.env) as pool:
                    steps = play(pool, self.policy, [seed])
                    shot.rewards = [float(step.result.rewards[0]) for step in steps]
            measure, value = self.score["score_name"], number(self.score["scores"][index])
            words += f", with {measure} {value}" * (measure != "return")
            caption = (
                f"{self.made.caption}: {words}. Return {number(sum(shot.rewards))} in "
                f"{len(shot.rewards):,} steps, from reset seed {seed}."
            )
            if shot.frames:
                pace = shot.stride / shot.steps_per_second
                yield Picture(report_charts.animation(shot.frames, pace), caption, "film")
            else:
                note = f"The env cannot be drawn ({shot.problem}), so rewards are shown."
                if shot.has_renderer:
                    note += f" {TO_INSTALL}" * (not has_display())
                    warn(note)
                yield note
                so_far = np.cumsum([0, *shot.rewards]).tolist()
                line = {"": [(range(len(so_far)), so_far)]}
                yield Picture(report_charts.curves(line, "step", "return so far"), caption)

    def asked_and_achieved(self, episodes: int) -> Iterator[Part]:
        usual = self.score.get("target_return")
        if usual is None or (returns := self.made.demo_returns()) is None:
            return
        seen = (float(returns.min()), float(returns.max()))
        # If the demos are all alike, what matters is whether it can do worse on request.
        low = min(seen[0], self.score.get("random_return", seen[0]))
        targets = sorted({*np.linspace(low, seen[1], TARGETS).tolist(), usual})
        seeds, achieved = range(self.first_seed, self.first_seed + episodes), []
        with EnvPool(self.env) as pool:
            for target in targets:
                self.policy.target_return = target
                achieved.append(evaluate(pool, self.policy, seeds).returns)
                self.monitor.progress(len(achieved), len(targets))
        best = self.score.get("asks_for_the_best")
        self.policy.target_return = None if best else usual
        caption = (
            f"{self.made.caption}: {episodes} episodes for each target. "
            f"It is scored asking for {'the best from each state' if best else number(usual)}."
        )
        yield Picture(report_charts.target_vs_achieved(targets, np.array(achieved), seen), caption)
        means = np.mean(achieved, axis=1).tolist()
        rows = [[number(target), number(mean)] for target, mean in zip(targets, means, strict=True)]
        headings = ["asked for", "achieved"]
        yield Table(headings, rows, headings, folded_under=f"{self.made.title}, as a table")
