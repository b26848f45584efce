"""One command's use of MLflow, through outages.

While stages run, nothing waits for MLflow: records go into the `backlog`, and `track` tries each
once. At the end, whatever is still missing is put there with `retry`, which waits an outage out,
and raises what lasts.
"""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from ...rl_core.base.errors import DemoflowError
from ..store.workspace import Workspace
from .backlog import Backlog
from .failures import Outage, TransientError, failure_of
from .mlflow_adapter import raise_if_mute
from .mlflow_client import tracking_uri, writing
from .runs import Tracker

T = TypeVar("T")

# From an outage's start: if MLflow has not answered this command at all, and if it has.
PATIENCE_SECONDS = (30.0, 60.0)
BACKOFF_SECONDS = 15.0  # the least between tries in an outage, while stages run
PAUSE_SECONDS = 2.0  # between tries at the end


class Session:
    def __init__(self, workspace: Workspace, warn: Callable[[str], None]) -> None:
        self.workspace, self.warn = workspace, warn
        self._tracker: Tracker | None = None
        self._opening, self._held = threading.Lock(), ExitStack()
        self._answered = False
        self._down_since: float | None = None
        self._failure: TransientError | None = None
        self._failed_at = self._next_try_at = 0.0
        self._given_up: Outage | None = None
        self._warned: set[type] = set()
        self.backlog = Backlog()

    def track(self, action: Callable[[Tracker], T]) -> T | None:
        """None if it failed, or was not tried. The first failure of each kind is a warning."""
        if time.monotonic() < self._next_try_at:
            return None
        try:
            return self._try(action)
        except DemoflowError as failure:
            self._warn_once(failure, "The run goes on, and will try again at its end.")
            return None

    def retry(self, action: Callable[[Tracker], T]) -> T:
        """Once an outage has outlasted the wait, it is raised at once."""
        while self._given_up is None:
            try:
                return self._try(action)
            except TransientError as failure:
                self._warn_once(failure, "Waiting for it.")
                if time.monotonic() - (self._down_since or 0) < PATIENCE_SECONDS[self._answered]:
                    time.sleep(PAUSE_SECONDS)
                    continue
                if not isinstance(failure, Outage):
                    raise
                self._given_up = failure
                self.warn(
                    "MLflow is still away. The results are kept in the workspace, and the "
                    "next run that reaches it will record them."
                )
        raise self._given_up

    def close(self) -> None:
        self.backlog.close(lambda: self._held.close())

    def _try(self, action: Callable[[Tracker], T]) -> T:
        started = time.monotonic()
        if self._failure and started < self._failed_at + PAUSE_SECONDS:
            raise self._failure  # which may have taken all the patience that there is
        try:
            result = action(self._open())
        except Exception as error:
            failure, now = failure_of(error, tracking_uri(self.workspace)), time.monotonic()
            if isinstance(failure, TransientError):
                self._down_since = self._down_since or started
                self._failure, self._failed_at = failure, now
                self._next_try_at = now + max(BACKOFF_SECONDS, 5 * (now - started))
            if failure is error:
                raise
            raise failure from error
        self._answered, self._next_try_at = True, 0.0
        self._down_since = self._failure = self._given_up = None
        return result

    def _open(self) -> Tracker:
        with self._opening:
            if self._tracker is None:
                with ExitStack() as held:
                    held.enter_context(writing(self.workspace))
                    self._tracker = Tracker(self.workspace, self.warn)
                    self._held = held.pop_all()
            if not self._answered:
                raise_if_mute(self._tracker.client)
            return self._tracker

    def _warn_once(self, failure: DemoflowError, next_step: str) -> None:
        if type(failure) not in self._warned:
            self._warned.add(type(failure))
            self.warn(f"{failure} {next_step}")
