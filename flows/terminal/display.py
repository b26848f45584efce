"""Progress on standard error: bars in a terminal, and plain lines elsewhere."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from ...tasks.runtime import Listener

LINE_SECONDS = 15  # between progress lines, where there are no bars


class Display(Listener):
    def __init__(self, bars: Progress) -> None:
        self.bars = bars
        self.tasks: dict[str, TaskID] = {}
        self.printed_at: dict[str, float] = {}

    def started(self, title: str) -> None:
        if title not in self.tasks:
            self.tasks[title] = self.bars.add_task(title, total=None, note="")
        self._line(title, "started")

    def progress(self, title: str, done: int, total: int, note: str) -> None:
        if title not in self.tasks:  # news from a cluster can come after the stage's end
            return
        note = f"{done:,}/{total:,}  {note}"
        self.bars.update(self.tasks[title], completed=done, total=total, note=note)
        if time.monotonic() - self.printed_at[title] >= LINE_SECONDS:
            self._line(title, note)

    def ended(self, title: str, outcome: str) -> None:
        if title in self.tasks:
            self.bars.remove_task(self.tasks.pop(title))
        self._print(f"{title}: {outcome}", "red" if outcome == "failed" else "dim")

    def warning(self, message: str) -> None:
        self._print(f"Warning: {message}", "yellow")

    def _line(self, title: str, text: str) -> None:
        self.printed_at[title] = time.monotonic()
        if self.bars.disable:
            self._print(f"{title}: {text}", "dim")

    def _print(self, text: str, style: str) -> None:
        self.bars.console.out(text, style=style, highlight=False)


@contextmanager
def progress_display() -> Iterator[Display]:
    console = Console(stderr=True)
    bars = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=5,
        disable=not console.is_interactive,
    )
    if bars.disable:
        yield Display(bars)
    else:
        with bars:
            yield Display(bars)
