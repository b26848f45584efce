"""Pass a running stage's journal on to the listener, to MLflow and to its page in Prefect."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from uuid import UUID

from prefect import get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.settings import temporary_settings

from ..artifacts.store.journal import JournalReader
from ..artifacts.store.outputs import Output
from ..artifacts.tracking.runs import StageRun
from .runtime import Runtime

# Between batches of points for MLflow, and moves of Prefect's progress bar: a fifth of the stage's
# time so far, within these bounds.
BATCH_SECONDS = (3.0, 15.0)
LOG_SECONDS = 15.0

T = TypeVar("T")


def warn(runtime: Runtime, message: str) -> None:
    get_run_logger().warning(message)
    runtime.listener.warning(message)


def on_page(action: Callable[[], T]) -> T | None:
    """Change the run's page. That is never worth a wait or a failure."""
    try:
        with temporary_settings({"client.max_retries": 0}):
            return action()
    except Exception as error:
        get_run_logger().debug("The run's page was not updated: %r", error)
        return None


def markdown_text(text: str) -> str:
    """So that a name which the user typed stays text."""
    return re.sub(r"[\\`*_\[\]<>&|#~!$]", lambda mark: f"\\{mark[0]}", " ".join(text.split()))


class Follower:
    def __init__(self, title: str, folder: Path, run: StageRun | None, runtime: Runtime) -> None:
        self.title, self.run, self.runtime = title, run, runtime
        self.reader = JournalReader(folder)
        self.unsent, _ = self.reader.read()  # an earlier try's warnings have been shown
        self.started_at = self.sent_at = self.logged_at = time.monotonic()
        self.latest: dict[str, float] = {}
        resumes = (folder / "checkpoint" / "checkpoint.json").exists()
        get_run_logger().info("%s: %s", title, "resuming" if resumes else "started")
        self.bar: UUID | None = None

    def look(self, flush: bool = False) -> None:
        points, warnings = self.reader.read()
        for message in warnings:
            warn(self.runtime, f"{self.title}: {message}")
        self.unsent += points
        self.latest |= {point.name: point.value for point in points}
        now, (least, most) = time.monotonic(), BATCH_SECONDS
        due = now - self.sent_at >= min(max((now - self.started_at) / 5, least), most)
        if progress := self.reader.progress():
            done, total = progress
            shown = next((n for n in ("validation_return", "loss") if n in self.latest), None)
            note = f"{shown.replace('_', ' ')} {self.latest[shown]:.4g}" if shown else ""
            self.runtime.listener.progress(self.title, done, total, note)
            if due:
                self.show(done / max(total, 1), note)
            if now - self.logged_at >= LOG_SECONDS:
                self.logged_at = now
                get_run_logger().info(f"{self.title}: {done:,}/{total:,}  {note}")
        if flush or due:
            if run := self.run:
                self.runtime.track(lambda _: run.log(self.unsent))
            self.unsent, self.sent_at = [], time.monotonic()

    def finish(self, output: Output) -> None:
        if self.bar:
            self.show(1, "")
        facts = (
            f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
            for name, value in output.metrics.items()
            if value is not None
        )
        get_run_logger().info("%s: %s", self.title, ", ".join(facts))

    def show(self, fraction: float, note: str) -> None:
        """On a progress artifact. Its card shows only the description, so that has the figure."""
        percent = float(min(int(100 * fraction), 100))
        text = markdown_text(f"{self.title}: {percent:.0f}%" + (f", {note}" if note else ""))

        def send() -> Any:
            if self.bar:
                return update_progress_artifact(self.bar, percent, text)
            return create_progress_artifact(percent, description=text)

        self.bar = on_page(send) or self.bar
