"""A running stage's progress, metrics and warnings, as files in its folder.

The stage only appends to them. Progress bars, Prefect and MLflow follow from another process, so
they can neither slow training down nor fail it.
"""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...rl_core.base.errors import DamagedError
from ...rl_core.base.monitor import Monitor
from ...rl_core.base.state import State
from .checkpoints import Checkpoint
from .files import write_atomically

PROGRESS_SECONDS = 0.1


def earlier_seconds(folder: Path) -> float:
    """The time that went into a partial folder's checkpoint."""
    try:
        return float((folder / "seconds").read_text())
    except (OSError, ValueError):
        return 0.0


class Journal(Monitor):
    def __init__(self, folder: Path, checkpoint_seconds: float) -> None:
        self.folder, self.checkpoint_seconds = folder, checkpoint_seconds
        self.checkpoint = Checkpoint(folder / "checkpoint")
        self._saved_at, self._shown_at = time.monotonic(), 0.0
        self._began_at = time.monotonic() - earlier_seconds(folder)
        self._append("")  # ends a line that a kill may have cut short

    def progress(self, done: int, total: int) -> None:
        if (now := time.monotonic()) - self._shown_at >= PROGRESS_SECONDS:
            self._shown_at = now
            (self.folder / "progress").write_text(f"{done} {total}\n")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if metrics:
            self._append(json.dumps({"step": step, "time": time.time(), "metrics": dict(metrics)}))

    def warn(self, message: str) -> None:
        self._append(json.dumps({"warning": message}))

    def notify(self, message: str) -> None:
        self._append(json.dumps({"warning": message, "once": True}))

    def checkpoint_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self.checkpoint_seconds

    def save_checkpoint(self, state: State) -> None:
        self.checkpoint.save(state)
        self._saved_at = time.monotonic()
        write_atomically(self.folder / "seconds", str(self._saved_at - self._began_at).encode())

    def load_checkpoint(self) -> State | None:
        try:
            return self.checkpoint.load()
        except DamagedError as error:
            self.start_again(error)
            return None

    def start_again(self, error: DamagedError) -> None:
        self.notify(f"Starting again, as the checkpoint cannot be used: {error}")
        self.checkpoint.discard()

    def _append(self, line: str) -> None:
        with (self.folder / "history.jsonl").open("a") as file:
            file.write(line + "\n")


class Point(NamedTuple):
    name: str
    step: int
    value: float
    time: float


class JournalReader:
    """Follows a journal. Steps that a resumed stage went through twice are given once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.cautions: list[str] = []  # the warnings so far that are about the result
        self._position = 0
        self._last_steps: dict[str, int] = {}

    def progress(self) -> tuple[int, int] | None:
        try:
            done, total = (self.folder / "progress").read_text().split()
            return int(done), int(total)
        except (OSError, ValueError):  # not there yet, or being written
            return None

    def read(self) -> tuple[list[Point], list[str]]:
        """The points and warnings since the last call."""
        try:
            with (self.folder / "history.jsonl").open("rb") as file:
                file.seek(self._position)
                whole_lines = file.read().rpartition(b"\n")[0]
        except FileNotFoundError:
            return [], []
        self._position += len(whole_lines)
        points, warnings = [], []
        for line in whole_lines.splitlines():
            try:
                entry: dict[str, Any] = json.loads(line)
                if "warning" in entry:
                    warnings.append(entry["warning"])
                    if "once" not in entry:
                        self.cautions.append(entry["warning"])
                    continue
                for name, value in entry["metrics"].items():
                    if entry["step"] > self._last_steps.get(name, -1):
                        points.append(Point(name, entry["step"], value, entry["time"]))
                        self._last_steps[name] = entry["step"]
            except (ValueError, KeyError, TypeError):  # blank, or cut short by a kill
                continue
        return points, warnings
