"""Keep other web sites, and strangers, away from a server that can run code."""

import base64
import hmac
import socket
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse

from ...artifacts.store.up_state import LOCAL_HOSTS


class Guard:
    """ASGI middleware. `login` is `user:password`, for a server that checks none itself."""

    def __init__(self, app: Any, listener: socket.socket, login: str | None = None) -> None:
        self.app, self.local = app, listener.getsockname()[0] in LOCAL_HOSTS
        self.login = b"Basic " + base64.b64encode(login.encode()) if login else None

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] != "lifespan":
            if refusal := self._refusal(Headers(scope=scope), scope.get("method")):
                if scope["type"] == "websocket":
                    return await send({"type": "websocket.close"})
                return await refusal(scope, receive, send)
            # It is the server's own origin, so the server has no CORS headers to give.
            scope["headers"] = [pair for pair in scope["headers"] if pair[0] != b"origin"]
        await self.app(scope, receive, send)

    def _refusal(self, headers: Headers, method: str | None) -> PlainTextResponse | None:
        host = headers.get("host", "").lower()
        name = (host if host.endswith("]") else host.rsplit(":", 1)[0]).strip("[]")
        if self.local and name not in LOCAL_HOSTS:  # a site can point its own name at 127.0.0.1
            return PlainTextResponse("This server answers only as 127.0.0.1 or localhost.", 403)
        # CORS headers alone would hide the answer from another site, but still do what it asked.
        follows_link = method == "GET" and headers.get("sec-fetch-dest") == "document"
        if headers.get("origin", f"://{host}").lower().partition("://")[2] != host or (
            headers.get("sec-fetch-site") in ("cross-site", "same-site") and not follows_link
        ):
            return PlainTextResponse("Calls from other sites are refused.", 403)
        given = headers.get("authorization", "").encode("latin-1")
        if self.login and not hmac.compare_digest(given, self.login):
            ask = {"WWW-Authenticate": 'Basic realm="demoflow", charset="UTF-8"'}
            return PlainTextResponse("A user name and password are needed.", 401, ask)
        return None
