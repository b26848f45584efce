"""The shapes of the documents that `--json` prints. Fields are only ever added to them."""

from typing import Literal, NotRequired, TypedDict

from ...artifacts.store.results import Conditions, PolicyEstimate, Reference, StageSummary
from ...rl_core.rollout.score_document import ScoreDocument

# run and evaluate


class StageResult(StageSummary):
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
    reference: NotRequired[Reference | None]


class EstimateResult(PolicyEstimate):
    seed: int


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


class Rollback(TypedDict):
    previous: str
    champion: str | None


class RunDocument(TypedDict):
    name: str
    stages: list[StageResult]
    scores: list[ScoreResult]
    mlflow_run_id: str | None
    estimates: NotRequired[list[EstimateResult]]  # with no env
    promotions: NotRequired[list[Decision]]
    errors: NotRequired[list[str]]


# compare


class ModelScore(TypedDict):
    seed: int | None
    mean_score: float
    mean_return: float
    model_uri: str | None


class Summary(TypedDict):
    """`interval` is the return's. The IQM and the normalised figures are the score's."""

    name: str
    algo: str | None
    seeds: int
    over: Literal["seeds", "episodes"]
    score_name: str
    mean_score: float
    score_interval: list[float] | None
    mean_return: float
    interval: list[float] | None
    iqm: float
    iqm_interval: list[float] | None
    normalized_score: float | None
    normalized_interval: list[float | None] | None
    success_rate: float | None
    models: list[ModelScore]
    failed_seeds: list[int]


class Advice(TypedDict):
    """What would settle a "cannot tell"."""

    more_seeds: int | None  # None if no reasonable number would, or if it cannot be known yet
    reason: str
    commands: list[str]


class Pair(TypedDict):
    first: str
    second: str
    difference: float
    interval: list[float] | None
    verdict: Literal["better", "cannot tell"]
    probability_of_improvement: NotRequired[float]  # estimates have neither this nor the next
    advice: NotRequired[Advice | None]


class Group(TypedDict):
    conditions: Conditions
    entries: list[Summary]
    pair_confidence: float
    pairs: list[Pair]


class EstimateSummary(TypedDict):
    """The mean of a row's estimates; or for the logs' row, their observed return."""

    name: str
    algo: str | None
    seeds: int
    value: float
    low: float | None  # None if too many of its steps are out of distribution
    high: float | None
    straying: float | None  # the share of such steps
    model_uri: str | None  # of the seed with the highest estimate


class EstimateGroup(TypedDict):
    dataset: str
    demos_digest: str
    horizon: int
    entries: list[EstimateSummary]
    pair_confidence: float
    pairs: list[Pair]


class Comparison(TypedDict):
    groups: list[Group]
    estimates: list[EstimateGroup]  # of policies that have no env
    differences: list[str]
