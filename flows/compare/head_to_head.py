"""Measure a candidate and a champion alike: on the same episodes, or on the same logs."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from ...artifacts.loading import load_policy, policy_folder, stored_env
from ...artifacts.store.outputs import Slot
from ...artifacts.store.results import EstimateRecord
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.text import flatten
from ...rl_core.base.errors import InputError
from ...rl_core.base.monitor import Monitor
from ...rl_core.envs.config import VIEW_SETTINGS, EnvConfig
from ...rl_core.estimation.config import Estimate, EstimateConfig
from ...rl_core.rollout.evaluation_config import EvaluationConfig
from ...rl_core.rollout.score_document import ScoreDocument
from ..terminal.monitor import like_a_stage
from ..terminal.scored_env import scored_env


@dataclass(frozen=True)
class HeadToHead:
    """Results are the candidate's, and then the champion's."""

    candidate: str  # URIs
    champion: str
    workspace: Workspace
    trust: bool
    monitor: Monitor

    def scores(self, evaluation: EvaluationConfig) -> list[ScoreDocument]:
        """Empty if neither has an env."""
        from ...rl_core.envs.pool import EnvPool
        from ...rl_core.rollout.scoring import score

        uris, home, scores = (self.candidate, self.champion), self.workspace, []
        with contextlib.ExitStack() as stack:
            folders = [stack.enter_context(policy_folder(uri, home)) for uri in uris]
            if not (envs := _shared_env(*(stored_env(f, home, self.trust) for f in folders))):
                return []
            base = stack.enter_context(scored_env(folders[0], envs[0], home)).base
            for uri, folder, env in zip(uris, folders, envs, strict=True):
                with like_a_stage(uri, self.monitor), EnvPool(env.within(base)) as pool:
                    policy = load_policy(folder, workspace=home.root, trust=self.trust)
                    scores.append(score(pool, policy, evaluation, self.monitor))
        return scores

    def estimates(self, stored: EstimateRecord) -> list[Estimate]:
        """On the dataset, and with the settings, of the candidate's `stored` estimate."""
        from ...artifacts.datasets.reader import open_dataset
        from ...rl_core.estimation.rollouts import estimate_returns

        output = Slot(self.workspace, "demos", stored["demos_key"]).usable()
        if output is None or output.ref.digest != stored["demos_digest"]:
            raise InputError(
                f"{self.champion} must be estimated on the candidate's dataset, which "
                f"{self.workspace.root} does not hold. Run the candidate's experiment here first."
            )
        table, config = open_dataset(output.path).table(), EstimateConfig(**stored["settings"])
        with like_a_stage(f"{self.candidate} or {self.champion}", self.monitor):
            policies = {
                name: load_policy(uri, workspace=self.workspace.root, trust=self.trust)
                for name, uri in (
                    ("the candidate", self.candidate),
                    ("the champion", self.champion),
                )
            }
            try:
                return estimate_returns(policies, table, config, self.monitor)
            except InputError as error:
                raise InputError(
                    f"{self.candidate} cannot be compared with the champion, {self.champion}, on "
                    f"'{stored['dataset']}'. {error} The champion stays. To replace it untested, "
                    "set the alias in MLflow."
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
