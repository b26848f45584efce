"""Policies as versions in MLflow's model registry."""

import contextlib
import json
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlparse

from ...rl_core.base.errors import DamagedError, DemoflowError, InputError, suggest
from ..policies.description import copy_policy, read_description
from ..store.files import hash_file, hash_json, read_sealed, write_sealed
from ..store.outputs import Output
from ..store.workspace import Workspace, slug
from .mlflow_client import chosen_uri, connect, plain_failures, upload
from .runs import Tracker, as_params

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

SCORE_VERSION = 1


@dataclass(frozen=True)
class Candidate:
    """A policy to register, with what is known about it."""

    name: str  # "bc"
    policy: Output
    run_id: str  # of the stage that trained it
    params: Mapping[str, Any]  # its own settings, and those of the stages before it
    lineage: Mapping[str, str]  # the dataset and expert it came from
    acting: Mapping[str, Any]  # how it acted in its evaluation
    score: Mapping[str, Any] | None  # as `compare` reads it; None if there is no env
    metrics: Mapping[str, Any]  # the score's numbers


def register(tracker: Tracker, experiment: str, candidate: Candidate) -> str:
    """The URI of the version that has this policy's digest. One is made only if there is none."""
    client, digest = tracker.client, candidate.policy.ref.digest
    name = slug(f"{experiment}-{candidate.name}")
    with tracker.workspace.lock(f"model-{name[:50]}"):
        found = client.search_model_versions(f"name = '{name}' and tags.digest = '{digest}'")
        if found:
            version = min(found, key=lambda version: int(version.version))
        else:
            version = _create_version(client, name, candidate)
        mended = bool(found) and _mend(client, version, candidate)
        # Everything below is done again if the run had to be made anew.
        state = hash_json([candidate.run_id, candidate.score])[:16]
        acts_so = json.loads(version.tags["acting"]) == candidate.acting
        # A version shows the score of how it acts. Its other scores are on their evaluations' runs.
        if acts_so and (mended or version.tags.get("demoflow.recorded") != state):
            _record(tracker, version, candidate)
            client.set_model_version_tag(name, version.version, "demoflow.recorded", state)
    return uri_of(version)


def uri_of(version: "ModelVersion") -> str:
    return f"models:/{version.name}/{version.version}"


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
    location = model.artifact_location
    tags["demoflow.mlmodel"] = _upload(
        client, model.model_id, location, candidate.policy.path, candidate.acting
    )
    client.finalize_logged_model(model.model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(model.model_id, 0)])
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    # By location: MLflow would look a models:/ source up in the global tracking URI, not ours.
    tags["model_id"] = model.model_id
    return client.create_model_version(name, location, run_id, tags, model_id=model.model_id)


def _upload(
    client: "MlflowClient", model_id: str, location: str, policy: Path, acting: Mapping[str, Any]
) -> str:
    """The model holds its own copy, so it outlives the stage's output. Gives MLmodel's hash."""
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
        upload(client, model, location)
        return hash_file(model / "MLmodel")


def _mend(client: "MlflowClient", version: "ModelVersion", candidate: Candidate) -> bool:
    """Put a local model's files back if they are gone or damaged."""
    location, tags = str(version.source), version.tags
    if (folder := _local_path(location)) is None:
        return False
    with contextlib.suppress(DemoflowError, OSError):
        _verify(folder, version)
        if "evaluation_key" in tags:
            read_sealed(folder / "score.json", "score", SCORE_VERSION)
        if hash_file(folder / "MLmodel") == tags.get("demoflow.mlmodel"):
            return False
    acting = json.loads(tags["acting"])
    mlmodel = _upload(client, tags["model_id"], location, candidate.policy.path, acting)
    client.set_model_version_tag(version.name, version.version, "demoflow.mlmodel", mlmodel)
    return True


def _verify(folder: Path, version: "ModelVersion") -> None:
    if "digest" not in version.tags:  # not ours
        return
    try:
        if read_description(folder / "data" / "policy")["digest"] != version.tags["digest"]:
            raise DamagedError(f"{folder} holds another policy than the one registered.")
    except DemoflowError as error:
        if isinstance(error, InputError) and (folder / "data/policy/policy.json").exists():
            raise  # a newer format
        raise DamagedError(
            f"{uri_of(version)} cannot be used: {error} To put it back, run its experiment again"
            f"{'' if _local_path(str(version.source)) else ' after deleting the version'}."
        ) from error


def _record(tracker: Tracker, version: "ModelVersion", candidate: Candidate) -> None:
    """Give the run and the logged model the same names, so that MLflow can compare either."""
    from mlflow.entities import Metric, Param

    client, run_id, model_id = tracker.client, candidate.run_id, version.tags["model_id"]
    known = client.get_run(run_id).data
    # A param cannot change, and other settings upstream may have led to the very same demos.
    params = [Param(*p) for p in as_params(candidate.params).items() if p[0] not in known.params]
    metrics, now = [], int(time.time() * 1000)
    for name, value in {**candidate.policy.metrics, **candidate.metrics}.items():
        name = f"final_{name}" if f"final_{name}" in known.metrics else name
        if isinstance(value, int | float):
            history = client.get_metric_history(run_id, name) if name in known.metrics else []
            last = max(history, key=lambda metric: metric.step, default=None)
            # A point that the run has already is stored once, and the model gets it too.
            same = last is not None and last.value == value
            when = (last.timestamp, last.step) if last and same else (now, len(history))
            metrics.append(Metric(name, float(value), *when, model_id))
    client.log_batch(run_id, metrics, params)
    if (score := candidate.score) is None:
        return
    with tempfile.TemporaryDirectory() as scratch:
        write_sealed(Path(scratch) / "score.json", "score", SCORE_VERSION, score)
        upload(client, Path(scratch), str(version.source))
    tags = {name: value for name, value in candidate.metrics.items() if value is not None} | {
        "env": score["conditions"]["env"]["id"],
        "evaluation_seed": score["conditions"]["evaluation"]["seed"],
        "evaluation_key": score["key"],
    }
    for name, value in tags.items():
        client.set_model_version_tag(version.name, version.version, name, value)


def read_score(uri: str, workspace: Workspace) -> dict[str, Any]:
    """A version's latest score, with its numbered `model_uri`."""
    with plain_failures(workspace):
        version = find_version(open_registry(workspace), uri)
    with model_folder(uri_of(version), workspace) as folder:
        if "evaluation_key" not in version.tags:
            raise InputError(f"{uri} has no score: it was not evaluated in an env by demoflow.")
        score = read_sealed(folder / "score.json", "score", SCORE_VERSION)
    return score | {"model_uri": uri_of(version)}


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
            raise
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
    with tempfile.TemporaryDirectory() as scratch:
        with plain_failures(workspace):
            client = open_registry(workspace)
            version = find_version(client, uri)
            location = client.get_model_version_download_uri(version.name, version.version)
            if (folder := _local_path(location)) is None:
                from mlflow.artifacts import download_artifacts

                place = {"dst_path": scratch, "tracking_uri": client.tracking_uri}
                folder = Path(download_artifacts(location, **place))
        _verify(folder, version)
        yield folder
