"""Score a stored policy outside any experiment, and film or record its episodes."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...artifacts.datasets.writer import DatasetWriter
from ...artifacts.interop.models import is_foreign_model, model_env_id, read_model
from ...artifacts.loading import load_policy, policy_folder, stored_tasks
from ...artifacts.policies.description import read_description
from ...artifacts.policies.storage import with_acting
from ...artifacts.store.files import room_for
from ...artifacts.store.new_folder import check_free, new_folder
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.registry import score_in
from ...rl_core.base.episode import Episode
from ...rl_core.base.errors import InputError
from ...rl_core.base.spaces import is_masked, space_from_json
from ...rl_core.envs.config import VIEW_SETTINGS, EnvConfig
from ...rl_core.envs.making import frame_stack, make_env
from ...rl_core.no_effect import has_images
from ...rl_core.rollout.task_scoring import choose_tasks, score_tasks
from ...rl_core.rollout.tasks import Task
from ...tasks.runtime import Listener
from ..report.film_process import render_offscreen
from ..settings.evaluate_options import EvaluateOptions
from ..terminal.documents import ScoreResult
from ..terminal.monitor import ListeningMonitor, like_a_stage
from ..terminal.scored_tasks import scored_tasks
from ..view.films import Films, for_filming
from ..view.page import page_folder

NO_ENV = "This policy does not say which env it is for. Give --env."
RECORDED_ENVS = 8  # side by side, where their images are held until the episodes end


def evaluate_policy(
    source: str, workspace: Workspace, options: EvaluateOptions, listener: Listener
) -> ScoreResult:
    """`source` is a models:/… URI, a policy folder or another tool's model."""
    monitor, films, recording = ListeningMonitor(listener, "evaluate"), None, None
    with contextlib.ExitStack() as stack:
        if options.record:
            check_free(options.record)
        if options.video:
            render_offscreen()
            films = Films(stack.enter_context(page_folder(options.video)))
        stack.enter_context(like_a_stage(source, monitor))
        policy, tasks, measure = _policy_and_tasks(source, workspace, options, stack)
        tasks = [
            replace(task, env=task.env.with_kwargs(options.env_kwargs))
            for task in choose_tasks(tasks, options.tasks, options.instructions)
        ]
        config = options.evaluation(measure)
        if options.record:
            recording = Recording(options.record, source, tasks, stack)
            if has_images(policy.observation_space) and not options.num_envs:
                config = config.model_copy(update={"num_envs": RECORDED_ENVS})
        if films:
            tasks, config = for_filming(tasks), config.model_copy(update={"num_envs": 1})

        def keep(task: Task, episode: Episode) -> None:
            if films:
                films.end_episode(task, episode)
            if recording:
                recording.add(episode)

        on_state, on_episode = films and films.add_frame, keep if films or recording else None
        with room_for("the episodes"):
            score = score_tasks(tasks, policy, config, monitor, on_state, on_episode)
        if films:
            films.write_page(source, score)
    uri = source if source.startswith("models:/") else None
    entry = ScoreResult(policy=source, seed=config.seed, **score, protocol="default", model_uri=uri)
    if options.instructions:
        entry["instructions"] = list(options.instructions)
    return entry


class Recording:
    """A dataset that appears when the stack closes. The first episode gives its schema."""

    def __init__(
        self, path: Path, source: str, tasks: list[Task], stack: contextlib.ExitStack
    ) -> None:
        self._folder, self._stack = stack.enter_context(new_folder(path)), stack
        self._source, self._env = source, tasks[0].env
        self._provenance: dict[str, Any] = {"policy": source}
        if len(tasks) == 1:  # `data verify --env` replays in it
            self._provenance["env"] = self._env.model_dump(mode="json")
        self._writer: DatasetWriter | None = None

    def add(self, episode: Episode) -> None:
        if not self._writer:
            writer = DatasetWriter(
                self._folder,
                schema=episode.schema,
                frame_stack=frame_stack(self._env),
                provenance=self._provenance,
            )
            self._writer = self._stack.enter_context(writer)
        self._writer.add(replace(episode, source=self._source))


def _policy_and_tasks(
    source: str, workspace: Workspace, options: EvaluateOptions, stack: contextlib.ExitStack
) -> tuple[Any, list[Task], str]:
    """And the measure that it was scored by."""
    if is_foreign_model(path := Path(source).expanduser()):
        return _foreign_policy(path, options)
    folder = stack.enter_context(policy_folder(source, workspace)).resolve()
    description = read_description(folder)
    if options.env:
        tasks = _in_env(options.env, folder, description, workspace, options.trust)
    elif not (tasks := stack.enter_context(scored_tasks(folder, workspace, options.trust))):
        raise InputError(NO_ENV)
    policy = load_policy(
        folder, workspace=workspace.root, target_return=options.target_return, trust=options.trust
    )
    model = folder.parent.parent  # if it is an MLflow model's
    scored = (model / "MLmodel").exists() and (model / "score.json").exists()
    return policy, tasks, score_in(model)["score_name"] if scored else "return"


def _foreign_policy(path: Path, options: EvaluateOptions) -> tuple[Any, list[Task], str]:
    name = options.env or model_env_id(path)
    if not name or (":" in name and not options.env):
        raise InputError(NO_ENV)
    with contextlib.closing(make_env(EnvConfig(id=name))) as env:
        policy = read_model(path, (env.observation_space, env.action_space))
    policy = with_acting(policy, target_return=options.target_return)
    return policy, [Task("", EnvConfig(id=name))], "return"


def _in_env(
    name: str, folder: Path, description: Mapping[str, Any], workspace: Workspace, trust: bool
) -> list[Task]:
    """Its own tasks, if they are in this env. In another, the policy still needs its own view."""
    tasks = description.get("tasks", {}).values()
    envs = [task["env"] for task in tasks] or [description["env"] or {}]
    if all(env.get("id") == name for env in envs):
        return stored_tasks(folder, workspace, trust)
    view = {key: value for key, value in envs[0].items() if key in VIEW_SETTINGS}
    masked = is_masked(space_from_json(description["observation_space"]))
    return [Task("", EnvConfig(id=name, action_mask=masked, **view))]
