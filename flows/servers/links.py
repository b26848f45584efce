"""Links to the web pages of the servers."""

from urllib.parse import urlsplit

from ...artifacts.store.up_state import is_served_by_up, read_state
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.mlflow_client import tracking_uri
from .ports import PORTS
from .prefect_api import has_own_prefect

TO_MLFLOW = "/mlflow"  # on Prefect's server: see redirect.py
PAGES = "/pages"  # on MLflow's: see pages.py


def web_url(uri: str) -> str | None:
    """Without any password. None unless it is a web server's."""
    parts = urlsplit(uri)
    if parts.scheme not in ("http", "https"):
        return None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def has_own_mlflow(workspace: Workspace) -> bool:
    """Whether MLflow's UI is, or will be, the one that `demoflow up` serves."""
    url = web_url(tracking_uri(workspace))
    return url is None or is_served_by_up(workspace, "mlflow", url)


def mlflow_address(workspace: Workspace) -> str:
    """Where MLflow's UI is, or was last, or will be once `demoflow up` starts it."""
    return web_url(tracking_uri(workspace)) or _last_address(workspace, "mlflow")


def prefect_address(workspace: Workspace) -> str:
    """The same of Prefect's. Call while connected to its API."""
    from prefect.settings import get_current_settings

    if has_own_prefect():
        return _last_address(workspace, "prefect")
    settings = get_current_settings()
    return web_url(settings.ui_url or str(settings.api.url).removesuffix("/api")) or ""


def prefect_link(prefect: str, page: str) -> str:
    """For a browser that may have to log in first.

    Prefect sends it back to the page with its default tab given twice, which is an error. Its login
    page, when asked itself, goes on to the page as it is.
    """
    return f"{prefect}/v2/login?redirectTo=/{page}" if has_own_prefect() else f"{prefect}/v2/{page}"


def mlflow_url(workspace: Workspace, *, on_page: bool = False) -> str:
    """The start of a link to MLflow that Prefect keeps. Our own server sends it on to MLflow's
    address of the day. `on_page`, as against in a log, it needs no address at all.
    """
    if not (has_own_prefect() and has_own_mlflow(workspace)):
        return mlflow_address(workspace)
    return TO_MLFLOW if on_page else prefect_address(workspace) + TO_MLFLOW


def _last_address(workspace: Workspace, server: str) -> str:
    return read_state(workspace).get(server, f"http://127.0.0.1:{PORTS[server]}")


def mlflow_link(mlflow: str, page: str, *query: str) -> str:
    """To a page of MLflow's UI, whose menus are otherwise those for language models."""
    return f"{mlflow}/#/{page}?{'&'.join([*query, 'workflowType=machine_learning'])}"
