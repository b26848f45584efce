"""Progress, metrics, warnings and checkpoints of a training loop. The base class ignores them."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .errors import StageError
from .state import State


class Monitor:
    def progress(self, done: int, total: int) -> None:
        """Called at every step, so it must be cheap."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """A point on each curve."""

    def warn(self, message: str) -> None:
        """A guess or a doubt about the result. Every run that uses the result repeats it."""

    def notify(self, message: str) -> None:
        """Something about this computation alone, such as a wait. It is said once."""
        self.warn(message)

    def checkpoint_due(self) -> bool:
        return False

    def save_checkpoint(self, state: State) -> None:
        """Called when a checkpoint is due."""

    def load_checkpoint(self) -> State | None:
        return None


_listeners: list[tuple[Monitor, set[str]]] = []  # each with what it has been seen


@contextmanager
def warnings_to(monitor: Monitor) -> Iterator[None]:
    """Within this block, `warn` tells the monitor, and each message only once."""
    _listeners.append((monitor, set()))
    try:
        yield
    finally:
        _listeners.pop()


def warn(message: str, repeat: bool = True) -> None:
    """For code that is given no monitor. Outside a stage, it is an ordinary Python warning.

    Without `repeat`, it goes to `Monitor.notify`.
    """
    if not _listeners:
        warnings.warn(message, stacklevel=2)
        return
    monitor, seen = _listeners[-1]
    if message not in seen:
        seen.add(message)
        (monitor.warn if repeat else monitor.notify)(message)


class Averages:
    """Means of metrics between log points. Tensors are read only then, as each read costs time."""

    def __init__(self) -> None:
        self._values: dict[str, list[Any]] = defaultdict(list)

    def add(self, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            attached = getattr(value, "requires_grad", False)
            self._values[name].append(value.detach() if attached else value)

    def pop(self, when: str) -> dict[str, float]:
        means = {name: sum(map(float, v)) / len(v) for name, v in self._values.items()}
        self._values.clear()
        for name, mean in means.items():
            if not math.isfinite(mean):
                raise StageError(f"Training diverged: {name} is {mean} at {when}. Try a lower lr.")
        return means

    def state_dict(self) -> State:
        return {name: [float(value) for value in values] for name, values in self._values.items()}

    def load_state_dict(self, state: State) -> None:
        self._values = defaultdict(list, {name: list(values) for name, values in state.items()})
