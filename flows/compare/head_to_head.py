"""Measure a candidate and a champion alike: on the same episodes, or on the same logs.

A pair, and its results, are the candidate's and then the champion's.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ...artifacts.loading import load_policy, policy_folder, stored_tasks
from ...artifacts.store.outputs import Slot
from ...artifacts.store.results import EstimateRecord, up_to_date
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.registry import estimate_in, is_estimated, model_folder, uri_of
from ...artifacts.tracking.text import flatten
from ...rl_core.base.errors import InputError
from ...rl_core.base.monitor import Monitor
from ...rl_core.base.policy import RandomPolicy
from ...rl_core.envs.config import VIEW_SETTINGS, EnvConfig
from ...rl_core.estimation.config import Estimate, EstimateConfig
from ...rl_core.rollout.evaluation_config import EvaluationConfig
from ...rl_core.rollout.score_document import ScoreDocument
from ...rl_core.rollout.tasks import Task
from ..terminal.monitor import like_a_stage
from ..terminal.scored_tasks import scored_tasks
from .entries import conditions_of

if TYPE_CHECKING:
    from mlflow.entities.model_registry import ModelVersion

Pair = Sequence["ModelVersion"]

AFRESH = "Delete the champion alias in MLflow to start afresh."


@dataclass(frozen=True)
class Contest:
    uris: Sequence[str]
    folders: Sequence[Path]
    tasks: Sequence[Mapping[str, Task]]  # each one's, by name; a plain env's name is empty
    measure: str
    workspace: Workspace
    trust: bool
    monitor: Monitor

    def scores(
        self, tasks: Sequence[str], seed: int, episodes: int, against_random: bool = False
    ) -> list[ScoreDocument]:
        """`against_random` puts a random policy in the champion's place."""
        from ...rl_core.envs.pool import EnvPool
        from ...rl_core.rollout.task_scoring import score_tasks

        config, scores = EvaluationConfig(episodes=episodes, seed=seed, score=self.measure), []
        for side, (uri, folder) in enumerate(zip(self.uris, self.folders, strict=True)):
            chosen = [self.tasks[0 if against_random else side][name] for name in tasks]
            with like_a_stage(uri, self.monitor):
                if side and against_random:
                    with EnvPool(chosen[0].env) as pool:
                        policy = RandomPolicy(pool.observation_space, pool.action_space)
                else:
                    policy = load_policy(folder, workspace=self.workspace.root, trust=self.trust)
                scores.append(score_tasks(chosen, policy, config, self.monitor))
        return scores


@contextlib.contextmanager
def open_contest(
    pair: Pair, measure: str, workspace: Workspace, trust: bool, monitor: Monitor
) -> Iterator[Contest | None]:
    """None if neither has an env."""
    uris = list(map(uri_of, pair))
    with contextlib.ExitStack() as stack:
        folders = [stack.enter_context(policy_folder(uri, workspace)).resolve() for uri in uris]
        theirs = stored_tasks(folders[1], workspace, trust)
        ours = stack.enter_context(scored_tasks(folders[0], workspace, trust))
        if theirs and not ours:
            raise InputError(
                "A model with no env cannot be tested against a champion that has one. "
                "Add real trials of both, or set the alias in MLflow."
            )
        tasks = _matched(ours, theirs or ours)
        yield Contest(uris, folders, tasks, measure, workspace, trust, monitor) if ours else None


def stored_estimate(version: "ModelVersion", workspace: Workspace) -> EstimateRecord | None:
    if not is_estimated(version):
        return None
    with model_folder(uri_of(version), workspace) as folder:
        return up_to_date(estimate_in(folder))


def paired_estimates(
    pair: Pair, ours: EstimateRecord, workspace: Workspace, trust: bool, monitor: Monitor
) -> list[Estimate]:
    """On the dataset, and with the settings, of the candidate's stored estimate, `ours`."""
    from ...artifacts.datasets.reader import open_dataset
    from ...rl_core.estimation.rollouts import estimate_returns

    theirs = stored_estimate(pair[1], workspace)
    if theirs and conditions_of(ours) == conditions_of(theirs):
        both: list[Estimate] = [ours, theirs]
        if all("bias" in estimate for estimate in both):  # else an earlier method made them
            return both
    candidate, champion = map(uri_of, pair)
    output = Slot(workspace, "demos", ours["demos_key"]).usable()
    if output is None or output.ref.digest != ours["demos_digest"]:
        raise InputError(
            f"{champion} must be estimated on the candidate's dataset, which {workspace.root} "
            "does not hold. Run the candidate's experiment here first."
        )
    table, config = open_dataset(output.path).table(), EstimateConfig(**ours["settings"])
    with like_a_stage(f"{candidate} or {champion}", monitor):
        policies = {
            "the candidate": load_policy(candidate, workspace=workspace.root, trust=trust),
            "the champion": load_policy(champion, workspace=workspace.root, trust=trust),
        }
        try:
            return estimate_returns(policies, table, config, monitor)
        except InputError as error:
            raise InputError(
                f"{candidate} cannot be compared with the champion, {champion}, on "
                f"'{ours['dataset']}'. {error} The champion stays. To replace it untested, set the "
                "alias in MLflow."
            ) from error


def _matched(ours: Sequence[Task], theirs: Sequence[Task]) -> list[dict[str, Task]]:
    """Where they share a task, both run in the candidate's env, whose code may be newer. Each has
    its own view of it, and its own instructions.
    """
    ours, theirs = _named_like(ours, theirs), _named_like(theirs, ours)
    candidate, champion = ({task.name: task for task in tasks} for tasks in (ours, theirs))
    for name in candidate.keys() & champion.keys():
        env, other = candidate[name].env, champion[name].env
        if changes := _differences(env, other):
            where = f" in the task '{name}'" if name else ""
            raise InputError(
                f"The candidate is for another env than the champion{where} ({changes}). {AFRESH}"
            )
        view = {setting: value for setting, value in other if setting in VIEW_SETTINGS}
        champion[name] = replace(champion[name], env=env.model_copy(update=view))
    return [candidate, champion]


def _named_like(tasks: Sequence[Task], others: Sequence[Task]) -> Sequence[Task]:
    """A plain env takes the name of the other model's task that has this env."""
    if not tasks or tasks[0].name or not others[0].name:
        return tasks
    same = [other for other in others if not _differences(tasks[0].env, other.env)]
    if len(same) != 1:
        raise InputError(
            f"One model has tasks, and {len(same) or 'none'} of them have the other's env, "
            f"{tasks[0].env.id}. So the two cannot be compared. {AFRESH}"
        )
    return [replace(tasks[0], name=same[0].name)]


def _differences(*envs: EnvConfig) -> str:
    ours, theirs = (
        flatten(env.model_dump(mode="json", exclude={*VIEW_SETTINGS}) | {"id": Path(env.id).name})
        for env in envs
    )
    changed = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))
    return "; ".join(f"env.{name} is {ours.get(name)}, not {theirs.get(name)}" for name in changed)
