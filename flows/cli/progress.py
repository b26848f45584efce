"""The progress bar of a command that works in its own process."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ...rl_core.base.monitor import Monitor


@contextlib.contextmanager
def showing_progress(title: str) -> Iterator["Monitor"]:
    from ..terminal.display import progress_display
    from ..terminal.monitor import ListeningMonitor

    # Whatever an env prints must stay out of a JSON document.
    with progress_display() as display, contextlib.redirect_stdout(sys.stderr):
        yield ListeningMonitor(display, title, unit="")
