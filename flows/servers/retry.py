"""Try a request again when Prefect's database is busy.

With SQLite, a write that meets another is answered at once with status 503. Prefect's Python client
then tries again, but its UI does not, so a click on Submit or Cancel would now and then be lost.
"""

import asyncio
import time
from typing import Any

BUSY = 503
PATIENCE_SECONDS, PAUSE_SECONDS = 10.0, 0.05


class RetryWhenBusy:
    """ASGI middleware."""

    def __init__(self, app: Any) -> None:
        self.app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        received: list[Any] = []
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not await self._answered(dict(scope), received, receive, send, deadline):
            await asyncio.sleep(PAUSE_SECONDS)

    async def _answered(
        self, scope: dict[str, Any], received: list[Any], receive: Any, send: Any, deadline: float
    ) -> bool:
        """One try. `received` keeps the request's body for the next."""
        replay, busy = list(received), False

        async def receive_again() -> Any:
            if replay:
                return replay.pop(0)
            received.append(await receive())
            return received[-1]

        async def send_unless_busy(message: dict[str, Any]) -> None:
            nonlocal busy
            if message.get("status") == BUSY and time.monotonic() < deadline:
                busy = True
            if not busy:
                await send(message)

        try:
            await self.app(scope, receive_again, send_unless_busy)
        except Exception:  # Starlette raises an error again after answering it
            if not busy:
                raise
        return not busy
