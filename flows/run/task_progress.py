"""Show the stages of many tasks as one line for each kind, such as `demos/*`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ...tasks.runtime import Listener, Runtime
from .stage_queue import Node


@contextmanager
def tasks_as_one(runtime: Runtime, nodes: Sequence[Node]) -> Iterator[None]:
    listener, runtime.listener = runtime.listener, TaskProgress(runtime.listener, nodes)
    try:
        yield
    finally:
        runtime.listener = listener


class TaskProgress(Listener):
    """Passes everything on to `listener`, with the nodes that are shown as one counted."""

    def __init__(self, listener: Listener, nodes: Sequence[Node]) -> None:
        grouped = [node for node in nodes if node.group_title]
        self.listener, self.groups = listener, {node.title: node.group_title for node in grouped}
        self.sizes = Counter(node.group_title for node in grouped)
        self.outcomes: dict[str, Counter[str]] = defaultdict(Counter)  # by group
        self.running: set[str] = set()

    def started(self, title: str) -> None:
        if (shown := self.groups.get(title, title)) not in self.running:
            self.listener.started(shown)
        if title in self.groups:
            self.running.add(shown)

    def progress(self, title: str, done: int, total: int, note: str) -> None:
        if group := self.groups.get(title):
            task = title.partition("/")[2]
            note = f"tasks. {task}: {done:,}/{total:,}  {note}"
            title, done, total = group, self.outcomes[group].total(), self.sizes[group]
        self.listener.progress(title, done, total, note)

    def ended(self, title: str, outcome: str) -> None:
        group = self.groups.get(title)
        if not group or outcome == "failed":
            self.listener.ended(title, outcome)
        if not group:
            return
        (outcomes := self.outcomes[group]).update([outcome])
        if outcomes.total() == self.sizes[group]:
            counted = ", ".join(f"{count} {each}" for each, count in outcomes.items())
            self.listener.ended(group, counted if len(outcomes) > 1 else outcome)

    def warning(self, message: str) -> None:
        self.listener.warning(message)
