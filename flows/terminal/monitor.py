"""Run episodes in the command's own process."""

import contextlib
import sys
from collections.abc import Iterator

from ...rl_core.base.errors import DemoflowError, StageError
from ...rl_core.base.monitor import Monitor, warnings_to
from ...tasks.pace import Pace
from ...tasks.runtime import Listener
from ...tasks.workers.process import explain


class ListeningMonitor(Monitor):
    """Shows progress, from the first that there is."""

    def __init__(self, listener: Listener, title: str, unit: str = "episodes") -> None:
        self.listener, self.title, self.started = listener, title, False
        self.pace = Pace(unit)

    def progress(self, done: int, total: int) -> None:
        if not self.started:
            self.started = True
            self.listener.started(self.title)
        self.listener.progress(self.title, done, total, self.pace.note(done, total))

    def warn(self, message: str) -> None:
        self.listener.warning(message)

    def end(self, outcome: str = "done") -> None:
        if self.started:
            self.listener.ended(self.title, outcome)


@contextlib.contextmanager
def like_a_stage(policy: str, monitor: Monitor) -> Iterator[None]:
    """One thread, so that returns repeat; whatever the env prints stays out of the results; and
    whatever the policy or the env raises is one message."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with contextlib.redirect_stdout(sys.stderr), warnings_to(monitor):
            yield
    except DemoflowError:
        raise
    except Exception as error:
        raise StageError(f"{policy} failed while acting. {explain(error)}") from error
    finally:
        torch.set_num_threads(threads)
