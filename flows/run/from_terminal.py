"""Give `evaluate` and `promote` a page in Prefect, without making them wait for a server.

With the user's own server, the result is published once it is printed. Otherwise it waits in the
workspace for `demoflow up`, which looks every second.
"""

import contextlib
import sys
import time
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, TypedDict

from ...artifacts.store.files import write_sealed
from ...artifacts.store.workspace import Workspace
from ...rl_core.base.errors import DemoflowError, InputError
from ...rl_core.base.redaction import redact
from ...tasks.prefect_adapter import configured_api
from ..terminal.json_values import valid_json

VERSION = 1

Action = Literal["evaluate", "promote", "rollback"]


class Outcome(TypedDict):
    action: Action
    model: str
    time: str
    document: Any  # what `--json` prints, or None
    error: str | None


def run_with_page(
    action: Action,
    model: str,
    workspace: Workspace,
    compute: Callable[[], Any],
    show: Callable[[Any], None],
) -> None:
    """Does what `show(compute())` does. Input that is refused started nothing, so gets no page."""
    started = f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC"
    outcome = Outcome(action=action, model=redact(model), time=started, document=None, error=None)
    try:
        document = compute()
    except InputError:
        raise
    except DemoflowError as error:
        _hand_over(outcome | {"error": redact(str(error))}, workspace)
        raise
    try:
        show(document)
        sys.stdout.flush()
    finally:  # a closed pipe must not keep a new champion from the team
        _hand_over(outcome | {"document": redact(valid_json(document))}, workspace)


def waiting_outcomes(workspace: Workspace) -> list[Path]:
    """The oldest first."""
    return sorted(workspace.prefect_home.glob("waiting/[0-9]*.json"))


def _hand_over(outcome: Any, workspace: Workspace) -> None:
    if configured_api():
        from ..servers.prefect_api import quiet_prefect_api
        from .model_flows import publish_outcome

        try:
            with quiet_prefect_api(workspace):
                return publish_outcome(outcome, workspace)
        except DemoflowError as error:
            print(f"Warning: This is not shown in Prefect yet. {error}", file=sys.stderr)
    if workspace.root.is_dir():  # a policy folder is evaluated without one
        name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
        with contextlib.suppress(DemoflowError, OSError):  # it may be read-only
            write_sealed(workspace.prefect_home / "waiting" / name, "outcome", VERSION, outcome)
