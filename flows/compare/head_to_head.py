"""Measure a candidate and a champion alike: on the same episodes, or on the same logs.

A pair, and its results, are the candidate's and then the champion's.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ...artifacts.loading import load_policy, policy_folder, stored_env
from ...artifacts.store.outputs import Slot
from ...artifacts.store.results import EstimateRecord, up_to_date
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.registry import estimate_in, is_estimated, model_folder, uri_of
from ...artifacts.tracking.text import flatten
from ...rl_core.base.errors import InputError
from ...rl_core.base.monitor import Monitor
from ...rl_core.envs.config import VIEW_SETTINGS, EnvConfig
from ...rl_core.estimation.config import Estimate, EstimateConfig
from ...rl_core.rollout.evaluation_config import EvaluationConfig
from ...rl_core.rollout.score_document import ScoreDocument
from ..terminal.monitor import like_a_stage
from ..terminal.scored_env import scored_env
from .entries import conditions_of

if TYPE_CHECKING:
    from mlflow.entities.model_registry import ModelVersion

Pair = Sequence["ModelVersion"]


def paired_scores(
    pair: Pair, evaluation: EvaluationConfig, workspace: Workspace, trust: bool, monitor: Monitor
) -> list[ScoreDocument]:
    """Empty if neither has an env."""
    from ...rl_core.envs.pool import EnvPool
    from ...rl_core.rollout.scoring import score

    uris, scores = list(map(uri_of, pair)), []
    with contextlib.ExitStack() as stack:
        folders = [stack.enter_context(policy_folder(uri, workspace)) for uri in uris]
        if not (envs := _shared_env(*(stored_env(f, workspace, trust) for f in folders))):
            return []
        base = stack.enter_context(scored_env(folders[0], envs[0], workspace)).base
        for uri, folder, env in zip(uris, folders, envs, strict=True):
            with like_a_stage(uri, monitor), EnvPool(env.within(base)) as pool:
                policy = load_policy(folder, workspace=workspace.root, trust=trust)
                scores.append(score(pool, policy, evaluation, monitor))
    return scores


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


def _shared_env(candidate: EnvConfig | None, champion: EnvConfig | None) -> list[EnvConfig]:
    """Both run in the candidate's env, whose code may be newer, each with its own view of it."""
    if candidate is None and champion is None:
        return []
    if candidate is None:
        raise InputError(
            "A model with no env cannot be tested against a champion that has one. "
            "Set the alias in MLflow."
        )
    if champion is None:
        return [candidate, candidate]
    ours, theirs = (
        flatten(env.model_dump(mode="json", exclude={*VIEW_SETTINGS}) | {"id": Path(env.id).name})
        for env in (candidate, champion)
    )
    if changed := sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
        changes = "; ".join(f"env.{n} is {ours.get(n)}, not {theirs.get(n)}" for n in changed)
        raise InputError(
            f"The candidate is for another env than the champion ({changes}). "
            "Delete the champion alias in MLflow to start afresh."
        )
    view = {name: value for name, value in champion if name in VIEW_SETTINGS}
    return [candidate, candidate.model_copy(update=view)]
