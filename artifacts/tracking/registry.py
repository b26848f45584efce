"""Find versions in MLflow's model registry, and read their files."""

import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import unquote, urlparse

from ...rl_core.base.errors import DamagedError, DemoflowError, InputError, suggest
from ..policies.description import read_description
from ..store.files import read_sealed
from ..store.results import EstimateRecord, ScoreRecord, up_to_date
from ..store.workspace import Workspace
from .database import home_file
from .mlflow_client import chosen_uri, connect, readable_errors
from .version_tags import tags_of

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

SCORE_VERSION = 1


def uri_of(version: "ModelVersion") -> str:
    return f"models:/{version.name}/{version.version}"


def model_names_of(uris: Iterable[str | None]) -> list[str]:
    """Of numbered URIs, each once."""
    return list(dict.fromkeys(uri.split("/")[1] for uri in uris if uri))


def is_scored(version: "ModelVersion") -> bool:
    return "evaluation_key" in tags_of(version)


def is_estimated(version: "ModelVersion") -> bool:
    return "estimate_key" in tags_of(version)


def acting_of(version: "ModelVersion") -> dict[str, Any]:
    """Those of its `sample` and `target_return` that are set."""
    acting = json.loads(tags_of(version)["acting"])
    return {name: value for name, value in acting.items() if value is not None}


def estimate_in(model: Path) -> EstimateRecord:
    return cast(EstimateRecord, read_sealed(model / "estimate.json", "estimate", SCORE_VERSION))


def score_in(model: Path) -> ScoreRecord:
    return up_to_date(cast(ScoreRecord, read_sealed(model / "score.json", "score", SCORE_VERSION)))


def read_score(uri: str, workspace: Workspace) -> tuple[ScoreRecord | EstimateRecord, str]:
    """A version's latest score, or else its estimate; and its numbered URI."""
    with readable_errors(workspace):
        version = find_version(open_registry(workspace), uri)
    with model_folder(uri_of(version), workspace) as folder:
        if is_scored(version):
            return score_in(folder), uri_of(version)
        if is_estimated(version):
            return estimate_in(folder), uri_of(version)
    raise InputError(f"{uri} has no score: demoflow neither evaluated it nor estimated it.")


def local_path(uri: str) -> Path | None:
    parts = urlparse(uri)
    if parts.scheme == "file":
        return Path(unquote(parts.path))
    return None if parts.scheme else Path(uri)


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


def has_registry(workspace: Workspace) -> bool:
    """`home_file` outlives a deleted database."""
    return bool(chosen_uri()) or workspace.mlflow_database.exists() or home_file(workspace).exists()


def open_registry(workspace: Workspace, thorough: bool = False) -> "MlflowClient":
    """For reading: a mistyped workspace is refused, not created."""
    if not has_registry(workspace):
        raise InputError(
            f"There is no model registry in {workspace.root}. "
            "Name the workspace, or set DEMOFLOW_WORKSPACE or MLFLOW_TRACKING_URI."
        )
    return connect(workspace, thorough)


@contextmanager
def model_folder(uri: str, workspace: Workspace) -> Iterator[Path]:
    """A registered model's files, downloaded for the while if they are on a server."""
    with tempfile.TemporaryDirectory() as scratch:
        with readable_errors(workspace):
            client = open_registry(workspace)
            version = find_version(client, uri)
            location = client.get_model_version_download_uri(version.name, version.version)
            if (folder := local_path(location)) is None:
                from mlflow.artifacts import download_artifacts

                place = {"dst_path": scratch, "tracking_uri": client.tracking_uri}
                folder = Path(download_artifacts(location, **place))
        verify_model(folder, version)
        yield folder


def verify_model(folder: Path, version: "ModelVersion") -> None:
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
            f"{'' if local_path(str(version.source)) else ' after deleting the version'}."
        ) from error
