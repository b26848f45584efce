"""What a run's stages come to: the records kept for `compare` and `report`, and its document."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...artifacts.store.files import hash_json, read_json
from ...artifacts.store.reads import Read
from ...artifacts.store.results import (
    Conditions,
    EstimateRecord,
    Invocation,
    PolicyEstimate,
    PolicyScore,
    ScoreRecord,
    SeedRecord,
    StageEntry,
    anchors_of,
)
from ...rl_core.base.comparison import normalized
from ...rl_core.base.redaction import redact
from ...rl_core.envs.config import VIEW_SETTINGS
from ...tasks.stage import Stage
from ..settings.experiment import Experiment, ExperimentSource, find_file
from ..terminal.documents import EstimateResult, ScoreResult, StageResult
from .naming import NO_RESULT
from .stage_queue import Node

BASELINES = ("random", "expert")


def variant_id(experiment: Experiment, chain: Sequence[Stage]) -> str:
    """The same for runs that differ only in seeds, a URL's signature, or the score's scale."""
    ignored: Any = dict.fromkeys(NO_RESULT, True) | {"evaluation": {"reference"}}
    stages = [stage.identity({}) | {"seed": None} for stage in chain]
    settings = redact(experiment.model_dump(mode="json", exclude=ignored))
    return hash_json([settings, stages])[:16]


def invocation(
    source: ExperimentSource | None, overrides: Sequence[str], grid: Sequence[str]
) -> Invocation | None:
    """None for settings that were given as a dict."""
    if source is None or isinstance(source, Mapping):
        return None
    path, is_recipe = find_file(source)
    return {
        "source": str(source) if is_recipe else os.path.abspath(path),
        "folder": os.getcwd(),
        "overrides": [redact(override) for override in overrides],
        "grid": [redact(axis) for axis in grid],
    }


def baselines(evaluation: Node) -> dict[str, Node]:
    """The random policy's and the expert's evaluations under the same protocol, if any."""
    protocol = evaluation.stage.details["protocol"]
    return {
        node.stage.details["policy"]: node
        for node in evaluation.chain.values()
        if node.stage.kind == "evaluation"
        and node.stage.details["policy"] in BASELINES
        and node.stage.details["protocol"] == protocol
    }


def score_record(evaluation: Node, experiment: Experiment) -> ScoreRecord:
    assert evaluation.output
    score = read_json(evaluation.output.path / "score.json")
    settings = evaluation.output.manifest["identity"]["settings"]
    # All the code of the user's that the random policy's evaluation runs is the env's.
    random = baselines(evaluation)["random"]
    code = {k: v for k, v in random.stage.code.items() if not k.startswith("demoflow.")}
    conditions: Conditions = {
        "protocol": evaluation.stage.details["protocol"],
        "env": _without_view(settings["env"]),
        "env_code": code | (random.output.own_reads if random.output else {}),
        "env_details": _without_view(score.get("env_details") or {}),
        "evaluation": {
            "episodes": score["episodes"],
            "seed": settings["evaluation"]["seed"],
            "score": score["score_name"],
        },
    }
    for name, node in baselines(evaluation).items():
        for measure in ("return", "score") if node.output else ():
            score[f"{name}_{measure}"] = node.metrics[f"mean_{measure}"]
    reference = experiment.evaluation.reference
    seen = [r for n in (random, evaluation) if n.output for r in n.output.manifest["reads"]]
    return score | {
        "key": evaluation.output.ref.key,
        "conditions": conditions,
        "reads": sorted({*_listed_files(evaluation.stage), *seen}),
        "folder": os.path.relpath(evaluation.stage.base, experiment.workspace.root),
        "reference": reference and reference.model_dump(),
    }


def _listed_files(stage: Stage) -> Iterator[Read]:
    """These are in its key, and so not among its reads."""
    for i, name in enumerate(stage.files):
        place = os.path.relpath(os.path.join(stage.base, name), stage.base)
        yield Read("folder", place, stage.code[f"file {i}"], name * os.path.isabs(name))


def estimate_record(node: Node) -> EstimateRecord | None:
    """None for another kind of stage, and for demos that allow no estimate."""
    if not (estimate := _estimate(node)):
        return None
    demos = node.inputs["demos"].output
    assert node.output and demos
    about = {"key": node.output.ref.key, "settings": node.stage.settings["estimate"]}
    return estimate | about | {"demos_key": demos.ref.key, "demos_digest": demos.ref.digest}


def estimate_results(nodes: Sequence[Node]) -> list[EstimateResult]:
    return [
        EstimateResult(
            policy=node.stage.details["policy"],
            seed=node.seed,
            **estimate,
            model_uri=_model_uri(node),
        )
        for node in nodes
        if (estimate := _estimate(node))
    ]


def _estimate(node: Node) -> Any:
    output = node.output if node.stage.kind == "estimate" else None
    return output and read_json(output.path / "estimate.json")


def normalized_score(score: ScoreRecord) -> float | None:
    return normalized(score["mean_score"], *anchors_of(score))


def seed_record(chain: Sequence[Node], experiment: Experiment) -> SeedRecord:
    stages: list[StageEntry] = []
    scores: list[PolicyScore] = []
    for node in chain:
        if (output := node.output) is None:
            continue
        stage = node.stage
        entry: StageEntry = {
            "name": stage.name,
            "kind": stage.kind,
            "key": output.ref.key,
            "digest": output.ref.digest,
            "inputs": sorted(set(stage.inputs.values())),
            "algo": stage.params.get("algo"),
            "acting": stage.details.get("acting", {}),
            "metrics": output.metrics,
            "mlflow_run_id": node.run_id,
            "model_uri": node.model_uri,
        }
        if stage.kind == "student":
            entry["imitates"] = experiment.students[stage.name].imitates
        stages.append(entry)
        if stage.kind == "evaluation":
            scores.append(
                PolicyScore(
                    **score_record(node, experiment),
                    stage=stage.name,
                    policy=stage.details["policy"],
                    model_uri=_model_uri(node),
                )
            )
    failed = [node.stage.name for node in chain if node.error]
    estimates = [
        PolicyEstimate(
            **estimate,
            stage=node.stage.name,
            policy=node.stage.details["policy"],
            model_uri=_model_uri(node),
        )
        for node in chain
        if (estimate := estimate_record(node))
    ]
    return SeedRecord(
        seed=chain[0].seed, stages=stages, scores=scores, estimates=estimates, failed=failed
    )


def stage_result(node: Node, experiment: Experiment) -> StageResult:
    assert node.output
    stage = node.stage
    result: StageResult = {
        "name": stage.name,
        "kind": stage.kind,
        "seed": node.seed,
        "cached": node.cached,
        "seconds": round(node.seconds, 3),
        "path": str(node.output.path),
        "digest": node.output.ref.digest,
        "mlflow_run_id": node.run_id,
        "metrics": node.output.metrics,
    }
    if stage.kind in ("expert", "student"):
        result["algo"], result["model_uri"] = stage.params["algo"], node.model_uri
    if stage.kind == "student":
        result["imitates"] = experiment.students[stage.name].imitates
    return result


def score_result(evaluation: Node, experiment: Experiment) -> ScoreResult:
    assert evaluation.output
    details, record = evaluation.stage.details, score_record(evaluation, experiment)
    return ScoreResult(
        policy=details["policy"],
        seed=evaluation.seed,
        **read_json(evaluation.output.path / "score.json"),
        normalized_score=normalized_score(record),
        reference=record["reference"],
        protocol=details["protocol"],
        model_uri=_model_uri(evaluation),
    )


def _model_uri(evaluation: Node) -> str | None:
    policy = evaluation.inputs.get("policy")
    return policy and policy.model_uri


def _without_view(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in VIEW_SETTINGS}
