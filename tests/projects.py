"""Use demoflow as a user does: from a folder with an experiment file in it."""

import contextlib
import functools
import io
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar
from unittest import mock

from demoflow.artifacts.tracking.mlflow_client import sqlite_uri
from demoflow.tasks.workers.pool import Workers

DEMOFLOW = str(Path(sys.executable).with_name("demoflow"))

TINY = """\
[env]
id = "CartPole-v1"
max_episode_steps = 30

[expert]
algo = "ppo"
max_steps = 512
steps_per_round = 128
epochs = 2
hidden = [8]
validation = { every = 128, episodes = 2, confirm_episodes = 4 }

[demos]
steps = 200

[students.bc]
updates = 20
hidden = [8]

[students.dt]
updates = 10
context = 3
width = 8
blocks = 1

[evaluation]
episodes = 4
"""


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout, parse_constant=not_json)


def not_json(word):
    raise AssertionError(f"{word} is not JSON")


def call(*arguments):
    """The command line, in this process, which spares the seconds that imports take."""
    from demoflow.flows.cli import main

    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
    return Outcome(status, stdout.getvalue(), stderr.getvalue())


class WarmWorkers(Workers):
    """Real workers, which go on to the next test's run, as each takes seconds to import torch."""

    spare: ClassVar[list] = []

    def __init__(self):
        super().__init__()
        self._idle = self.spare

    def stop(self):
        self._all = [worker for worker in self._all if worker not in self.spare]
        super().stop()


@functools.cache
def settings_for(server):
    """Prefect's. Making them takes as long as a short command."""
    from prefect.context import get_settings_context
    from prefect.settings import temporary_settings

    with temporary_settings({"api.url": server.url, "api.auth_string": server.auth}):
        return get_settings_context()


class Project:
    workers = WarmWorkers

    def __init__(self, folder, prefect_server, template):
        self.folder, self.server, self.workspace = folder, prefect_server, folder / ".demoflow"
        shutil.copytree(template, self.workspace)
        self.write("tiny.toml", TINY)

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)
        return self.folder / name

    def copy_from(self, other):
        shutil.copytree(other.folder, self.folder, dirs_exist_ok=True)
        self.first = other.first
        return self

    @contextlib.contextmanager
    def entered(self):
        workers = mock.patch("demoflow.tasks.runtime.Workers", self.workers)
        with contextlib.chdir(self.folder), settings_for(self.server).model_copy(), workers:
            yield

    def call(self, *arguments):
        with self.entered():
            return call(*arguments)

    def run(self, *options, experiment="tiny.toml"):
        """What `demoflow run --json` prints. The run must succeed."""
        outcome = self.call("run", experiment, "--json", *options)
        assert outcome.status == 0, outcome.stderr
        return outcome.json

    def start(self, *arguments, own_server=False, env=None, **popen):
        """The command line, as a process of its own."""
        api = {"PREFECT_API_URL": self.server.url, "PREFECT_API_AUTH_STRING": self.server.auth}
        return subprocess.Popen(
            [DEMOFLOW, *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | ({} if own_server else api) | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **popen,
        )

    @property
    def mlflow(self):
        from mlflow import MlflowClient

        uri = sqlite_uri(self.workspace / "mlflow.db")
        return MlflowClient(uri, uri)

    def runs(self, query=""):
        ids = [experiment.experiment_id for experiment in self.mlflow.search_experiments()]
        return self.mlflow.search_runs(ids, query)

    def versions(self):
        return sorted((v.name, int(v.version)) for v in self.mlflow.search_model_versions())


def finish(process):
    stdout, stderr = process.communicate(timeout=300)
    return Outcome(process.returncode, stdout, stderr)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def stage(result, name, seed=0):
    return next(s for s in result["stages"] if (s["name"], s["seed"]) == (name, seed))


def score(result, policy):
    return next(s for s in result["scores"] if s["policy"] == policy)


def computed(result):
    return {s["name"] for s in result["stages"] if not s["cached"]}


def digests(result):
    return {(s["name"], s["seed"]): s["digest"] for s in result["stages"]}
