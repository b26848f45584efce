"""The manual's code blocks, the inputs that they name, and small budgets to run them at."""

import hashlib
import re
import shlex
import shutil
import textwrap
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pandas as pd
import zarr
from foreign_files import d4rl, diffusion_policy, dqn_replay
from gymnasium.spaces import Box, Dict

from demoflow.artifacts import DatasetWriter
from demoflow.rl_core import Episode

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PUSHT = "pusht_cchi_v7_replay.zarr"


class Block(NamedTuple):
    language: str
    text: str

    @property
    def commands(self):
        """In a console block, the lines with no prompt are output."""
        lines = self.text.replace("\\\n", " ").splitlines()
        if self.language == "console":
            lines = [line.partition("$ ")[2] for line in lines if re.match(r"\w*\$ ", line)]
        return [words for line in lines if (words := shlex.split(line, comments=True))]

    @property
    def error(self):
        """That of its last command, if the page shows one."""
        found = re.search(r"^Error: .*", self.text, re.MULTILINE | re.DOTALL)
        return found and " ".join(found[0].split())


def blocks_of(page):
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [Block(language, textwrap.dedent(text)) for language, text in found]


def at_small_budgets(settings):
    """An experiment file's settings, with little to train, play and reach."""

    def cap(table, **limits):
        table.update({key: min(table[key], most) for key, most in limits.items() if key in table})

    demos = settings.setdefault("demos", {})
    if "env" in settings:
        settings["env"]["max_episode_steps"] = 20
        cap(settings["env"], subprocesses=0)
        settings.setdefault("evaluation", {})["episodes"] = 2
    elif "reward_key" in demos.get("options", {}):
        settings.setdefault("estimate", {}).update(members=3, updates=2)
    if "source" not in demos:
        demos.update({"episodes": 3} if "episodes" in demos else {"steps": 100}, num_envs=2)
        settings.setdefault("expert", {})
        if settings["expert"].get("source") == "scripted":  # which cannot finish in so few steps
            demos.pop("successful", None)
        if "BabyAI" in settings.get("env", {}).get("id", ""):  # enough to show every word
            demos.update(episodes=100, num_envs=20, processes=1)
    if "tasks" in settings:
        settings["tasks"] = dict(list(settings["tasks"].items())[:2])
    loads = any("source" in task.get("expert", {}) for task in settings.get("tasks", {}).values())
    if (expert := settings.get("expert")) is not None and not loads:
        for key in ("target_return", "target_score", "starts", "start_steps", "subprocesses"):
            expert.pop(key, None)
        expert["validation"] = {"episodes": 2}
        if "source" not in expert:
            expert.update(max_steps=128, num_envs=4, batch_size=16)
            expert.update({} if "episodes_per_round" in expert else {"steps_per_round": 64})
            cap(expert, warmup_steps=32, episodes_per_round=2, updates_per_round=2)
    for student in settings.get("students", {}).values():
        student.update(updates=4, batch_size=4)
        cap(student, warmup_updates=1, rounds=2, max_steps=40)
        cap(student.get("validation", {}), episodes=2, max_episode_steps=5)
        if "max_steps" in student:
            student["validation"] = {"episodes": 10}
    return settings | {"jobs": 1}


def numbers(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def images(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def pendulum_rollouts(project, name):
    d4rl(project.folder / name, [5] * 4, observations=numbers(20, 3), actions=numbers(20, 1))


def pusht(project, name):
    state = (2 + numbers(60, 5)) * np.float32([100, 100, 100, 100, 1])  # the last is an angle
    diffusion_policy(project.folder / name, [20] * 3, state=state, action=state[:, :2] + 1)
    # Apart, as that helper's small chunks would make thousands of files.
    zarr.open_group(project.folder / name).create_array("data/img", data=images(60, 96, 96, 3))


def pusht_at_a_url(project, server):
    """Gives the URL's checksum."""
    pusht(project, f"served/pusht/{PUSHT}")
    archive = shutil.make_archive(project.folder / "pusht", "zip", project.folder / "served")
    server.objects["pusht.zip"] = Path(archive).read_bytes()
    return hashlib.sha256(server.objects["pusht.zip"]).hexdigest()


def lerobot_dataset(project, name):
    space = Dict(state=Box(-1, 1, (2,)), top=Box(0, 255, (32, 32, 3), np.uint8))
    with DatasetWriter(project.folder / "robot.zarr", space, Box(-1, 1, (2,))) as writer:
        for scale in (0.25, 0.5, 1):
            seen = {"state": numbers(21, 2), "top": images(21, 32, 32, 3)}
            writer.add(Episode(seen, scale * numbers(20, 2), None, "truncated"))
    outcome = project.call("data", "export", "robot.zarr", name, "--format=lerobot", "--fps=10")
    assert outcome.status == 0, outcome.stderr


def plant_log(project, name):
    table = pd.DataFrame(numbers(40, 4), columns=["temp_in", "temp_out", "heater", "reward"])
    rows = table.index
    table = table.assign(unit=rows % 2, time=rows // 2, mode=np.where(rows % 3, "warm", "hold"))
    table.to_csv(project.folder / name, index=False)


def recorded_demos(project, name):
    env = gym.make("CartPole-v1")
    with DatasetWriter(project.folder / name, env.observation_space, env.action_space) as writer:
        for steps, ending in ((500, "truncated"), (20, "terminated")):
            seen, actions = 0.1 * numbers(steps + 1, 4), np.arange(steps) % 2
            writer.add(Episode(seen, actions, np.ones(steps), ending))


def models_of(experiment, *options):
    def make(project, name):
        if not any(model.startswith(f"{experiment}-") for model, _ in project.versions()):
            project.run(f"--set=name={experiment}", *options, experiment="cartpole")

    return make


# What a page takes to be there already, by a pattern of the text that names it.
INPUTS = {
    r"\b\w*rollouts\.npz": pendulum_rollouts,
    r"Pong/1/replay_logs": lambda p, name: dqn_replay(p.folder / name, [40, 20, 9], 80, [70], 84),
    rf"(?<!path=pusht/)(PATH/|pusht/|(?<= )){PUSHT}": pusht,
    r"my-lerobot-dataset": lerobot_dataset,
    r"(?<=import )log\.csv": plant_log,
    r"(?<=\")(kept/)?demos\.zarr": recorded_demos,
    r"models:/cartpole-": models_of("cartpole"),
    r"models:/pong-": models_of("pong", "--set=students={}"),
    r"(?<=\")table\.py": lambda p, name: shutil.copy(ROOT / "examples/tasks" / name, p.folder),
    r"nightly\.toml": lambda p, name: shutil.copy(p.folder / "tiny.toml", p.folder / name),
}


def make_inputs(project, text):
    for pattern, make in INPUTS.items():
        if (found := re.search(pattern, text)) and not (project.folder / found[0]).exists():
            make(project, found[0])
