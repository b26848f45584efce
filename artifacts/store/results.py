"""What each experiment last gave, so that `compare` and `report` need not search the workspace.

    results/<experiment>/latest.json            the variants of its latest run or sweep
    results/<experiment>/<variant>/<seed>.json  that seed's stages and scores

A variant is named by its settings and code, so seeds that were run at different times add up.
"""

import contextlib
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from ...rl_core.base.errors import DamagedError, InputError, suggest
from ...rl_core.estimation.config import Estimate
from ...rl_core.rollout.score_document import ScoreDocument
from .files import hash_json, read_sealed, write_sealed
from .reads import Read
from .workspace import Workspace, slug

VERSION = 1


class Conditions(TypedDict):
    """What two scores must share, to be ranked against each other."""

    protocol: str
    env: dict[str, Any]  # its settings, but for those that only change a policy's view
    env_code: dict[str, str]  # hashes of the user's code and files
    env_details: dict[str, Any]  # such as a ROM's hash
    evaluation: dict[str, Any]  # its episodes for each task, seed and score
    tasks: NotRequired[dict[str, Any]]  # each one's env and instructions; `env` is what they share


class ScoreRecord(ScoreDocument):
    """Also a registered model's `score.json`."""

    key: str  # of its evaluation
    conditions: Conditions
    reference: dict[str, float] | None  # takes the place of the two baselines' scores
    random_score: NotRequired[float]
    expert_score: NotRequired[float]
    reads: NotRequired[list[Read]]  # what its env read besides its code; stored as lists
    folder: NotRequired[str]  # the experiment's, which those start from, from the workspace


class EstimateRecord(Estimate):
    """Also a registered model's `estimate.json`."""

    key: str  # of its stage
    dataset: str  # the name of the one that it was made on
    demos_key: str
    demos_digest: str
    settings: dict[str, Any]


class OfPolicy(TypedDict):
    stage: str  # the evaluation's or the estimate's
    policy: str
    seed: int
    model_uri: str | None


class PolicyScore(ScoreRecord, OfPolicy): ...


class PolicyEstimate(EstimateRecord, OfPolicy): ...


class Input(TypedDict):
    """An edge of the experiment's graph."""

    role: str  # "demos", "demos.1", …, "init", "expert" or "policy"
    name: str  # a stage's; or for an init from elsewhere, its URI or folder
    digest: str
    share: NotRequired[float]  # a dataset's, of a student's batches


class StageEntry(TypedDict):
    """As it is stored, and also in `run --json` and in a model's `lineage.json`."""

    name: str
    kind: str
    key: str
    digest: str
    algo: str | None
    task: NotRequired[str]  # if it is one task's part of a stage
    imitates: NotRequired[bool]  # a student's: whether its held-out figures say how good it is
    inputs: list[str]  # names of stages
    made_from: list[Input]
    acting: dict[str, Any]
    metrics: dict[str, Any]
    mlflow_run_id: str | None
    model_uri: str | None


class SeedRecord(TypedDict):
    seed: int
    stages: list[StageEntry]
    scores: list[PolicyScore]
    estimates: list[PolicyEstimate]
    failed: list[str]  # names of stages
    sources: list[str]  # the files in the workspace that its stages read, such as downloads


class Invocation(TypedDict):
    """Enough to run more seeds."""

    source: str  # a recipe's name, or a file's absolute path
    folder: str  # where the command was given, which a recipe's relative paths start from
    overrides: list[str]
    grid: list[str]


class Variant(TypedDict):
    id: str
    label: str  # its part of a sweep's grid
    stage_labels: dict[str, str]
    settings: dict[str, Any]
    mlflow_run_id: str | None
    invocation: NotRequired[Invocation]


class StoredVariant(Variant):
    seeds: list[SeedRecord]


def save_seed(workspace: Workspace, experiment: str, variant: str, record: SeedRecord) -> None:
    path = _folder(workspace, experiment) / variant / f"{record['seed']}.json"
    write_sealed(path, "result", VERSION, record)


def save_latest(workspace: Workspace, experiment: str, variants: Sequence[Variant]) -> None:
    path = _folder(workspace, experiment) / "latest.json"
    entries = [{k: v for k, v in variant.items() if k != "seeds"} for variant in variants]
    write_sealed(path, "results", VERSION, {"name": experiment, "variants": entries})


def read_results(workspace: Workspace, experiment: str) -> list[StoredVariant]:
    """The latest variants. Every seed's scores have the latest `evaluation.reference`."""
    folder = _folder(workspace, unicodedata.normalize("NFC", experiment))
    if not (folder / "latest.json").exists():
        hint = suggest(experiment, experiment_names(workspace)) or "Run it first."
        raise InputError(f"No experiment '{experiment}' has run in {workspace.root}. {hint}")
    try:
        variants = read_sealed(folder / "latest.json", "results", VERSION)["variants"]
        for variant in variants:
            files = (folder / variant["id"]).glob("[0-9]*.json")
            seeds = (cast(SeedRecord, read_sealed(file, "result", VERSION)) for file in files)
            variant["seeds"] = sorted(seeds, key=lambda record: record["seed"])
            reference = variant["settings"]["evaluation"].get("reference")
            for record in variant["seeds"]:
                _upgrade_seed(record)
                for score in record["scores"]:
                    score["reference"] = reference
    except DamagedError as error:
        raise DamagedError(f"{error} Running '{experiment}' again puts it back.") from error
    return variants


def _upgrade_seed(record: SeedRecord) -> None:
    """Fills in what earlier releases did not store. Their stages were named as their roles."""
    record.setdefault("sources", [])
    for result in (*record["scores"], *record.setdefault("estimates", [])):
        up_to_date(result).setdefault("seed", record["seed"])
    digests = {stage["name"]: stage["digest"] for stage in record["stages"]}
    for stage in record["stages"]:
        inputs = [Input(role=name, name=name, digest=digests[name]) for name in stage["inputs"]]
        stage.setdefault("made_from", inputs)
        if stage["kind"] == "student":
            stage.setdefault("imitates", stage["algo"] != "iql")


def up_to_date(stored: Any) -> Any:
    """A score or an estimate, with what earlier releases did not store."""
    if "demos_digest" in stored:
        stored.setdefault("dataset", "demos")
    elif "score_name" not in stored:  # 0.1.0's scores are all returns
        same = {"mean_return": "mean_score", "returns": "scores", "interval": "score_interval"}
        same |= {"random_return": "random_score", "expert_return": "expert_score"}
        stored |= {new: stored[old] for old, new in same.items() if old in stored}
        stored |= {"score_name": "return", "reference": None}
        stored["conditions"]["evaluation"]["score"] = "return"
        stored["conditions"]["env"].setdefault("action_mask", False)
    return stored


def datasets_of(inputs: Sequence[Input]) -> list[Input]:
    return [edge for edge in inputs if edge["role"].partition(".")[0] == "demos"]


def input_words(edge: Input) -> str:
    share = f", {edge['share']:.0%} of each batch" if "share" in edge else ""
    return f"{edge['name']} ({edge['digest'][:8]}{share})"


def reference_scores(score: ScoreRecord) -> tuple[float | None, float | None]:
    """Those that are normalised to 0 and to 1."""
    if reference := score["reference"]:
        return reference["random"], reference["expert"]
    return score.get("random_score"), score.get("expert_score")


def latest_time(workspace: Workspace, experiment: str) -> float:
    """When its latest run or sweep ended, or 0."""
    path = _folder(workspace, experiment) / "latest.json"
    return path.stat().st_mtime if path.exists() else 0.0


def experiment_names(workspace: Workspace) -> list[str]:
    names = []
    for file in workspace.root.glob("results/*/latest.json"):
        with contextlib.suppress(DamagedError):
            names.append(read_sealed(file, "results", VERSION)["name"])
    return sorted(names)


def _folder(workspace: Workspace, experiment: str) -> Path:
    return workspace.root / "results" / f"{slug(experiment)[:50]}-{hash_json(experiment)[:8]}"
