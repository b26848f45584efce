"""Random sequences of edits, runs, kills, refreshes and `gc` on one workspace.

The model is simple: a project's results follow from its present state alone, so every run must give
what that state gives in an empty workspace. A state that has run stays cached until a `gc`, and
the latest stays cached through that.
"""

import os
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

from bare_runs import Killed, forecast

from demoflow.artifacts.garbage import free, survey
from demoflow.artifacts.store.workspace import Workspace
from demoflow.rl_core import StageError

# Each thing that can be edited has its own digit of the reward, so no two edits cancel out.
ENV = """\
import functools, os, pathlib, runpy
import gymnasium as gym
import numpy as np
from imported import IMPORTED
from outer_library import INNER

HERE = pathlib.Path(__file__).parent
BY_PATH = runpy.run_path(str(HERE / "by_path.py"))["VALUE"]
kept = functools.cache(lambda: int((HERE.parent / "outside.txt").read_text()))


class Digits(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, layout, levels):
        self.layout, self.levels = layout, levels

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {{}}

    def step(self, action):
        read = [int(pathlib.Path(name).read_text()) for name in (self.layout, "unlisted.txt")]
        found = [len(list(pathlib.Path(self.levels).iterdir())), os.path.exists("flag")]
        digits = [{code}, IMPORTED, BY_PATH, INNER, kept(), int(os.environ["DIGIT"]), *read, *found]
        reward = sum(digit * 4**place for place, digit in enumerate([int(action), *digits]))
        return np.float32([0]), float(reward), True, False, {{}}
# {comment}
"""
TEACHER = """\
FLIP = int(open({file!r}).read())

def act(seen):
    return int(seen[0] > {threshold}) ^ FLIP
"""
EXPERIMENT = """\
checkpoint_seconds = 0
demos = {{ steps = {steps}, num_envs = 3 }}
students.bc = {{ updates = 2, batch_size = 4, hidden = [2], lr = {lr} }}
evaluation = {{ episodes = 2 }}
[env]
id = "digits.py:Digits"
kwargs = {{ layout = "{layout}/map.txt", levels = "levels" }}
files = ["easy/map.txt", "hard/map.txt"]
allow_dependence = true  # which spares each stage a check of the env
[expert]
{expert}
validation = {{ episodes = 1, confirm_episodes = 1 }}
"""
EXPERTS = (
    'algo = "load"\nsource = "teacher.py:act"',
    'algo = "ppo"\nmax_steps = 8\nnum_envs = 2\nsteps_per_round = 4\nbatch_size = 4\nepochs = 1',
)
# Each is 0 or 1.
SWITCHES = (
    *("code", "comment", "imported", "by_path", "library", "outside", "variable", "map"),
    *("layout", "unlisted", "level", "flag", "teacher", "teachers_file", "expert", "steps", "lr"),
)
ACTIONS = {"run": 5, "kill": 3, "edit and kill": 3, "edit while running": 1, "refresh": 1, "gc": 2}


class Model:
    def __init__(self, runner, folder):
        self.runner, self.root, self.folder = runner, folder, folder / "project"
        self.file, self.workspace = self.folder / "trial.toml", Workspace(folder / "workspace")
        self.expected = {}  # by state
        self.counts = Counter()

    def play(self, seed, steps=5):
        """One sequence, from an empty workspace. Raises AssertionError at a wrong result."""
        self.random, self.history, self.cached = random.Random(seed), [f"seed {seed}"], set()
        # A sequence keeps to a few switches, so that it comes back to states that it has been in.
        self.latest = set()
        self.state, self.switches = set(), self.random.sample(SWITCHES, 2)
        if self.random.random() < 0.25:
            self.state.add("expert")
        shutil.rmtree(self.workspace.root, ignore_errors=True)
        with mock.patch.dict(os.environ):
            self.write()
            for action in self.random.choices(list(ACTIONS), list(ACTIONS.values()), k=steps):
                self.history.append(action)
                getattr(self, action.replace(" ", "_"))()
                if self.random.random() < 0.6:
                    self.edit()
            self.run()

    def write(self):
        on = {name: int(name in self.state) for name in SWITCHES}
        teachers_file = self.root / "teachers.txt"
        files = {
            "trial.toml": EXPERIMENT.format(
                steps=9 + 3 * on["steps"],
                lr=0.1 + on["lr"],
                layout=("easy", "hard")[on["layout"]],
                expert=EXPERTS[on["expert"]],
            ),
            "digits.py": ENV.format(code=on["code"], comment=on["comment"]),
            "imported.py": f"IMPORTED = {on['imported']}",
            "by_path.py": f"VALUE = {on['by_path']}",
            "teacher.py": TEACHER.format(file=str(teachers_file), threshold=0.5 - on["teacher"]),
            teachers_file: on["teachers_file"],
            "../outside.txt": on["outside"],
            "easy/map.txt": on["map"],
            "hard/map.txt": 2 + on["map"],
            "unlisted.txt": on["unlisted"],
            "levels/first": "",
            "levels/second": "" if on["level"] else None,
            "flag": "" if on["flag"] else None,
            self.runner.site / "outer_library.py": "from inner_library import INNER",
            # Of another length, as Python's own bytecode would miss an edit within a second.
            self.runner.site / "inner_library.py": ("INNER = 0", "INNER = +1")[on["library"]],
        }
        for name, text in files.items():
            (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            if text is None:
                path.unlink(missing_ok=True)
            elif not path.exists() or path.read_text() != str(text):
                path.write_text(str(text))
        os.environ["DIGIT"] = str(on["variable"])

    def edit(self, running=False):
        # A command keeps the variables that it started with.
        switches = [name for name in self.switches if not (running and name == "variable")]
        self.state ^= {switch := self.random.choice(switches)}
        self.history.append(f"edit {switch}")
        self.counts["edits"] += 1
        self.write()

    def run(self, refresh=(), at_checkpoint=None):
        state, home = frozenset(self.state - {"comment"}), self.workspace.root
        if state not in self.expected:
            with tempfile.TemporaryDirectory() as empty:
                self.expected[state] = _results(self.runner.run(self.file, workspace=Path(empty)))
        self.latest = set()
        planned = set(forecast(self.file, workspace=home))
        outputs = self.runner.run(
            self.file, workspace=home, refresh=refresh, at_checkpoint=at_checkpoint
        )
        computed = self.runner.computed - set(refresh)
        if self.state - {"comment"} != state:
            return  # edited as it ran, so it is of no one state. The runs after it are checked.
        assert _results(outputs) == self.expected[state], self.wrong("a wrong result")
        assert computed <= planned, self.wrong("a stage ran that `plan` called cached")
        assert not (computed and state in self.cached), self.wrong("a needless rerun")
        self.cached.add(state)
        self.latest = {state}
        self.counts.update(runs=1, computed=len(computed), cached=len(outputs) - len(computed))
        self.counts["resumed"] += sum("resumed_from" in outputs[name].metrics for name in computed)
        self.counts["checkpoints refused"] += len(self.runner.restarted)

    def refresh(self):
        self.counts["refreshes"] += 1
        self.run(refresh=[self.random.choice(["expert", "demos", "bc", "evaluate:bc"])])

    def kill(self):
        self._disturb(kill_at=self.random.randint(1, 5))

    def edit_and_kill(self):
        edit_at = self.random.randint(1, 3)
        self._disturb(edit_at=edit_at, kill_at=edit_at + 1)

    def edit_while_running(self):
        self._disturb(edit_at=self.random.randint(1, 4))

    def gc(self):
        days = self.random.choice([0, 7])
        self.workspace.create()
        unneeded = [item for item in survey(self.workspace, days) if not item.kept_for]
        self.counts["folders freed"] += len(free(self.workspace, unneeded, days))
        self.cached &= self.latest

    def _disturb(self, edit_at=None, kill_at=None):
        """At these checkpoints of a run, counted from its start."""
        checkpoints, before = [], set(self.state)

        def at_checkpoint(stage):
            checkpoints.append(stage.name)
            if len(checkpoints) == edit_at:
                self.edit(running=True)
            return len(checkpoints) == kill_at

        try:
            self.run(at_checkpoint=at_checkpoint)
        except Killed:
            self.counts["kills"] += 1
        except StageError as error:
            assert self.state != before and "changed while it ran" in str(error), self.wrong(error)
            self.counts["results refused"] += 1

    def wrong(self, what):
        return f"{what}, after: {', '.join(self.history)}"


def _results(outputs):
    return {name: output.ref.digest for name, output in outputs.items()}
