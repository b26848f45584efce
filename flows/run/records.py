"""What a run's stages come to: the records kept for `compare` and `report`, and its document."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...artifacts.store.files import hash_json, read_json
from ...artifacts.store.outputs import Ref
from ...artifacts.store.reads import Read
from ...artifacts.store.results import (
    Conditions,
    EstimateRecord,
    Invocation,
    OfPolicy,
    PolicyEstimate,
    PolicyScore,
    ScoreRecord,
    SeedRecord,
    StageEntry,
    reference_scores,
)
from ...rl_core.base.comparison import normalized
from ...rl_core.base.redaction import redact
from ...rl_core.envs.config import VIEW_SETTINGS
from ...rl_core.rollout.score_document import ScoreDocument
from ...tasks.stage import Stage
from ...tasks.stage_task import made_from
from ..settings.experiment import Experiment, ExperimentSource, find_file
from ..terminal.documents import ScoreResult, StageResult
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


def scored_by(policy: Node) -> Node | None:
    """Its default evaluation, or with no env its estimate."""
    name = policy.stage.name
    return policy.chain.get(f"evaluate:{name}") or policy.chain.get(f"estimate:{name}")


def evaluations(nodes: Iterable[Node]) -> list[Node]:
    """Those that give a policy's whole score, and not one task's."""
    return [node for node in nodes if node.stage.kind == "evaluation" and not node.stage.task]


def baselines(evaluation: Node) -> dict[str, Node]:
    """The random policy's and the expert's evaluations under the same protocol, if any."""
    protocol = evaluation.stage.details.get("protocol")  # an estimate has none
    return {
        node.stage.details["policy"]: node
        for node in evaluations(evaluation.chain.values())
        if node.stage.details["policy"] in BASELINES and node.stage.details["protocol"] == protocol
    }


def score_record(evaluation: Node, experiment: Experiment) -> ScoreRecord:
    assert evaluation.output
    score = read_json(evaluation.output.path / "score.json")
    for name, node in baselines(evaluation).items():
        if node.output:
            score[f"{name}_score"] = node.metrics["mean_score"]
    own, random = _by_task(evaluation).values(), _by_task(baselines(evaluation)["random"]).values()
    seen = [read for n in (*random, *own) if n.output for read in n.output.manifest["reads"]]
    listed = [read for node in own for read in _listed_files(node.stage)]
    reference = experiment.evaluation.reference
    return score | {
        "key": evaluation.output.ref.key,
        "conditions": _conditions(evaluation, score, experiment),
        "reads": sorted({*listed, *seen}),
        "folder": os.path.relpath(evaluation.stage.base, experiment.workspace.root),
        "reference": reference and reference.model_dump(),
    }


def _by_task(evaluation: Node) -> dict[str, Node]:
    """The evaluations that it combines. Or itself, with no name."""
    parts = {node.stage.task: node for node in evaluation.inputs.values() if node.stage.task}
    return parts or {"": evaluation}


def _conditions(evaluation: Node, score: ScoreDocument, experiment: Experiment) -> Conditions:
    envs, code = {}, {}
    for name, node in _by_task(evaluation).items():
        assert node.output
        envs[name] = _without_view(node.output.manifest["identity"]["settings"]["env"])
    # All the code of the user's that the random policy's evaluation runs is the env's.
    for name, node in _by_task(baselines(evaluation)["random"]).items():
        for label, state in node.stage.code.items():
            if not label.startswith("demoflow."):
                code[f"{name}: {label}" if name and label.startswith("file ") else label] = state
        code |= node.output.own_reads if node.output else {}
    first, *others = envs.values()
    shared = {key: value for key, value in first.items() if all(o[key] == value for o in others)}
    settings = evaluation.stage.settings["evaluation"]
    conditions: Conditions = {
        "protocol": evaluation.stage.details["protocol"],
        "env": {"id": f"{len({env['id'] for env in envs.values()})} envs"} | shared,
        "env_code": code,
        "env_details": _without_view(score.get("env_details") or {}),
        "evaluation": {name: settings[name] for name in ("episodes", "seed", "score")},
    }
    if experiment.tasks:
        conditions["tasks"] = {
            name: {"env": envs[name], "instructions": list(task.instruction)}
            for name, task in experiment.tasks.items()
        }
    return conditions


def _listed_files(stage: Stage) -> Iterator[Read]:
    """These are in its key, and so not among its reads."""
    for i, name in enumerate(stage.files):
        place = os.path.relpath(os.path.join(stage.base, name), stage.base)
        yield Read("folder", place, stage.code[f"file {i}"], name if os.path.isabs(name) else "")


def estimate_record(node: Node) -> EstimateRecord | None:
    """None for another kind of stage, and for a dataset that allows no estimate."""
    if node.stage.kind != "estimate" or node.output is None:
        return None
    if not (estimate := read_json(node.output.path / "estimate.json")):
        return None
    demos = input_refs(node)["demos"]
    return estimate | {
        "key": node.output.ref.key,
        "settings": node.stage.settings["estimate"],
        "dataset": node.stage.inputs["demos"],
        "demos_key": demos.key,
        "demos_digest": demos.digest,
    }


def estimate_results(nodes: Sequence[Node]) -> list[PolicyEstimate]:
    records = {node: estimate_record(node) for node in nodes}
    return [PolicyEstimate(**_of_policy(n), **record) for n, record in records.items() if record]


def normalized_score(score: ScoreRecord) -> float | None:
    return normalized(score["mean_score"], *reference_scores(score))


def input_refs(node: Node) -> dict[str, Ref]:
    return {role: other.output.ref for role, other in node.inputs.items() if other.output}


def stage_entry(node: Node, experiment: Experiment) -> StageEntry:
    assert node.output
    stage = node.stage
    entry: StageEntry = {
        "name": stage.name,
        "kind": stage.kind,
        "key": node.output.ref.key,
        "digest": node.output.ref.digest,
        "algo": stage.params.get("algo"),
        "inputs": sorted(set(stage.inputs.values())),
        "made_from": made_from(stage, input_refs(node), experiment.workspace),
        "acting": stage.details.get("acting", {}),
        "metrics": node.metrics,
        "mlflow_run_id": node.run_id,
        "model_uri": node.model_uri,
    }
    if stage.task:
        entry["task"] = stage.task
    if stage.kind == "student":
        entry["imitates"] = experiment.students[stage.name].imitates
    return entry


def seed_record(chain: Sequence[Node], experiment: Experiment) -> SeedRecord:
    scored = [node for node in evaluations(chain) if node.output]
    root = experiment.workspace.root
    paths = [Path(p) for n in chain for p in (*n.stage.files, n.stage.details.get("source", ""))]
    return SeedRecord(
        seed=chain[0].seed,
        stages=[stage_entry(node, experiment) for node in chain if node.output],
        scores=[PolicyScore(**score_record(n, experiment), **_of_policy(n)) for n in scored],
        estimates=estimate_results(chain),
        failed=[node.stage.name for node in chain if node.error],
        sources=sorted({p.relative_to(root).as_posix() for p in paths if p.is_relative_to(root)}),
    )


def stage_result(node: Node, experiment: Experiment) -> StageResult:
    assert node.output
    return StageResult(
        **stage_entry(node, experiment),
        seed=node.seed,
        cached=node.cached,
        reasons=[] if node.cached else node.reasons,
        seconds=round(node.seconds, 3),
        path=str(node.output.path),
    )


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
        model_uri=_of_policy(evaluation)["model_uri"],
    )


def _of_policy(evaluation: Node) -> OfPolicy:
    """For an evaluation or an estimate. The random policy has no stage."""
    stage, policy = evaluation.stage, evaluation.inputs.get("policy")
    uri = policy.model_uri if policy else None
    name, seed = stage.details["policy"], evaluation.seed
    return {"stage": stage.name, "policy": name, "seed": seed, "model_uri": uri}


def _without_view(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in VIEW_SETTINGS}
