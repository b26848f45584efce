"""Move a model's `champion` alias, but only to a version that has beaten the champion.

All that was decided is kept in tags on the candidate's version, where the whole team sees it.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...artifacts.loading import load_policy, policy_folder, stored_env
from ...artifacts.store.files import hash_json
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.registry import find_version, open_registry, uri_of
from ...artifacts.tracking.runs import flatten
from ...rl_core.base import seeds
from ...rl_core.base.comparison import difference
from ...rl_core.base.errors import InputError
from ...rl_core.base.monitor import Monitor
from ...rl_core.envs.config import VIEW_SETTINGS, EnvConfig
from ...rl_core.play.evaluation_config import EvaluationConfig
from ..settings.promotion_config import PromotionConfig
from ..terminal.playing import as_in_a_run

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

ALIAS = "champion"
DEFAULT_MARGIN = 0.01  # of the champion's mean return


class NoContest(InputError):
    """The two versions have no env in common to play in."""


def judge(
    candidate: list[float], champion: list[float], config: PromotionConfig
) -> tuple[bool, str, dict[str, Any]]:
    """Whether the candidate's returns beat the champion's on the same episodes, and why."""
    # The lower end of this two-sided interval is the one-sided bound.
    gain, interval = difference(
        np.array([candidate]), np.array([champion]), 2 * config.confidence - 1
    )
    assert interval
    ours, theirs, least = float(np.mean(candidate)), float(np.mean(champion)), interval[0]
    margin = DEFAULT_MARGIN * abs(theirs) if config.margin is None else config.margin
    bound = f"at least {least:.4g} with {100 * config.confidence:g}% confidence"
    if gain <= 0:
        why = "no gain"
    elif least <= 0:
        why = f"a gain of {gain:.4g} that may be luck ({bound})"
    else:
        side = "is below" if gain < margin else "meets"
        why = f"a gain of {gain:.4g} ({bound}), which {side} the margin of {margin:.4g}"
    reason = f"It scored {ours:.4g} against {theirs:.4g} on {len(candidate)} fresh episodes: {why}."
    test = {"candidate_return": ours, "champion_return": theirs, "gain": gain, "least_gain": least}
    test |= {"margin": margin, "confidence": config.confidence, "episodes": len(candidate)}
    return least > 0 and gain >= margin, reason, test


@dataclass(frozen=True)
class Contest:
    workspace: Workspace
    config: PromotionConfig
    monitor: Monitor
    trust: bool = False

    def promote(self, uri: str, *, by_hand: bool) -> dict[str, Any]:
        """A win that has since been undone counts again only `by_hand`."""
        client = open_registry(self.workspace)
        with _one_at_a_time(self.workspace, find_version(client, uri).name):
            candidate = find_version(client, uri)
            champion = _champion(client, candidate.name)
            about = {"candidate": uri_of(candidate), "previous": champion and uri_of(champion)}

            def outcome(promoted: bool, reason: str, test: Any = None) -> dict[str, Any]:
                now = about["candidate" if promoted else "previous"]
                return about | {
                    "champion": now,
                    "promoted": promoted,
                    "reason": reason,
                    "test": test,
                }

            if champion and _identity(champion) == _identity(candidate):
                return outcome(False, "It is the champion already.")
            if not by_hand and (when := candidate.tags.get("promotion.rolled_back")):
                return outcome(False, f"It was rolled back on {when[:10]}.")

            tag = f"promotion.against.{_identity(champion) if champion else 'none'}"
            if tag in candidate.tags:
                record = json.loads(candidate.tags[tag])
                reason = f"This was decided on {record['time'][:10]}. {record['reason']}"
                if not record["won"]:
                    return outcome(False, reason, record["test"])
                if not by_hand:
                    return outcome(False, f"{reason} The alias has since been moved.")
                self._check(candidate)
            else:
                try:
                    record = self._decide(candidate, champion)
                except NoContest as error:
                    if by_hand:
                        raise
                    return outcome(False, str(error))
                reason = record["reason"]

            if record["won"]:
                _crown(client, candidate, champion)
            # After the move: a kill in between then costs a note, and not the promotion.
            word = "Promoted" if record["won"] else "Not promoted"
            rival = f" over version {champion.version}" if champion else ""
            _set_tag(client, candidate, "promotion", f"{word}{rival}. {record['reason']}")
            _set_tag(client, candidate, tag, json.dumps(record))
            return outcome(record["won"], reason, record["test"])

    def _decide(self, candidate: "ModelVersion", champion: "ModelVersion | None") -> dict[str, Any]:
        if champion is None:
            self._check(candidate)
            return {"won": True, "reason": "There was no champion.", "test": None, "time": _now()}
        first_seed = _fresh_seed(candidate, champion, self.config.episodes)
        won, reason, test = judge(*self._play(candidate, champion, first_seed), self.config)
        return {"won": won, "reason": reason, "test": test | {"seed": first_seed}, "time": _now()}

    def _check(self, version: "ModelVersion") -> None:
        """A damaged model must not become what is served."""
        with policy_folder(uri_of(version), self.workspace):
            pass

    def _play(
        self, candidate: "ModelVersion", champion: "ModelVersion", first_seed: int
    ) -> tuple[list[float], list[float]]:
        from ...rl_core.envs.pool import EnvPool
        from ...rl_core.play.scoring import score

        evaluation = EvaluationConfig(episodes=self.config.episodes, seed=first_seed)
        with contextlib.ExitStack() as stack:
            stack.enter_context(as_in_a_run())
            folders = [
                stack.enter_context(policy_folder(uri_of(version), self.workspace))
                for version in (candidate, champion)
            ]
            envs = _same_game(*(stored_env(f, self.workspace, self.trust) for f in folders))
            returns = []
            for folder, env in zip(folders, envs, strict=True):
                policy = load_policy(folder, workspace=self.workspace.root, trust=self.trust)
                with EnvPool(env) as pool:
                    returns.append(score(pool, policy, evaluation, self.monitor)["returns"])
        return returns[0], returns[1]


def roll_back(model: str, workspace: Workspace) -> dict[str, Any]:
    """Undo the promotion that made the champion. `model` is a name, or the champion's URI."""
    client = open_registry(workspace)
    name = re.split("[/@]", model.removeprefix("models:/"))[0]
    with _one_at_a_time(workspace, name):
        champion = find_version(client, f"models:/{name}@{ALIAS}")
        names_a_version = model.removeprefix("models:/").rstrip("/") != name
        if names_a_version and uri_of(find_version(client, model)) != uri_of(champion):
            raise InputError(f"{model} is not the champion; {uri_of(champion)} is.")
        if (replaced := champion.tags.get("promotion.replaced")) is None:
            raise InputError(
                f"{uri_of(champion)} was not made champion by demoflow, so there is no promotion "
                "to undo. Move the alias in MLflow."
            )
        earlier = None
        if replaced != "none":
            # By digest, as a version that was deleted and put back has another number.
            found = client.search_model_versions(f"name = '{name}' and tags.digest = '{replaced}'")
            if not found:
                raise InputError(f"The champion before {uri_of(champion)} has been deleted.")
            earlier = min(found, key=lambda version: int(version.version))
            with policy_folder(uri_of(earlier), workspace):  # which refuses a damaged one
                pass
        _set_tag(client, champion, "promotion.rolled_back", _now())
        if earlier:
            client.set_registered_model_alias(name, ALIAS, earlier.version)
        else:
            client.delete_registered_model_alias(name, ALIAS)
    return {"previous": uri_of(champion), "champion": earlier and uri_of(earlier)}


def _crown(client: "MlflowClient", winner: "ModelVersion", loser: "ModelVersion | None") -> None:
    _set_tag(client, winner, "promotion.replaced", loser.tags["digest"] if loser else "none")
    client.set_registered_model_alias(winner.name, ALIAS, winner.version)
    if "promotion.rolled_back" in winner.tags:
        client.delete_model_version_tag(winner.name, winner.version, "promotion.rolled_back")


def _champion(client: "MlflowClient", name: str) -> "ModelVersion | None":
    number = client.get_registered_model(name).aliases.get(ALIAS)
    return None if number is None else find_version(client, f"models:/{name}/{number}")


def _identity(version: "ModelVersion") -> str:
    """Its weights and how it acts, whatever its number."""
    if "digest" not in version.tags:
        raise InputError(f"{uri_of(version)} was not registered by demoflow.")
    return hash_json([version.tags["digest"], version.tags.get("acting")])[:16]


def _fresh_seed(candidate: "ModelVersion", champion: "ModelVersion", episodes: int) -> int:
    """The first of a run of seeds that neither was trained, validated or evaluated on.

    The pair fixes it, so that even a lost record gives no second roll of the dice.
    """
    pair = sorted([_identity(candidate), _identity(champion)])
    scored = [v.tags for v in (candidate, champion) if "evaluation_seed" in v.tags]
    used = [(int(tags["evaluation_seed"]), int(tags["episodes"])) for tags in scored]
    while True:
        pair = hash_json(pair)
        first = int(pair, 16) % (len(seeds.EVALUATION) - episodes)
        if all(first + episodes <= start or first >= start + count for start, count in used):
            return first


def _same_game(candidate: EnvConfig | None, champion: EnvConfig | None) -> list[EnvConfig]:
    """Both play in the candidate's env, whose code may be newer, each with its own view of it."""
    if candidate is None or champion is None:
        raise NoContest("A model with no env cannot be tested. Set the alias in MLflow.")
    ours, theirs = (
        flatten(env.model_dump(mode="json", exclude={*VIEW_SETTINGS}) | {"id": Path(env.id).name})
        for env in (candidate, champion)
    )
    if changed := sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
        changes = "; ".join(f"env.{n} is {ours.get(n)}, not {theirs.get(n)}" for n in changed)
        raise NoContest(
            f"The candidate is for another env than the champion ({changes}). "
            "Delete the champion alias in MLflow to start afresh."
        )
    view = {name: value for name, value in champion if name in VIEW_SETTINGS}
    return [candidate, candidate.model_copy(update=view)]


@contextlib.contextmanager
def _one_at_a_time(workspace: Workspace, model: str) -> Iterator[None]:
    with workspace.lock(f"promotion-{hash_json(model)[:16]}"):
        yield


def _set_tag(client: "MlflowClient", version: "ModelVersion", name: str, value: str) -> None:
    client.set_model_version_tag(version.name, version.version, name, value)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
