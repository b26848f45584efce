"""What the tasks of one run share within a process: workers, MLflow and a listener."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..artifacts.store.pins import pin
from ..artifacts.store.workspace import Workspace
from ..artifacts.tracking.session import Session
from .workers.pool import Workers


class Listener:
    """Hears how stages are doing. `title` names a stage within its run."""

    def started(self, title: str) -> None: ...

    def progress(self, title: str, done: int, total: int, note: str) -> None: ...

    def ended(self, title: str, outcome: str) -> None: ...

    def warning(self, message: str) -> None: ...


@dataclass(frozen=True)
class Origin:
    """The flow that a task on a cluster works for."""

    name: str  # of the lock that it holds while it lives, and of the topic that it listens to
    environment: dict[str, str] = field(repr=False)  # how to reach its MLflow


class Runtime:
    def __init__(self, workspace: Workspace, listener: Listener) -> None:
        self.workspace, self.listener = workspace, listener
        self.workers = Workers()
        self.cluster: Any = None  # a Prefect task runner, if stages run elsewhere
        self.origin: Origin | None = None  # what their tasks are told about this run
        self.note: Path | None = None  # the running command's, under `running/`
        self.mlflow = Session(workspace, listener.warning)
        self.warned: set[str] = set()  # what its stages have said, so that it is said once

    def pin(self, key: str) -> None:
        if self.note:
            pin(self.workspace, self.note, key)

    def close(self) -> None:
        self.workers.stop()
        self.mlflow.close()


_current: ContextVar[Runtime | None] = ContextVar("runtime", default=None)


@contextmanager
def open_runtime(workspace: Workspace, listener: Listener | None = None) -> Iterator[Runtime]:
    """The flow's runtime; or a new one, for the flow itself or a task on another machine."""
    if (current := _current.get()) is not None:
        yield current
        return
    new = Runtime(workspace, listener or Listener())
    token = _current.set(new)
    try:
        yield new
    finally:
        _current.reset(token)
        new.close()
