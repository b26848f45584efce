"""A promotion's verdict, as a tag on the candidate keeps it, so that no pair gets a second draw."""

import json
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from ...artifacts.store.files import hash_json
from ...artifacts.tracking.registry import (
    uri_of,
)
from ...artifacts.tracking.version_tags import tags_of
from ...rl_core.base import seeds
from ...rl_core.base.errors import InputError
from ..settings.promotion_config import PromotionConfig
from ..terminal.documents import PairedTest, TrialTest
from ..terminal.promotion_description import SHOWN_TASKS
from .head_to_head import Pair

if TYPE_CHECKING:
    from mlflow.entities.model_registry import ModelVersion


TASK_SETTINGS = {"task_margin", "waive_tasks"}


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass
class Verdict:
    """Stored in a tag of the candidate's, if the two were compared."""

    won: bool
    reason: str
    test: PairedTest | None = None
    time: str = field(default_factory=now)
    pending: bool = False  # it won on an estimate, and is only the challenger so far
    trial_test: TrialTest | None = None
    is_new: bool = False  # not stored: whether this call reached it

    def as_tag(self) -> str:
        stored = {name: value for name, value in asdict(self).items() if name != "is_new"}
        if stored["test"] and "tasks" in stored["test"]:  # a tag has little room
            del stored["test"]["tasks"][SHOWN_TASKS:]
        return json.dumps({name: value for name, value in stored.items() if value is not None})


def read_verdict(tag: str | None) -> Verdict | None:
    if tag is None:
        return None
    verdict = Verdict(**json.loads(tag))
    if (test := verdict.test) and "score_name" not in test:  # 0.1.0 went by the return
        test["score_name"] = "return"
        test["candidate_score"] = test["candidate_return"]
        test["champion_score"] = test["champion_return"]
    return verdict


def next_step(verdict: Verdict, uri: str, estimated: bool) -> str:
    if verdict.won:
        return " The alias has since been moved."
    if test := verdict.test:
        more = max(2 * test["episodes"], 0 if "tasks" in test else 100)
        return (
            " Other settings apply only to a new test, which you ask for on more episodes: "
            f"demoflow promote {uri} --episodes {more}"
        )
    if estimated:
        return f" To decide by another margin or confidence, give it to: demoflow promote {uri}"
    return " Further trials would be tested anew." if verdict.trial_test else ""


def identity(version: "ModelVersion") -> str:
    """Its weights and how it acts, whatever its number."""
    if "digest" not in version.tags:
        raise InputError(f"{uri_of(version)} was not registered by demoflow.")
    return hash_json([version.tags["digest"], tags_of(version).get("acting")])[:16]


def fresh_seed(versions: Pair, episodes: int) -> int:
    """The first of a run of seeds that neither was trained, validated or evaluated on.

    The pair fixes it, so that even a lost record gives no second draw.
    """
    pair = sorted(map(identity, versions))
    scored = [tags for tags in map(tags_of, versions) if "evaluation_seed" in tags]
    used = [(int(tags["evaluation_seed"]), int(tags["episodes"])) for tags in scored]
    while True:
        pair = hash_json(pair)
        first = int(pair, 16) % (len(seeds.EVALUATION) - episodes)
        if all(first + episodes <= start or first >= start + count for start, count in used):
            return first


def task_rule(config: PromotionConfig) -> str:
    """Empty for the default."""
    rule = config.model_dump(include=TASK_SETTINGS, exclude_defaults=True)
    return json.dumps(rule) if rule else ""


def verdict_tag(champion: "ModelVersion | None", measure: str) -> str:
    """A verdict holds for one champion, by one measure or one estimate."""
    rival = identity(champion) if champion else "none"
    suffix = "" if measure == "return" else f".{hash_json(measure)[:8]}"  # as 0.1.0 stored it
    return f"promotion.against.{rival}{suffix}"
