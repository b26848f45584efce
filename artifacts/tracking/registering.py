"""Put a policy into MLflow's model registry, with its score and links to what it came from."""

import contextlib
import json
import re
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...rl_core.base.errors import DamagedError, DemoflowError
from ...rl_core.envs.config import EnvConfig
from ..policies.description import read_description
from ..store.files import hash_file, hash_json, sync, write_sealed
from ..store.outputs import Output
from ..store.results import Input
from ..store.workspace import slug
from .lineage import mlflow_digest
from .mlflow_adapter import DESCRIPTION, show_version, upload
from .model_names import model_name, owner_tag
from .registry import (
    SCORE_VERSION,
    acting_of,
    estimate_in,
    is_estimated,
    is_scored,
    local_path,
    model_folder,
    score_in,
    uri_of,
    verify_model,
)
from .runs import Tracker
from .text import (
    as_key,
    as_params,
    described,
    markdown_text,
    short_score,
    version_link,
    with_lead,
    without_lead,
)
from .trials import show_trials
from .version_tags import packed, set_tags, tags_of

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

MADE_WITH = ("acting", "model_id", "demoflow.mlmodel")
TAGGED_METRICS = {"score_name", "mean_score", "mean_return", "normalized_score", "episodes"}
TAGGED_METRICS |= {"estimated_return", "straying"}


@dataclass(frozen=True)
class Candidate:
    """A policy to register, with what is known about it."""

    name: str  # "bc"
    policy: Output
    run_id: str  # of the stage that trained it
    title: str = ""  # "bc (seed 0)"
    params: Mapping[str, Any] = field(default_factory=dict)  # its own, and earlier stages'
    lineage: Mapping[str, str] = field(default_factory=dict)  # tags: its algo, datasets and init
    datasets: Sequence[Input] = ()
    stages: Sequence[Mapping[str, Any]] = ()  # its own and all that it stands on, for lineage.json
    about: Mapping[str, str] = field(default_factory=dict)  # its description's paragraphs
    acting: Mapping[str, Any] = field(default_factory=dict)  # how it acted in its evaluation
    score: Any = None  # a ScoreRecord, or with no env an EstimateRecord
    metrics: Mapping[str, Any] = field(default_factory=dict)  # the score's numbers


def register(tracker: Tracker, experiment: str, candidate: Candidate) -> str:
    """The URI of the version that is this policy, acting so, in this env. It is made if need be."""
    client, digest = tracker.client, candidate.policy.ref.digest
    owner = owner_tag(experiment, candidate.name)
    candidate = replace(candidate, lineage={**candidate.lineage, **owner})
    usual_name = slug(f"{experiment}-{candidate.name}")
    env = _env_digest(candidate.policy.path, candidate.policy.own_reads)
    with tracker.workspace.lock(f"model-{usual_name[:50]}"):
        if (name := model_name(client, experiment, candidate.name)) != usual_name:
            tracker.warn(f"The model {usual_name} is another policy's, so this one's is {name}.")
        found = client.search_model_versions(f"name = '{name}' and tags.digest = '{digest}'")
        found = [v for v in found if acting_of(v) == _given(candidate.acting)]
        found = sorted(found, key=lambda version: int(version.version))
        version = next((v for v in found if _env_of(tracker, v) in (env, None)), None)
        repaired = version is not None and _repair(client, version, candidate)
        version = version or _create_version(client, name, candidate, env)
        # Everything below is done again if a run had to be made anew.
        state = hash_json([candidate.run_id, candidate.lineage, candidate.about, candidate.score])
        if repaired or tags_of(version).get("demoflow.recorded") != state:
            _record_metrics(tracker, version, candidate)
            _describe(tracker, version, candidate)
            _record_score(client, version, candidate)
            _add_file(client, version, "lineage", {"stages": candidate.stages})
            now = client.get_model_version(name, version.version)
            earlier = {key: now.tags[key] for key in MADE_WITH if key in now.tags}  # not yet packed
            tags = {**earlier, **candidate.lineage, "demoflow.env": env, "demoflow.recorded": state}
            set_tags(client, version, tags)
            if (
                tracker.workspace.root / "trials"
            ).exists():  # it may have been deleted, and put back
                show_trials(client, uri_of(version), tracker.workspace)
    return uri_of(version)


def _given(acting: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in acting.items() if value is not None}


def _env_digest(policy: Path, reads: Mapping[str, str]) -> str:
    """Equal weights for an edited env are another version, as `evaluate` runs a version's own."""
    description = read_description(policy)
    env = EnvConfig(**description["env"]) if description["env"] else None
    code = {name: file for name, file in description["files"].items() if name.startswith("code/")}
    settings = env and env.model_dump(mode="json", exclude_defaults=True)
    tasks = [description["tasks"]] if "tasks" in description else []
    return hash_json([settings, code, reads, *tasks])[:16]


def _env_of(tracker: Tracker, version: "ModelVersion") -> str | None:
    """None for a damaged version of 0.1.0's, which gave versions no such tag."""
    if "demoflow.env" in tags_of(version):
        return tags_of(version)["demoflow.env"]
    with (
        contextlib.suppress(DamagedError),
        model_folder(uri_of(version), tracker.workspace) as folder,
    ):
        return _env_digest(folder / "data" / "policy", {})
    return None


def _create_version(
    client: "MlflowClient", name: str, candidate: Candidate, env: str
) -> "ModelVersion":
    from mlflow.entities import LoggedModelOutput
    from mlflow.exceptions import MlflowException

    run_id = candidate.run_id
    tags = {
        "digest": candidate.policy.ref.digest,
        "acting": json.dumps(candidate.acting, sort_keys=True),
        **candidate.lineage,
    }
    model = client.create_logged_model(
        client.get_run(run_id).info.experiment_id,
        re.sub(r"""[/:.%"']""", "_", candidate.title or candidate.name)[:250],  # which it refuses
        source_run_id=run_id,
        tags=tags,
        params=as_params(candidate.params),
    )
    location = model.artifact_location
    mlmodel = _upload(client, model.model_id, location, candidate.policy.path, candidate.acting)
    client.finalize_logged_model(model.model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(model.model_id, 0)])
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    tags |= {"model_id": model.model_id, "demoflow.mlmodel": mlmodel, "demoflow.env": env}
    # By location: MLflow would look a models:/ source up in the global tracking URI, not ours.
    return client.create_model_version(
        name, location, run_id, packed(tags, {}), model_id=model.model_id
    )


def _upload(
    client: "MlflowClient", model_id: str, location: str, policy: Path, acting: Mapping[str, Any]
) -> str:
    """Gives MLmodel's hash."""
    from .packaging import write_model  # which imports MLflow

    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch) / "model"
        write_model(model, policy, acting, model_id)
        _store(client, model, location)
        return hash_file(model / "MLmodel")


def _repair(client: "MlflowClient", version: "ModelVersion", candidate: Candidate) -> bool:
    """Put a local model's files back if they are gone or damaged."""
    location, tags = str(version.source), tags_of(version)
    if (folder := local_path(location)) is None:
        return False
    with contextlib.suppress(DemoflowError, OSError):
        verify_model(folder, version)
        if is_scored(version):
            score_in(folder)
        if is_estimated(version):
            estimate_in(folder)
        if hash_file(folder / "MLmodel") == tags.get("demoflow.mlmodel"):
            return False
    acting = json.loads(tags["acting"])
    mlmodel = _upload(client, tags["model_id"], location, candidate.policy.path, acting)
    set_tags(client, version, {"demoflow.mlmodel": mlmodel})
    return True


def _record_metrics(tracker: Tracker, version: "ModelVersion", candidate: Candidate) -> None:
    """Give the run and the logged model the same names, so that MLflow can compare either."""
    from mlflow.entities import Metric

    client, run_id = tracker.client, candidate.run_id
    known, now = client.get_run(run_id).data, int(time.time() * 1000)
    # A logged model's page shows the datasets that its metrics name.
    datasets = {f"share.{edge['name']}": edge for edge in candidate.datasets}
    shares = {name: edge.get("share") for name, edge in datasets.items()}
    values, metrics = {**candidate.policy.metrics, **shares, **candidate.metrics}, []
    # A logged model's page keeps this order.
    order = sorted(values, key=lambda name: (name != "mean_score", name not in candidate.metrics))
    for given in (name for name in order if isinstance(values[name], int | float)):
        final, value = as_key(f"final_{given}"), float(values[given])
        name = final if final in known.metrics else as_key(given)
        history = client.get_metric_history(run_id, name) if name in known.metrics else []
        # A point that the run has already is stored once, and the model gets it too.
        last = max(history, key=lambda metric: metric.step, default=None)
        when = (last.timestamp, last.step) if last and last.value == value else (now, len(history))
        edge = datasets.get(given)
        on = (edge["name"], mlflow_digest(edge["digest"])) if edge else (None, None)
        metrics.append(Metric(name, value, *when, tags_of(version)["model_id"], *on))
    # A param cannot change, and other settings upstream may have led to the very same demos.
    params = {k: v for k, v in as_params(candidate.params).items() if k not in known.params}
    tracker.send(run_id, metrics, params)


def _record_score(client: "MlflowClient", version: "ModelVersion", candidate: Candidate) -> None:
    """Or its estimate. The rest of its figures are metrics, so that its page stays short."""
    tags = {name: value for name, value in candidate.metrics.items() if name in TAGGED_METRICS}
    score, tags["score"] = candidate.score or {}, _score_tag(candidate) or None
    if "conditions" in score:
        _add_file(client, version, "score", score)
        tags["env"], tags["evaluation_key"] = score["conditions"]["env"]["id"], score["key"]
        tags["evaluation_seed"] = score["conditions"]["evaluation"]["seed"]
    elif score:
        _add_file(client, version, "estimate", score)
        tags["estimate_key"] = score["key"]
    set_tags(client, version, tags)


def _score_tag(candidate: Candidate) -> str:
    return f"{short_score(candidate.metrics)} {candidate.metrics.get('score_name', '')}".strip()


def _add_file(client: "MlflowClient", version: "ModelVersion", name: str, record: Any) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_sealed(Path(scratch) / f"{name}.json", name, SCORE_VERSION, record)
        _store(client, Path(scratch), str(version.source))


def _store(client: "MlflowClient", files: Path, location: str) -> None:
    """Local files are on the disk before a version, or an alias, vouches for them."""
    upload(client, files, location)
    if folder := local_path(location):  # ARTIFACTS/models/ID/artifacts
        sync(*folder.rglob("*"), folder, *folder.parents[:3])


def _describe(tracker: Tracker, version: "ModelVersion", candidate: Candidate) -> None:
    """The version, its logged model and its run."""
    client, about = tracker.client, candidate.about
    score, tags = _score_tag(candidate), version.tags
    rest = without_lead(version.description, [score, tags.get("score", "")])
    description = with_lead(described(rest, about), score, tags.get("trials", ""))
    client.update_model_version(version.name, version.version, description)
    model = client.get_logged_model(tags_of(version)["model_id"])
    note = described(model.tags.get(DESCRIPTION), about)
    show_version(client, model.model_id, version.name, version.version, note)
    registered = {f"Model {markdown_text(version.name)}": version_link(uri_of(version))}
    run = client.get_run(candidate.run_id)
    tracker.describe(run, {"Score": about.get("Score", "")} | registered)
