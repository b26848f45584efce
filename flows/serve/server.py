"""The WebSocket server, in openpi's protocol. Each connection has a thread of its own."""

import contextlib
import gc
import hmac
import logging
import socket
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from functools import partial
from http import HTTPStatus
from pathlib import Path

from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response
from websockets.sync.server import ServerConnection, serve

from ...rl_core.base.errors import DemoflowError
from .client import pack
from .messages import MAX_REQUEST_BYTES, read_request
from .models import Followed, Loader, Pair
from .outcomes import Outcomes
from .recorder import Recorder
from .session import Service, Session

# Python's 5 ms would be waited at each torch call, while another thread stores or loads.
SWITCH_SECONDS = 0.0001


def say(message: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not stop a robot
        sys.stderr.write(f"{message}\n")


@contextlib.contextmanager
def serving(
    names: Sequence[str], loader: Loader, listener: socket.socket, key: str, record: Path | None
) -> Iterator[None]:
    """Robots are answered within the block."""
    with contextlib.ExitStack() as stack:
        if len(names) == 1:
            models, pair = Followed(names[0], loader, say), []
            say(f"Serving {models.model.uri}.")
        else:
            models = Pair(names, loader)
            pair = models.models
            say(f"A blind A/B test of {pair[0].uri} and {pair[1].uri}.")
        outcomes = stack.enter_context(contextlib.closing(Outcomes(loader.workspace, pair, say)))
        recorder = None
        if record:
            recorder = stack.enter_context(contextlib.closing(Recorder(record, models.schema, say)))

        logging.getLogger("websockets.server").setLevel(logging.CRITICAL)
        server = serve(
            partial(_converse, Service(models, outcomes, recorder, say)),
            sock=listener,
            process_request=partial(_admit, key),
            compression=None,
            max_size=4 * MAX_REQUEST_BYTES,  # what is read, so as to refuse it in words
            max_queue=2,
            ping_timeout=60,
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            for connection in server.connections:  # a close would wait for one that never reads
                with contextlib.suppress(OSError):
                    connection.socket.shutdown(socket.SHUT_RDWR)
            server.shutdown()  # which waits until their episodes are stored


def favour_latency() -> None:
    """For a process that only serves, once its models are loaded."""
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.freeze()  # a full collection over torch's and MLflow's objects takes several ticks


def _admit(key: str, connection: ServerConnection, request: Request) -> Response | None:
    if request.path == "/healthz":
        return connection.respond(HTTPStatus.OK, "OK\n")
    given = ",".join(request.headers.get_all("Authorization")).encode(errors="replace")
    if not hmac.compare_digest(given, f"Api-Key {key}".encode()):
        return connection.respond(HTTPStatus.UNAUTHORIZED, "Send `Authorization: Api-Key KEY`.\n")
    return None


def _converse(service: Service, connection: ServerConnection) -> None:
    session = Session(service, "{}:{}".format(*connection.remote_address))
    with _reporting_errors(session, connection):
        connection.send(pack(service.metadata()))
        for message in connection:
            if reply := session.answer(read_request(message)):
                connection.send(pack(reply))
    with _reporting_errors(session, connection):
        session.close()


@contextlib.contextmanager
def _reporting_errors(session: Session, connection: ServerConnection) -> Iterator[None]:
    """As openpi does: a text frame, and then the close code 1011."""
    try:
        yield
    except ConnectionClosed as closed:
        if closed.sent and closed.sent.code == CloseCode.MESSAGE_TOO_BIG:
            say(f"{session.robot}: the request is too large: {closed.sent.reason}.")
    except Exception as error:
        if isinstance(error, DemoflowError | OSError):
            say(f"{session.robot}: {(message := str(error))}")
        else:  # a policy's own code, perhaps
            say(f"{session.robot}: {traceback.format_exc()}")
            message = f"The server failed with {type(error).__name__}. Its log has the cause."
        with contextlib.suppress(ConnectionClosed):
            connection.send(message)
            connection.close(CloseCode.INTERNAL_ERROR, "The previous frame has the error.")
