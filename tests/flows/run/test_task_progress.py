from types import SimpleNamespace
from unittest import mock

from demoflow.flows.run.task_progress import TaskProgress


def test_many_tasks_stages_are_one_line_but_for_a_failure():
    nodes = [SimpleNamespace(title=f"demos/{name}", group_title="demos/*") for name in "abc"]
    progress = TaskProgress(display := mock.Mock(), nodes)
    progress.ended("demos/a", "cached")
    for title, outcome in (("demos/b", "done"), ("demos/c", "failed"), ("demos", "done")):
        progress.started(title)
        progress.ended(title, outcome)
    assert display.mock_calls == [
        mock.call.started("demos/*"),
        mock.call.ended("demos/c", "failed"),
        mock.call.ended("demos/*", "1 cached, 1 done, 1 failed"),
        mock.call.started("demos"),
        mock.call.ended("demos", "done"),
    ]
