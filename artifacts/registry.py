"""Policies as versions in MLflow's model registry."""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlparse

from ..rl_core.errors import DemoflowError, InputError, StageError, suggest
from .mlflow_client import chosen_uri, connect
from .outputs import Output
from .policy_folder import copy_policy, read_description
from .tracking import Tracker, as_params
from .workspace import Workspace, slug

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion


@dataclass(frozen=True)
class Candidate:
    """A policy to register, with what is known about it."""

    name: str  # "bc"
    policy: Output
    run_id: str  # of the stage that trained it
    params: Mapping[str, Any]
    lineage: Mapping[str, str]  # the dataset and expert it came from
    acting: Mapping[str, Any]  # how it acted in its evaluation
    evaluation: Output | None  # None if there is no env


def register(tracker: Tracker, experiment: str, candidate: Candidate) -> str:
    """The URI of the version that has this policy's digest. One is made only if there is none."""
    client, digest = tracker.client, candidate.policy.ref.digest
    name = slug(f"{experiment}-{candidate.name}")
    with tracker.workspace.lock(f"model-{name[:50]}"):
        found = client.search_model_versions(f"name = '{name}' and tags.digest = '{digest}'")
        if found:
            version = min(found, key=lambda version: int(version.version))
            _mend(client, version, candidate)
        else:
            version = _create_version(client, name, candidate)
        _record_score(tracker, version, candidate)
    return f"models:/{name}/{version.version}"


def _create_version(client: "MlflowClient", name: str, candidate: Candidate) -> "ModelVersion":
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
        candidate.name,
        source_run_id=run_id,
        tags=tags,
        params=as_params(candidate.params),
    )
    _upload(client, model.model_id, candidate.policy.path, candidate.acting)
    client.finalize_logged_model(model.model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(model.model_id, 0)])
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    # By location: MLflow would look a models:/ source up in the global tracking URI, not ours.
    tags["model_id"] = model.model_id
    return client.create_model_version(
        name, model.artifact_location, run_id, tags, model_id=model.model_id
    )


def _upload(client: "MlflowClient", model_id: str, policy: Path, acting: Mapping[str, Any]) -> None:
    """The model holds its own copy, so it outlives the stage's output."""
    import mlflow.pyfunc
    from mlflow.models import Model

    with tempfile.TemporaryDirectory() as scratch:
        copy, model = Path(scratch) / "policy", Path(scratch) / "model"
        copy_policy(policy, copy, acting)
        mlflow.pyfunc.save_model(
            model,
            loader_module="demoflow.artifacts.pyfunc",
            data_path=str(copy),
            mlflow_model=Model(model_id=model_id),
            # Not demoflow itself: it is on no package index, where the name could be anyone's.
            pip_requirements=[
                f"{name}=={installed_version(name).split('+')[0]}"
                for name in ("mlflow", "torch", "gymnasium", "numpy", "safetensors")
            ],
            metadata={"demoflow_version": installed_version("demoflow")},
        )
        client.log_model_artifacts(model_id, str(model))


def _mend(client: "MlflowClient", version: "ModelVersion", candidate: Candidate) -> None:
    """Put a local model's files back if they are gone or damaged."""
    folder = _local_path(client.get_model_version_download_uri(version.name, version.version))
    try:
        if folder is not None:
            read_description(folder / "data" / "policy")
    except DemoflowError:
        acting = json.loads(version.tags["acting"])
        _upload(client, version.tags["model_id"], candidate.policy.path, acting)


def _record_score(tracker: Tracker, version: "ModelVersion", candidate: Candidate) -> None:
    """A version shows the score of how it acts. Its other scores are on their evaluations' runs."""
    client, evaluation = tracker.client, candidate.evaluation
    acts_so = json.loads(version.tags["acting"]) == candidate.acting
    if (
        evaluation is None
        or not acts_so
        or version.tags.get("evaluation_key") == evaluation.ref.key
    ):
        return
    settings = evaluation.manifest["identity"]["settings"]
    score = {name: value for name, value in evaluation.metrics.items() if value is not None}
    step = len(client.get_metric_history(candidate.run_id, "mean_return"))
    tracker.log_metrics(candidate.run_id, score, step, version.tags["model_id"])
    tags = score | {
        "env": settings["env"]["id"],
        "evaluation_seed": settings["evaluation"]["seed"],
        "evaluation_key": evaluation.ref.key,
    }
    for name, value in tags.items():
        client.set_model_version_tag(version.name, version.version, name, value)


def _local_path(uri: str) -> Path | None:
    parts = urlparse(uri)
    return {"file": Path(unquote(parts.path)), "": Path(uri)}.get(parts.scheme)


def find_version(client: "MlflowClient", uri: str) -> "ModelVersion":
    """The version that `models:/name/1`, `models:/name/latest` or `models:/name@alias` means."""
    from mlflow.exceptions import MlflowException

    match = re.fullmatch(r"models:/([^/@]+)(?:/(\d{1,9}|latest)|@([\w-]+))/?", uri)
    if not match:
        raise InputError(f"'{uri}' should be models:/NAME/VERSION, or models:/NAME@ALIAS.")
    name, number, alias = match.groups()
    try:
        if alias:
            return client.get_model_version_by_alias(name, alias)
        if number == "latest":
            latest = client.get_registered_model(name).latest_versions or []
            number = str(max((int(version.version) for version in latest), default=1))
        return client.get_model_version(name, number)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise StageError(f"MLflow could not look up {uri}: {error.message}") from error
        names = [model.name for model in client.search_registered_models(max_results=1000)]
        hint = f"'{name}' has no such version or alias." if name in names else suggest(name, names)
        raise InputError(f"There is no model {uri}. {hint}".strip()) from error


def open_registry(workspace: Workspace) -> "MlflowClient":
    """For reading: a mistyped workspace is refused, not created."""
    if not chosen_uri() and not workspace.mlflow_database.exists():
        raise InputError(
            f"There is no model registry in {workspace.root}. "
            "Name the workspace, or set DEMOFLOW_WORKSPACE or MLFLOW_TRACKING_URI."
        )
    return connect(workspace)


@contextmanager
def model_folder(uri: str, workspace: Workspace) -> Iterator[Path]:
    """A registered model's files, downloaded for the while if they are on a server."""
    client = open_registry(workspace)
    version = find_version(client, uri)
    location = client.get_model_version_download_uri(version.name, version.version)
    if (folder := _local_path(location)) is not None:
        yield folder
        return
    from mlflow.artifacts import download_artifacts

    with tempfile.TemporaryDirectory() as scratch:
        yield Path(download_artifacts(location, dst_path=scratch, tracking_uri=client.tracking_uri))
