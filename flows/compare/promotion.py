"""Move a model's `champion` alias, but only to a version that has beaten the champion.

All that was decided is kept in tags on the candidate's version, where the whole team sees it.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ...artifacts.loading import policy_folder
from ...artifacts.policies.description import read_description
from ...artifacts.store.files import hash_json
from ...artifacts.store.trials import rate_words, read_trials, summarise, trials_of
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.mlflow_client import readable_errors, writing
from ...artifacts.tracking.registry import (
    find_version,
    is_estimated,
    is_scored,
    open_registry,
    uri_of,
)
from ...artifacts.tracking.trials import tried_version
from ...artifacts.tracking.version_tags import set_tags, tags_of
from ...rl_core.base.errors import InputError, suggest
from ...rl_core.base.monitor import Monitor
from ...rl_core.base.parsing import parse
from ...rl_core.estimation.config import MAX_OOD_SHARE
from ...rl_core.rollout.evaluation_config import EvaluationConfig
from ...tasks.runtime import Listener
from ..settings.promotion_config import PromotionConfig
from ..terminal.documents import Champion, Decision, Rollback
from ..terminal.monitor import ListeningMonitor
from ..terminal.scored_env import check_env_files
from ..terminal.tables import ASSUMPTION, estimate_words
from .head_to_head import Contest, Pair, open_contest, paired_estimates, stored_estimate
from .real_trials import TrialPair, trial_test
from .significance import estimated_test, paired_test
from .task_test import episodes_for_each, seeds_needed, task_test
from .verdicts import (
    TASK_SETTINGS,
    Verdict,
    fresh_seed,
    identity,
    next_step,
    now,
    read_verdict,
    task_rule,
    verdict_tag,
)

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

ALIAS, CHALLENGER = "champion", "challenger"
TRIALS = "trials"  # as a score: real trials decide, although there may be an env
UNSCORED = "It has no score, so nothing shows that it is any good"
OOD = "Too many of its steps are out of the logs' distribution for its estimate to be trusted"


def promote(
    uri: str,
    workspace: Workspace,
    listener: Listener,
    *,
    score: str | None = None,
    trust: bool = False,
    **settings: Any,
) -> Decision:
    """As a person asks for it. `settings` are those of `[promotion]`, with None for a default."""
    config = parse(PromotionConfig, {k: v for k, v in settings.items() if v not in (None, [], ())})
    if score and score != TRIALS:
        parse(EvaluationConfig, {"score": score})
    monitor = ListeningMonitor(listener, "evaluate")
    with readable_errors(workspace):
        return Promoter(workspace, config, monitor, trust, score or None).promote(uri, by_hand=True)


@dataclass(frozen=True)
class Promoter:
    workspace: Workspace
    config: PromotionConfig
    monitor: Monitor
    trust: bool = False
    score: str | None = None  # the measure; by default, what the candidate was scored by

    def promote(self, uri: str, *, by_hand: bool) -> Decision:
        """A win that has since been undone counts again only `by_hand`."""
        client = open_registry(self.workspace, thorough=True)
        name = find_version(client, uri).name
        with self.workspace.lock(_lock_name(name)), writing(self.workspace):
            candidate = find_version(client, uri)
            number = client.get_registered_model(name).aliases.get(ALIAS)
            champion = client.get_model_version(name, number) if number else None
            verdict = self._challenge(client, candidate, champion, by_hand)
        promoted, previous = verdict.won and not verdict.pending, champion and uri_of(champion)
        return {
            "candidate": uri_of(candidate),
            "previous": previous,
            "champion": uri_of(candidate) if promoted else previous,
            "promoted": promoted,
            "challenger": verdict.pending,
            "decided": verdict.is_new,
            "reason": verdict.reason,
            "test": verdict.test,
            "trial_test": verdict.trial_test,
        }

    def _challenge(
        self,
        client: "MlflowClient",
        candidate: "ModelVersion",
        champion: "ModelVersion | None",
        by_hand: bool,
    ) -> Verdict:
        """Moves the aliases, and sets the tags."""
        uri = uri_of(candidate)
        if champion and uri_of(champion) == uri:
            return Verdict(False, "It is the champion already.")
        if champion and identity(champion) == identity(candidate):
            return Verdict(False, "The champion has the same weights, and acts the same.")
        if by_hand and champion and self.config.waive_tasks:  # a file's may outlive its task
            self._check_waived(champion)
        trials = champion and self._deciding_trials(candidate, champion, by_hand)
        estimated = is_estimated(candidate) and not trials
        assumption = f" {ASSUMPTION}" if estimated else ""
        has_episodes = "episodes" in self.config.model_fields_set
        if by_hand and trials and has_episodes:
            raise InputError("Real trials decide this, so --episodes does not apply.")
        if by_hand and estimated and (has_episodes or self.score not in (None, "return", TRIALS)):
            raise InputError(f"{uri} has no env, so --score and --episodes do not apply.")
        if not by_hand and (when := tags_of(candidate).get("promotion.rolled_back")):
            return Verdict(False, f"It was rolled back on {when[:10]}.")
        if not (by_hand or trials) and (lack := _lack_of_evidence(candidate)):
            reason = f"{lack}.{assumption} To promote it anyway: demoflow promote {uri}"
            is_new = tags_of(candidate).get("promotion") != (note := f"Not promoted. {reason}")
            set_tags(client, candidate, {"promotion": note})
            return Verdict(False, reason, is_new=is_new)

        measure = self.score or tags_of(candidate).get("score_name", "return")
        evidence = tags_of(candidate).get("estimate_key", measure)
        # One tag counts all tests on trials, whatever their settings.
        tag = verdict_tag(champion, TRIALS if trials else evidence + task_rule(self.config))
        stored, earlier = read_verdict(tags_of(candidate).get(tag)), ""
        verdict = stored if stored and self._stands(stored, trials, by_hand) else None
        if verdict:
            earlier = f"This was decided on {verdict.time[:10]}. "
            if not (verdict.won and (by_hand or verdict.pending)):
                reason = earlier + verdict.reason + assumption + next_step(verdict, uri, estimated)
                return replace(verdict, won=False, reason=reason)
        # What is served must be whole, and its score must be of the env that it has.
        with policy_folder(uri, self.workspace) as folder:
            check_env_files(folder, self.workspace)
        if trials and not verdict:
            won, reason, test = trial_test(trials, stored and stored.trial_test, self.config)
            verdict = Verdict(won, reason, trial_test=test)
        verdict = verdict or self._decide(candidate, champion, measure)

        may_replace = by_hand or self.config.on_estimates or not (estimated and champion)
        verdict.pending = verdict.won and not may_replace
        reason, outcome = verdict.reason + assumption, "Not promoted"
        if verdict.pending:
            client.set_registered_model_alias(candidate.name, CHALLENGER, candidate.version)
            reason += (
                " So a run replaces the champion only with promotion.on_estimates = true. "
                f"To do it yourself: demoflow promote {uri}"
            )
        elif verdict.won:
            _make_champion(client, candidate, champion)
            outcome = "Promoted"
        # After the move: a kill in between then costs a note, and not the promotion.
        rival = f" over version {champion.version}" if champion else ""
        set_tags(client, candidate, {"promotion": f"{outcome}{rival}. {reason}"})
        set_tags(client, candidate, {tag: verdict.as_tag()})
        is_new = not (earlier and verdict.pending)
        return replace(verdict, reason=earlier + reason, is_new=is_new)

    def _check_waived(self, champion: "ModelVersion") -> None:
        with policy_folder(uri_of(champion), self.workspace) as folder:
            tasks = list(read_description(folder).get("tasks", ()))
        trials = trials_of(tried_version(champion), read_trials(self.workspace))
        tasks += [each["task"] for each in trials if each["task"]]
        for task in self.config.waive_tasks:
            if task not in tasks:
                raise InputError(
                    f"The champion has no task '{task}'. {suggest(task, tasks)}".strip()
                )

    def _deciding_trials(
        self, candidate: "ModelVersion", champion: "ModelVersion", by_hand: bool
    ) -> TrialPair | None:
        """With no env, real trials of both come before estimates, unless a person says not."""
        trials = read_trials(self.workspace)
        pair = TrialPair(tried_version(candidate), tried_version(champion), trials)
        if self.score == TRIALS and not pair.shared:
            raise _no_shared_trials((candidate, champion))
        if not pair.shared or self.score == TRIALS:
            return pair if pair.shared else None
        with policy_folder(uri_of(candidate), self.workspace) as folder:
            description = read_description(folder)
        has_env = description["env"] or "tasks" in description
        return None if has_env or (by_hand and self.score and is_estimated(candidate)) else pair

    def _stands(self, verdict: Verdict, trials: TrialPair | None, by_hand: bool) -> bool:
        """A lost test gets another chance on new trials, or from a person on more episodes."""
        given = self.config.model_fields_set & {"episodes", "margin", "confidence"}
        if trials and verdict.trial_test:
            given |= self.config.model_fields_set & TASK_SETTINGS
            if verdict.trial_test["trials"] != trials.digest:
                return False
        if (test := verdict.test) and not verdict.won:
            is_default = "tasks" in test and "episodes" not in given
            return is_default or not (by_hand and self.config.episodes > test["episodes"])
        return not (given and (by_hand or verdict.pending))

    def _decide(
        self, candidate: "ModelVersion", champion: "ModelVersion | None", measure: str
    ) -> Verdict:
        reason, lack = "There was no champion.", _lack_of_evidence(candidate)
        estimate, stored = stored_estimate(candidate, self.workspace), read_trials(self.workspace)
        trials = trials_of(tried_version(candidate), stored)
        if champion:
            pair, where = (candidate, champion), (self.workspace, self.trust, self.monitor)
            with open_contest(pair, measure, *where) as contest:
                if contest:
                    return self._run_episodes(contest, pair)
            if estimate and not lack:
                ours, theirs = paired_estimates(pair, estimate, *where)
                return Verdict(*estimated_test(ours, theirs, estimate["dataset"], self.config))
            if trials and trials_of(tried_version(champion), stored):
                raise _no_shared_trials(pair)
            reason = "Neither it nor the champion has an env, and not both have real trials."
        if trials:
            reason += f" Of its real trials, {rate_words(summarise(trials))}."
            reason += " It is promoted only because you asked." if champion else ""
        elif lack:
            reason += f" {lack}: it is promoted only because you asked."
        elif estimate:
            reason += f" Its score is {estimate_words(estimate)}."
        return Verdict(True, reason)

    def _run_episodes(self, contest: Contest, pair: Pair) -> Verdict:
        ours, theirs = map(list, contest.tasks)
        episodes = episodes_for_each(len(ours), self.config)
        if ours != [""]:
            seed = fresh_seed(pair, seeds_needed(episodes))
            return Verdict(*task_test(ours, theirs, contest.scores, seed, self.config))
        seed = fresh_seed(pair, episodes)
        candidate, champion = contest.scores(ours, seed, episodes)
        return Verdict(*paired_test(candidate, champion, seed, self.config))


def roll_back(model: str, workspace: Workspace) -> Rollback:
    """Undo the promotion that made the champion. `model` is a name, or the champion's URI."""
    name = re.split("[/@]", model.removeprefix("models:/"))[0]
    with readable_errors(workspace):
        client = open_registry(workspace, thorough=True)
    with readable_errors(workspace), workspace.lock(_lock_name(name)), writing(workspace):
        champion = find_version(client, f"models:/{name}@{ALIAS}")
        names_a_version = model.removeprefix("models:/").rstrip("/") != name
        if names_a_version and uri_of(find_version(client, model)) != uri_of(champion):
            raise InputError(f"{model} is not the champion; {uri_of(champion)} is.")
        replaced = tags_of(champion).get("promotion.replaced")
        # By digest, as a version that was deleted and put back has another number.
        found = client.search_model_versions(f"name = '{name}' and tags.digest = '{replaced}'")
        if not found and replaced != "none":
            raise InputError(
                f"The champion before {uri_of(champion)} has been deleted, or the alias was not "
                "moved by demoflow. Move it in MLflow."
            )
        number = tags_of(champion).get("promotion.replaced_version")
        earlier = min(found, key=lambda v: (str(v.version) != number, int(v.version)), default=None)
        if earlier:
            with policy_folder(uri_of(earlier), workspace):  # which refuses a damaged one
                pass
        undone = f"Rolled back. Before that: {champion.tags.get('promotion', 'promoted.')}"
        set_tags(client, champion, {"promotion.rolled_back": now(), "promotion": undone})
        if earlier:
            again = f"Promoted again, as version {champion.version} was rolled back."
            set_tags(client, earlier, {"promotion": again})
            client.set_registered_model_alias(name, ALIAS, earlier.version)
        else:
            client.delete_registered_model_alias(name, ALIAS)
    return {"previous": uri_of(champion), "champion": earlier and uri_of(earlier)}


def champions(client: "MlflowClient", names: Iterable[str]) -> list[Champion]:
    """Of those of these models that have one."""
    found: list[Champion] = []
    for model in (m for name in names for m in client.search_registered_models(f"name = '{name}'")):
        if number := model.aliases.get(ALIAS):
            version = client.get_model_version(model.name, number)
            if not (reason := version.tags.get("promotion", "")).startswith("Promoted"):
                reason = "Its alias was set in MLflow."
            score = version.tags.get("score")
            found.append({"model_uri": uri_of(version), "reason": reason, "score": score})
    return found


def _no_shared_trials(pair: Pair) -> InputError:
    return InputError(
        f"{uri_of(pair[0])} and the champion, {uri_of(pair[1])}, have no real trials of the same "
        "task. `demoflow trials list` shows theirs, and `demoflow trials add --task` enters more."
    )


def _lack_of_evidence(version: "ModelVersion") -> str | None:
    """Why only a person may promote it."""
    if not is_estimated(version):
        return None if is_scored(version) else UNSCORED
    return OOD if float(tags_of(version)["straying"]) > MAX_OOD_SHARE else None


def _make_champion(
    client: "MlflowClient", winner: "ModelVersion", loser: "ModelVersion | None"
) -> None:
    set_tags(client, winner, {"promotion.replaced": loser.tags["digest"] if loser else "none"})
    if loser:  # several versions have one digest, if only their envs differ
        set_tags(client, winner, {"promotion.replaced_version": str(loser.version)})
    client.set_registered_model_alias(winner.name, ALIAS, winner.version)
    if CHALLENGER in winner.aliases:
        client.delete_registered_model_alias(winner.name, CHALLENGER)
    set_tags(client, winner, {"promotion.rolled_back": None})


def _lock_name(model: str) -> str:
    return f"promotion-{hash_json(model)[:16]}"
