"""What is kept of a run for `compare` and `report`: each seed's stages, and its scores."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ...artifacts.store.files import hash_json, read_json
from ...rl_core.envs.config import VIEW_SETTINGS
from ...tasks.stage import Stage
from ..settings.experiment import Experiment

if TYPE_CHECKING:
    from .stage_queue import Node

BASELINES = ("random", "expert")


def variant_id(experiment: Experiment, chain: Sequence[Stage]) -> str:
    """The same for runs that differ only in their seeds."""
    no_result = {"name", "seeds", "jobs", "checkpoint_seconds", "schedule", "promotion"}
    stages = [stage.identity({}) | {"seed": None} for stage in chain]
    return hash_json([experiment.model_dump(mode="json", exclude=no_result), stages])[:16]


def baselines(evaluation: "Node") -> "dict[str, Node]":
    """The random policy's and the expert's evaluations under the same protocol, if any."""
    protocol = evaluation.stage.details["protocol"]
    return {
        node.stage.details["policy"]: node
        for node in evaluation.chain.values()
        if node.stage.kind == "evaluation"
        and node.stage.details["policy"] in BASELINES
        and node.stage.details["protocol"] == protocol
    }


def score_record(evaluation: "Node") -> dict[str, Any]:
    """A score, with the `conditions` that another must share to be ranked against it."""
    assert evaluation.output
    stage, references = evaluation.stage, baselines(evaluation)
    score = read_json(evaluation.output.path / "score.json")
    settings = evaluation.output.manifest["identity"]["settings"]
    # All the code of the user's that the random policy's evaluation runs is the env's.
    random = evaluation.chain.get("evaluate:random")
    code = random.stage.code if random else {}
    conditions = {
        "protocol": stage.details["protocol"],
        "env": {k: v for k, v in settings["env"].items() if k not in VIEW_SETTINGS},
        "env_code": {k: v for k, v in code.items() if not k.startswith("demoflow.")},
        "env_details": {
            k: v for k, v in (score.get("env_details") or {}).items() if k not in VIEW_SETTINGS
        },
        "evaluation": {name: settings["evaluation"][name] for name in ("episodes", "seed")},
    }
    means = {
        f"{name}_return": node.output.metrics["mean_return"]
        for name, node in references.items()
        if node.output
    }
    return score | means | {"key": evaluation.output.ref.key, "conditions": conditions}


def seed_record(chain: "Sequence[Node]", model_uris: "Mapping[Node, str | None]") -> dict[str, Any]:
    stages, scores = [], []
    for node in chain:
        if (output := node.output) is None:
            continue
        stage = node.stage
        stages.append(
            {
                "name": stage.name,
                "kind": stage.kind,
                "key": output.ref.key,
                "digest": output.ref.digest,
                "inputs": sorted(set(stage.inputs.values())),
                "algo": stage.params.get("algo"),
                "acting": stage.details.get("acting", {}),
                "metrics": output.metrics,
                "mlflow_run_id": node.run_id,
                "model_uri": model_uris.get(node),
            }
        )
        if stage.kind == "evaluation":
            policy = node.inputs.get("policy")
            about = {"stage": stage.name, "policy": stage.details["policy"]}
            scores.append(
                score_record(node) | about | {"model_uri": policy and model_uris.get(policy)}
            )
    failed = [node.stage.name for node in chain if node.error]
    return {"stages": stages, "scores": scores, "failed": failed}
