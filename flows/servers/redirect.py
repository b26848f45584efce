"""Prefect's server sends `/mlflow/…` on to wherever MLflow is now, so links outlive its port."""

from typing import Any
from urllib.parse import quote

from starlette.responses import RedirectResponse

from ...artifacts.store.workspace import Workspace
from .links import TO_MLFLOW, mlflow_address


class RedirectToMlflow:
    """ASGI middleware. A browser keeps the `#…`, which names MLflow's page, by itself."""

    def __init__(self, app: Any, workspace: Workspace) -> None:
        self.app, self.workspace = app, workspace

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] != "http" or not scope["path"].startswith(f"{TO_MLFLOW}/"):
            return await self.app(scope, receive, send)
        path = quote(scope["path"].removeprefix(TO_MLFLOW))
        await RedirectResponse(mlflow_address(self.workspace) + path)(scope, receive, send)
