"""Commands that are killed, and commands that run at once, as real processes."""

import contextvars
import shutil
import signal
import sqlite3
import threading
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from projects import computed, digests, finish, stage, wait_for
from troubles import (
    FINDS_THE_ENV,
    TROUBLED,
    all_end,
    call_off,
    curve,
    descendants,
    ended_afterwards,
    order,
    stalled_worker,
)

from demoflow.artifacts.store.outputs import Slot
from demoflow.artifacts.store.workspace import Workspace
from demoflow.artifacts.tracking.runs import StageRecord, Tracker


def states(project, table):
    with closing(sqlite3.connect(project.workspace / "prefect" / "prefect.db")) as database:
        return [
            row[0] for row in database.execute(f"SELECT state_type FROM {table} ORDER BY created")
        ]


@pytest.fixture(scope="module")
def crowded(new_project):
    """Four commands have run at once, with no workspace and no server to begin with."""
    project = new_project()
    shutil.rmtree(project.workspace)
    with ExitStack() as stack:
        commands = [project.start("run", "tiny.toml", "--json", own_server=True) for _ in range(4)]
        for command in commands:
            stack.enter_context(ended_afterwards(command))
        project.outcomes = [finish(command) for command in commands]
    return project


@pytest.mark.slow
def test_four_commands_on_an_empty_workspace_compute_each_stage_once(crowded, finished):
    assert [outcome.status for outcome in crowded.outcomes] == [0] * 4, crowded.outcomes
    assert not any("MLflow" in outcome.stderr for outcome in crowded.outcomes)
    results = [outcome.json for outcome in crowded.outcomes]
    assert all(digests(result) == digests(finished.first) for result in results)
    times = Counter(name for result in results for name in computed(result))
    assert times == dict.fromkeys(computed(finished.first), 1)

    assert crowded.versions() == finished.versions()
    runs = crowded.runs()
    assert len(runs) == 4 + len(times) and {run.info.status for run in runs} == {"FINISHED"}
    assert len({run.info.experiment_id for run in runs}) == 1
    assert states(crowded, "flow_run") == ["COMPLETED"] * 4


def test_students_that_start_at_once_all_log_their_new_dataset(warm):
    workspace = Workspace(warm.workspace)
    tracker, key = Tracker(workspace), next(workspace.stages.glob("demos/*")).name
    demos, together = Slot(workspace, "demos", key).read(), threading.Barrier(4)

    edge = {"role": "demos", "name": "demos", "digest": demos.ref.digest, "share": 1.0}

    def start(parent):
        inputs = {"demos": demos.ref}
        stage = StageRecord(uuid.uuid4().hex, "bc", "student", "key", {}, inputs, parent, [edge])
        together.wait()
        return tracker.client.get_run(tracker.open_stage(stage).id).inputs.dataset_inputs

    with ThreadPoolExecutor(4) as threads:
        for name in "abcde":  # a dataset is new to each experiment
            parents = [tracker.start_parent(name, {}, "test", {})] * 4
            assert [len(inputs) for inputs in threads.map(start, parents)] == [1] * 4


def test_of_five_identical_runs_at_once_one_trains(warm):
    from demoflow.flows import run_experiment

    def run(context):
        changes = ["students.bc.lr=3e-4", "students.dt=null"]
        return context.run(run_experiment, "tiny.toml", overrides=changes)

    with warm.entered(), ThreadPoolExecutor(5) as threads:
        results = list(threads.map(run, [contextvars.copy_context() for _ in range(5)]))
    times = Counter(name for result in results for name in computed(result))
    assert times == {"bc": 1, "evaluate:bc": 1}
    assert {stage(result, "bc")["model_uri"] for result in results} == {"models:/tiny-bc/2"}
    assert ("tiny-bc", 3) not in warm.versions()


@pytest.mark.slow
def test_killed_three_ways_it_ends_as_an_unbroken_run_would(project, crowded, finished):
    project.write("tiny.toml", TROUBLED)
    # Prefect's database, ready made, with four completed runs in it.
    shutil.copytree(crowded.workspace / "prefect", project.workspace / "prefect")

    running = project.workspace / "running"

    def interrupt(number, checkpoint_seconds, own_server):
        order(project, "stall")
        command = project.start(
            *("run", "tiny.toml", "--set", f"checkpoint_seconds={checkpoint_seconds}"),
            own_server=own_server,
            env=FINDS_THE_ENV,
            # A shell's background job, as these tests may be, is made to ignore Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        with ended_afterwards(command):
            worker, family = stalled_worker(project, command), descendants(command)
            assert worker in family and len(family) >= 1 + own_server
            (note,) = wait_for(lambda: len(notes := list(running.iterdir())) == 1 and notes)
            own = f"tags.`demoflow.command` = '{note.name.partition('_')[0]}'"
            wait_for(lambda: len(project.runs(f"status = 'RUNNING' and {own}")) == 2)
            command.send_signal(number)
            outcome = finish(command)
        all_end(family)
        assert "Traceback" not in outcome.stderr
        return outcome

    def statuses():
        return Counter(run.info.status for run in project.runs())

    interrupt(signal.SIGKILL, 0, own_server=True)
    assert statuses() == {"RUNNING": 2} and states(project, "flow_run")[4:] == ["RUNNING"]
    (expert_run,) = project.runs("tags.`demoflow.kind` = 'expert'")

    # With no new checkpoint, so that the next command goes through steps that MLflow already has.
    assert interrupt(signal.SIGTERM, 3600, own_server=True).status == 128 + signal.SIGTERM
    assert statuses() == {"KILLED": 3} and states(project, "flow_run")[4:] == ["CRASHED"] * 2
    assert "RUNNING" not in states(project, "task_run")

    outcome = interrupt(signal.SIGINT, 0, own_server=False)
    assert (outcome.status, outcome.stderr.splitlines()[-1]) == (130, "Interrupted.")
    assert statuses() == {"KILLED": 4}
    assert [path.suffix for path in project.workspace.glob("stages/*/*")] == [".partial"]

    call_off(project)
    result = project.run()
    expert, unbroken = stage(result, "expert"), stage(finished.first, "expert")
    assert digests(result) == digests(finished.first)
    assert 0 < expert["metrics"]["resumed_from"] < 512
    assert expert["mlflow_run_id"] == expert_run.info.run_id
    assert statuses() == {"KILLED": 3, "FINISHED": 1 + len(result["stages"])}
    points = curve(project.mlflow, expert["mlflow_run_id"], "validation_return")
    assert points == curve(finished.mlflow, unbroken["mlflow_run_id"], "validation_return")
    assert [step for step, _ in points] == [0, 128, 256, 384, 512]
