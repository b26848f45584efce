"""Order trouble from the troubled env, and watch the processes that meet it."""

import contextlib
import json
from pathlib import Path

import psutil
from projects import TINY, finish, wait_for

from demoflow.tasks.workers.pool import Workers

TROUBLED = TINY.replace("CartPole-v1", "troubled_env:TroubledCartPole-v0")
FINDS_THE_ENV = {"PYTHONPATH": str(Path(__file__).parent)}
MID_EXPERT = 300  # env steps: past the first checkpoint, and short of the end


def order(project, kind, after=MID_EXPERT, once=False):
    project.workers = Workers  # new ones, whose count of steps starts at 0
    (project.folder / "trouble.log").unlink(missing_ok=True)
    project.write("trouble.json", json.dumps({"kind": kind, "after": after, "once": once}))


def call_off(project):
    (project.folder / "trouble.json").unlink()


def victims(project):
    """The id of the process, for each time that the trouble was met."""
    log = project.folder / "trouble.log"
    return [int(line) for line in log.read_text().split()] if log.exists() else []


def stalled_worker(project, command):
    wait_for(lambda: victims(project) or command.poll() is not None, seconds=300)
    assert command.poll() is None, finish(command).stderr
    return psutil.Process(victims(project)[0])


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def all_end(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    wait_for(lambda: not any(map(is_alive, processes)), seconds=60)


@contextlib.contextmanager
def ended_afterwards(process):
    """So that a failed test leaves nothing running."""
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def curve(client, run_id, name):
    history = client.get_metric_history(run_id, name)
    return sorted((metric.step, metric.value) for metric in history)
