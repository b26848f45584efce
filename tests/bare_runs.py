"""Run experiments through the real keys, cache, stages and worker code, and nothing else.

There is no Prefect and no MLflow, and each run's worker is forked from a process that has imported
torch already. So a run of a tiny experiment takes a fraction of a second.
"""

import json
import os
import subprocess
import sys
import uuid
from dataclasses import asdict, replace

from demoflow.artifacts.store.outputs import Slot
from demoflow.artifacts.store.pins import pinning
from demoflow.flows.plan.facts import gather_facts, with_env_defaults
from demoflow.flows.plan.forecast import plan, remember
from demoflow.flows.plan.graph import Graph
from demoflow.flows.plan.task_stages import build_stages
from demoflow.flows.settings.experiment import load_experiment
from demoflow.rl_core import StageError
from demoflow.rl_core.usercode.memo import memoized_lookups
from demoflow.tasks.cache import commit_output, drop_if_stale, find_slot
from demoflow.tasks.workers.job import Job, Result

# Not a file, which would count as the user's code and be on the stack of all that a stage reads.
FORKING = """
import gc, json, os, signal, sys
from demoflow.tasks.workers import process
process.warm_up()
import scipy.special
from demoflow.artifacts.store.journal import Journal
from demoflow.tasks.stages import demos, evaluation, expert, loaded_expert, student
from demoflow.rl_core.experts import ppo
from demoflow.rl_core.students import bc
from demoflow.rl_core.nets import recording
from demoflow.rl_core.usercode.references import unload_user_code
from demoflow.artifacts.store.reads import state_of
from demoflow.rl_core.rollout.evaluation_config import EvaluationConfig
# Each is slow the first time.
unload_user_code(), state_of("library", "gymnasium", None), EvaluationConfig()
gc.freeze()

replies = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
save = Journal.save_checkpoint

def ask(message):
    print(json.dumps(message), file=replies)
    return json.loads(sys.stdin.readline() or "null")

def save_and_wait(journal, state):
    save(journal, state)
    if ask({"checkpoint": True}) != "go on":
        os.kill(os.getpid(), signal.SIGKILL)

Journal.save_checkpoint = save_and_wait
while variables := ask({"idle": True}):
    if os.fork() == 0:
        os.environ.clear()
        os.environ.update(variables)
        job = ask({"ready": True})
        while job:
            ran = set()
            if "TRACED" in variables:
                sys.settrace(lambda frame, *_: ran.add(frame.f_code))
            reply = process.answer(job)
            sys.settrace(None)
            job = ask(reply | {"ran": list({code.co_filename for code in ran})})
        os._exit(0)
    os.wait()
"""


class Killed(Exception):
    pass


class Runner:
    """`site` is a folder for made-up libraries. It is on the path until `close`."""

    def __init__(self, site):
        self.site = site / "site-packages"
        self.site.mkdir()
        sys.path.append(str(self.site))
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        self.variables = {"PYTHONPATH": path, "PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", FORKING],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | self.variables,
        )
        self.reply = json.loads(self.process.stdout.readline())

    def close(self):
        sys.path.remove(str(self.site))
        self.process.communicate()

    def run(self, file, *overrides, workspace=None, refresh=(), at_checkpoint=None):
        """Each stage's output by its name, and as `self.computed` the names of those not cached.

        If the variable TRACED is set, `self.ran` has the files whose code each stage ran.
        `at_checkpoint(stage)` is called after each one. If it returns True, the worker is killed.
        """
        graph, run, outputs = _load(file, overrides, workspace, refresh), uuid.uuid4().hex, {}
        experiment, home = graph.experiment, graph.experiment.workspace
        chain = [replace(stage, run=run) for stage in graph.seeded(0)]
        self.computed, self.restarted, self.ran = set(), set(), {}
        home.create()
        try:
            with pinning(home) as pin:
                for stage in chain:
                    inputs = {role: outputs[name].ref for role, name in stage.inputs.items()}
                    pin(stage.key(inputs))
                    slot = find_slot(home, stage, inputs).slot
                    if stage.name in graph.refreshed or slot.usable() is None:
                        self.computed.add(stage.name)
                        self._compute(slot, stage, inputs, at_checkpoint)
                    outputs[stage.name] = slot.read()
                    remember(home, experiment.name, 0, stage, outputs[stage.name])
        finally:
            if "idle" not in self.reply:
                self._send(None)
        return outputs

    def _compute(self, slot: Slot, stage, inputs, at_checkpoint):
        if drop_if_stale(slot, stage):
            self.restarted.add(stage.name)
        slot.begin()
        if "idle" in self.reply:
            self._send(dict(os.environ) | self.variables)
        self._send(asdict(Job(stage, inputs, str(slot.workspace.root), str(slot.partial))))
        while "checkpoint" in self.reply:
            self._send("die" if at_checkpoint and at_checkpoint(stage) else "go on")
        if "idle" in self.reply:
            raise Killed(stage.name)
        if "error" in self.reply:
            raise StageError(f"{stage.name}: {self.reply['message']}\n{self.reply['traceback']}")
        self.ran[stage.name] = self.reply["ran"]
        commit_output(slot, stage, inputs, Result(**self.reply["result"]), seconds=0)

    def _send(self, message):
        print(json.dumps(message), file=self.process.stdin, flush=True)
        self.reply = json.loads(self.process.stdout.readline())


def forecast(file, *overrides, workspace=None):
    """The reasons that `plan` gives for each stage that is not cached."""
    stages = plan(_load(file, overrides, workspace))["stages"]
    return {stage["name"]: stage["reasons"] for stage in stages if not stage["cached"]}


def unchecked_stages(source, overrides=(), seed=0):
    """By name. They need not be able to run."""
    graph = _unchecked(load_experiment(source, overrides))
    return {stage.name: stage for stage in graph.seeded(seed)}


def _load(file, overrides, workspace, refresh=()):
    experiment = load_experiment(file, overrides, None, workspace or file.parent / ".demoflow")
    return _unchecked(experiment, refresh)


def _unchecked(experiment, refresh=()):
    facts = gather_facts(experiment)
    experiment = with_env_defaults(experiment, facts.envs)
    with memoized_lookups():
        return Graph(experiment, facts, build_stages(experiment, facts), set(refresh), ())
