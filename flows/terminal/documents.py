"""What `run`, `evaluate` and `promote` print with `--json`. Fields are only ever added to them."""

from typing import Literal, NotRequired, TypedDict

from ...artifacts.store.results import PolicyEstimate, StageEntry
from ...rl_core.rollout.score_document import ScoreDocument


class StageResult(StageEntry):
    seed: int
    cached: bool
    seconds: float
    path: str
    reasons: NotRequired[list[str]]  # why it was not cached


class ScoreResult(ScoreDocument):
    policy: str
    seed: int
    protocol: str
    model_uri: str | None
    normalized_score: NotRequired[float | None]
    reference: NotRequired[dict[str, float] | None]
    instructions: NotRequired[list[str]]  # that `evaluate` gave it, in place of its tasks' own


class TaskComparison(TypedDict):
    name: str
    candidate: float  # mean scores
    champion: float
    episodes: int
    worse: bool  # significantly, and by more than the margin for a task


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
    episodes: int  # for each task
    seed: int
    tasks: NotRequired[list[TaskComparison]]  # the least gain first


class TrialTest(TypedDict):
    """On real trials. The gain is in the success rate."""

    method: Literal["blind A/B", "Fisher"]
    gain: float
    p_value: float | None  # Fisher's
    looks: int  # Fisher tests of this pair so far
    trials: str  # a hash of those that there were


class Decision(TypedDict):
    candidate: str
    previous: str | None
    champion: str | None
    promoted: bool
    challenger: bool  # it won on an estimate, and got that alias instead
    decided: bool  # now, and not only repeated
    reason: str
    test: PairedTest | None
    trial_test: TrialTest | None


class Champion(TypedDict):
    model_uri: str
    reason: str
    score: str | None  # as its version's tag has it


class Rollback(TypedDict):
    previous: str
    champion: str | None


class RunDocument(TypedDict):
    name: str
    stages: list[StageResult]
    scores: list[ScoreResult]
    mlflow_run_id: str | None
    mlflow_experiment_id: NotRequired[str | None]
    overrides: NotRequired[list[str]]
    estimates: NotRequired[list[PolicyEstimate]]  # with no env
    promotions: NotRequired[list[Decision]]
    champions: NotRequired[list[Champion]]  # of its models, as the run leaves them
    errors: NotRequired[list[str]]
