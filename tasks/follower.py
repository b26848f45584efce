"""Pass a running stage's journal on to the listener, to MLflow and to its page in Prefect."""

import math
import re
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, cast
from uuid import UUID

from prefect import get_client, get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact

from ..artifacts.store.journal import JournalReader
from ..artifacts.store.outputs import Output
from ..artifacts.tracking.runs import Parent, StageRecord, StageRun, Tracker
from ..artifacts.tracking.text import markdown_text
from .pace import Pace
from .prefect_adapter import with_retries
from .runtime import Runtime

SEND_SECONDS = 5.0  # between batches of points for MLflow, and moves of Prefect's progress bar
LOG_SECONDS = 15.0
FAILED_SECONDS = 30.0  # that a stage which has failed waits for its parent run
UNITS = {"student": "updates", "evaluation": "episodes", "estimate": "backups"}  # else steps
# The first that there is.
SHOWN = ("validation_score", "validation_return", "training_success", "training_return", "loss")

T = TypeVar("T")


def warn(runtime: Runtime, message: str) -> None:
    get_run_logger().warning(message)
    runtime.listener.warning(message)


def warn_once(runtime: Runtime, title: str, message: str) -> None:
    """For a stage's warning, as each stage in an env meets the env's quirks."""
    if message not in runtime.warned:
        runtime.warned.add(message)
        warn(runtime, f"{title}: {message}")


def on_page(action: Callable[[], T]) -> T | None:
    """Change the run's page. That is never worth a wait or a failure."""
    try:
        with with_retries(0):
            return action()
    except Exception as error:
        get_run_logger().debug("The run's page was not updated: %r", error)
        return None


class Follower:
    """Make it before the stage's worker starts in `folder`.

    Its run in MLflow opens at the first poll that finds its `parent` there. A stage that is over
    by then is recorded from its output, as a cached one is.
    """

    def __init__(
        self,
        runtime: Runtime,
        title: str,
        record: StageRecord,
        parent: Future[Parent | None] | Parent | None,
        folder: Path,
        bar: bool = True,
    ) -> None:
        self.runtime, self.title, self.parent = runtime, title, parent
        self.record = replace(record, started=time.time())
        (folder / "progress").unlink(missing_ok=True)  # an earlier try's is past its checkpoint
        self.reader = JournalReader(folder)
        self.unsent, _ = self.reader.read()  # an earlier try's warnings are shown at the end
        is_online = record.params.get("algo") == "finetune"
        unit = "steps" if is_online else UNITS.get(record.kind, "steps")
        self.pace = Pace(unit, may_stop_early=record.kind == "expert")
        self.latest: dict[str, float] = {}
        self.run: StageRun | None = None
        self.bar: UUID | None = None
        resumes = (folder / "checkpoint" / "checkpoint.json").exists()
        get_run_logger().info("%s: %s", title, "resuming" if resumes else "started")
        self.wants_bar = bar and record.kind != "evaluation"  # most are over in a moment
        self.sent_at, self.moved_at, self.logged_at = -math.inf, time.monotonic(), time.monotonic()

    def poll(self) -> None:
        if self.wants_bar:
            self.wants_bar = False
            self._show(0, "")
        self.read()
        if time.monotonic() - self.sent_at >= SEND_SECONDS:
            self._send()

    def read(self) -> None:
        points, warnings = self.reader.read()
        for message in warnings:
            warn_once(self.runtime, self.title, message)
        self.unsent += points
        self.latest |= {point.name: point.value for point in points}
        if progress := self.reader.progress():
            self._report(*progress)

    def fail(self, killed: bool) -> None:
        self._send(patience=0 if killed else FAILED_SECONDS)
        if run := self.run:
            self.runtime.mlflow.track(lambda _: run.close("KILLED" if killed else "FAILED"))
        on_page(self._remove_bar)

    def finish(self, output: Output) -> None:
        if output.manifest["failure"]:  # the flow records only what succeeds
            self._send(patience=FAILED_SECONDS)
        if run := self.run:
            self.runtime.mlflow.track(lambda _: run.finish(output))
        on_page(self._remove_bar)
        facts = (
            f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
            for name, value in output.metrics.items()
            if value is not None
        )
        get_run_logger().info("%s: %s", self.title, ", ".join(facts))

    def _report(self, done: int, total: int) -> None:
        parts = [self.pace.note(done, total)]
        if name := next((name for name in SHOWN if name in self.latest), None):
            parts.append(f"{name.replace('_', ' ')} {self.latest[name]:.4g}")
        note = ", ".join(filter(None, parts))
        self.runtime.listener.progress(self.title, done, total, note)
        if time.monotonic() - self.moved_at >= SEND_SECONDS:
            self.moved_at = time.monotonic()
            self._show(done / max(total, 1), note)
        if time.monotonic() - self.logged_at >= LOG_SECONDS:
            self.logged_at = time.monotonic()
            get_run_logger().info("%s: %s", self.title, f"{done:,}/{total:,}  {note}")

    def _send(self, patience: float = 0) -> None:
        if isinstance(self.parent, Future):
            with suppress(TimeoutError, CancelledError):
                self.parent = self.parent.result(patience)
        if isinstance(parent := self.parent, Parent):
            self.runtime.mlflow.track(lambda tracker: self._log(tracker, parent))
            self.sent_at = time.monotonic()

    def _log(self, tracker: Tracker, parent: Parent) -> None:
        """Points wait through an outage, as later ones would leave a gap that nothing fills."""
        self.run = self.run or tracker.open_stage(replace(self.record, parent=parent))
        if self.run:
            self.run.log(self.unsent)
            self.unsent = []

    def _show(self, fraction: float, note: str) -> None:
        """On a progress artifact. Its card shows only the description, so that has the figure."""
        percent = float(min(int(100 * fraction), 100))
        text = markdown_text(f"{self.title}: {percent:.0f}%" + (f", {note}" if note else ""))
        if bar := self.bar:
            on_page(lambda: update_progress_artifact(bar, percent, text))
        else:
            key = re.sub("[^a-z0-9]+", "-", self.title.lower()).strip("-")  # the card's heading
            self.bar = on_page(lambda: cast(UUID, create_progress_artifact(percent, key, text)))

    def _remove_bar(self) -> None:
        """The UI shows cards in no order, so they would hide the run's results."""
        if self.bar:
            with get_client(sync_client=True) as client:
                client.delete_artifact(self.bar)
