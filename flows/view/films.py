"""`evaluate --video`: an MP4 file for each episode, and the page that plays them."""

import contextlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ...artifacts.datasets.video import VideoEncoder
from ...rl_core.base.episode import Episode
from ...rl_core.base.errors import InputError
from ...rl_core.base.policy import RandomPolicy
from ...rl_core.envs.pool import EnvPool
from ...rl_core.rollout.filming import render
from ...rl_core.rollout.score_document import ScoreDocument
from ...rl_core.rollout.tasks import Task
from ..report.film_process import TO_INSTALL, FilmProcess, has_display
from .page import Camera, Row, playback_rate, row_of, write_episode, write_index

LARGEST_SIDE = 480  # pixels


def for_filming(tasks: list[Task]) -> list[Task]:
    """Tries the renderer in another process first, as one that fails may abort its own."""
    env = tasks[0].env.model_copy(update={"max_episode_steps": 1, "subprocesses": 0})
    with EnvPool(env) as pool, contextlib.closing(FilmProcess()) as process:
        policy = partial(RandomPolicy, pool.observation_space, pool.action_space)
        trial = process.film(env, policy, seed=0)
    if trial.problem:
        advice = TO_INSTALL if trial.has_renderer and not has_display() else ""
        raise InputError(
            f"--video: '{env.id}' cannot be drawn: {trial.problem}. {advice}".strip()
            + " --record and `data view` show its episodes as plots."
        )
    envs = [task.env.with_kwargs({"render_mode": "rgb_array"}) for task in tasks]
    return [
        replace(task, env=env.model_copy(update={"subprocesses": 0}))
        for task, env in zip(tasks, envs, strict=True)
    ]


class Films:
    """For episodes that run one after another."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.rate = folder, 0.0
        self._encoder: VideoEncoder | None = None
        self._rows: list[Row] = []

    def add_frame(self, task: Task, pool: EnvPool, seeds: dict[int, int]) -> None:
        if not self._encoder:
            shown_at = pool.schema.rate or pool.env.metadata.get("render_fps")
            self.rate = self.rate or playback_rate(shown_at)
            self._encoder = VideoEncoder(self.rate)
        self._encoder.add(np.asarray(render(pool.env, LARGEST_SIDE)))

    def end_episode(self, task: Task, episode: Episode) -> None:
        assert self._encoder and episode.schema
        index = len(self._rows)
        name = f"{index:03}-{task.name}.mp4" if task.name else f"{index:03}.mp4"
        outcome = {None: "episode", True: "success", False: "failure"}[episode.success]
        camera = Camera(task.name or task.env.id, f"{outcome}-{name}", offset=0.0)
        (self.folder / camera.file).write_bytes(self._encoder.finish())
        write_episode(self.folder, index, episode, episode.schema, [camera])
        self._rows.append(row_of(index, episode))
        self._encoder = None

    def write_page(self, policy: str, score: ScoreDocument) -> None:
        """With the worst episodes first."""
        measure, order = score["score_name"], "return"
        for row, value in zip(self._rows, score["scores"], strict=True):
            if score["success_rate"] is not None:  # some envs report it only when they succeed
                row["success"], order = bool(row["success"]), "success"
            if measure not in ("return", "success"):
                row["score"], order = value, "score"
        summary = f"{len(self._rows):,} episodes · mean {measure} {score['mean_score']:.4g}"
        settings = {"order": order, "playback_rate": self.rate}
        write_index(self.folder, policy, summary, self._rows, settings)
