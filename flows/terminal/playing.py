"""Play episodes in the command's own process."""

import contextlib
import sys
from collections.abc import Iterator

from ...rl_core.base.monitor import Monitor
from ...tasks.runtime import Listener


class ListeningMonitor(Monitor):
    """Shows progress, and nothing at all if no episode needs playing."""

    def __init__(self, listener: Listener, title: str) -> None:
        self.listener, self.title, self.started = listener, title, False

    def progress(self, done: int, total: int) -> None:
        if not self.started:
            self.started = True
            self.listener.started(self.title)
        self.listener.progress(self.title, done, total, "")

    def end(self, outcome: str = "done") -> None:
        if self.started:
            self.listener.ended(self.title, outcome)


@contextlib.contextmanager
def as_in_a_run() -> Iterator[None]:
    """One thread, so that returns repeat; and whatever the env prints stays out of the results."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        torch.set_num_threads(threads)
