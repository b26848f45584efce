"""The reports and dataset views that a run's page links to, served beside MLflow's UI.

Each is written when it is first opened, so a run pays nothing for them.
"""

import asyncio
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, Response
from starlette.staticfiles import StaticFiles

from ...artifacts.store.workspace import Workspace
from .links import PAGES
from .process import ChildProcess

WRITER = "demoflow.flows.up.write_page"  # in a process of its own, as it may run a policy
PATIENCE_SECONDS = 45  # a browser or a proxy may give up on a request after a minute


class Pages:
    """ASGI middleware, for `/pages/KIND/ID/…`."""

    def __init__(self, app: Any, workspace: Workspace) -> None:
        self.app, self.workspace, self.folder = app, workspace, workspace.root / "pages"
        self.close()  # for a server that was killed
        self.files = StaticFiles(directory=self.folder, html=True, check_dir=False)
        self.writing: dict[Path, asyncio.Task[str | None]] = {}
        self.one_at_a_time = asyncio.Lock()

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        found = re.match(
            rf"{PAGES}/((report|dataset)/([0-9a-f-]{{1,200}})/.*)", scope.get("path", "")
        )
        if not found or scope["type"] != "http":
            return await self.app(scope, receive, send)
        response = await self._not_ready(found[2], found[3])
        try:
            response = response or await self.files.get_response(found[1], scope)
        except HTTPException as error:
            response = PlainTextResponse(error.detail, error.status_code)
        await response(scope, receive, send)

    async def _not_ready(self, kind: str, name: str) -> Response | None:
        """None once the page is written."""
        page = self.folder / kind / name
        if page not in self.writing:
            self.writing[page] = asyncio.create_task(self._write(kind, name, page))
        writing = self.writing[page]
        await asyncio.wait([writing], timeout=PATIENCE_SECONDS)
        if not writing.done():
            wait = "This page is still being written. It will load by itself."
            return PlainTextResponse(wait, 202, {"Refresh": "1"})
        if fault := writing.result():
            self.writing.pop(page, None)  # so that a reload tries again
            return PlainTextResponse(fault, 404)
        return None

    async def _write(self, kind: str, name: str, page: Path) -> str | None:
        """Why not, if it fails."""
        async with self.one_at_a_time:
            command = [WRITER, str(self.workspace.root), kind, name, str(page)]
            child = ChildProcess(command, {}, stdout=subprocess.PIPE)
            assert child.process.stdout
            fault = await asyncio.to_thread(child.process.stdout.read)
            status = await asyncio.to_thread(child.process.wait)
            child.stop()
        if status == 0:
            return None
        return fault.decode() or "This page could not be written. See mlflow.log in the workspace."
