"""Links to the web pages of the servers."""

from urllib.parse import urlsplit

from ...artifacts.store.up_state import read_state
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.mlflow_client import tracking_uri
from .ports import PORTS


def web_url(uri: str) -> str | None:
    """Without any password. None unless it is a web server's."""
    parts = urlsplit(uri)
    if parts.scheme not in ("http", "https"):
        return None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def mlflow_url(workspace: Workspace) -> str:
    """Where MLflow's UI is, or was last, or will be once `demoflow up` starts it."""
    last = read_state(workspace).get("mlflow", f"http://127.0.0.1:{PORTS['mlflow']}")
    return web_url(tracking_uri(workspace)) or last


def mlflow_link(mlflow: str, page: str, *query: str) -> str:
    """To a page of MLflow's UI, whose menus are otherwise those for language models."""
    return f"{mlflow}/#/{page}?{'&'.join([*query, 'workflowType=machine_learning'])}"
