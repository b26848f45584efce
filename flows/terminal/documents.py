"""What `run`, `evaluate` and `promote` print with `--json`. Fields are only ever added to them."""

from typing import NotRequired, TypedDict

from ...artifacts.store.results import PolicyEstimate, StageEntry
from ...rl_core.rollout.score_document import ScoreDocument


class StageResult(StageEntry):
    seed: int
    cached: bool
    seconds: float
    path: str


class ScoreResult(ScoreDocument):
    policy: str
    seed: int
    protocol: str
    model_uri: str | None
    normalized_score: NotRequired[float | None]
    reference: NotRequired[dict[str, float] | None]


class PairedTest(TypedDict):
    """The gains are in the score."""

    score_name: str
    candidate_score: float
    champion_score: float
    candidate_return: float
    champion_return: float
    gain: float
    least_gain: float
    margin: float
    confidence: float
    episodes: int
    seed: int


class Decision(TypedDict):
    candidate: str
    previous: str | None
    champion: str | None
    promoted: bool
    challenger: bool  # it won on an estimate, and got that alias instead
    reason: str
    test: PairedTest | None


class RunDocument(TypedDict):
    name: str
    stages: list[StageResult]
    scores: list[ScoreResult]
    mlflow_run_id: str | None
    estimates: NotRequired[list[PolicyEstimate]]  # with no env
    promotions: NotRequired[list[Decision]]
    errors: NotRequired[list[str]]
