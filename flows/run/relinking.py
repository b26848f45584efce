"""Keep the links to MLflow right on the user's own Prefect server, which cannot redirect them."""

import contextlib
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.actions import ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter

from ...artifacts.store.files import write_atomically
from ...artifacts.store.workspace import Workspace
from ..servers.links import has_own_mlflow, mlflow_address
from ..servers.prefect_api import has_own_prefect


def note_address(workspace: Workspace, artifact: UUID) -> None:
    """Of MLflow, as this artifact's links have it."""
    if has_own_mlflow(workspace) and not has_own_prefect():
        note = workspace.prefect_home / "linked" / str(artifact)
        with contextlib.suppress(OSError):
            write_atomically(note, mlflow_address(workspace).encode())


def relink(workspace: Workspace, address: str) -> None:
    """Point the artifacts that were noted with another address at this one."""
    with get_client(sync_client=True) as client:
        for note in workspace.prefect_home.glob("linked/????????-????-????-????-????????????"):
            if (old := note.read_text()) == address:
                continue
            this_one = ArtifactFilter.model_validate({"id": {"any_": [note.name]}})
            for artifact in client.read_artifacts(artifact_filter=this_one):
                page = str(artifact.data).replace(f"]({old}/", f"]({address}/")
                client.update_artifact(artifact.id, ArtifactUpdate(data=page))
                write_atomically(note, address.encode())
