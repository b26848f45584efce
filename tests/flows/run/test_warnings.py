"""What a run says again from the cache, and what it does not."""

import contextlib

from foreign_files import diffusion_policy
from projects import call, computed

ENV = """
import subprocess
from gymnasium.envs.classic_control import CartPoleEnv

class Pole(CartPoleEnv):
    def __init__(self):
        subprocess.run(["true"])
        super().__init__()
"""
TEACHER = """
from demoflow.rl_core.base.monitor import warn

def act(observation):
    warn("It guesses.")
    warn("It waits.", repeat=False)
    return 0
"""
PLAYED = """
env = { id = "CartPole-v1", max_episode_steps = 5 }
expert = { source = "teacher.py:act", validation.episodes = 2 }
demos = { steps = 5, num_envs = 1 }
evaluation.episodes = 2
"""


def test_an_imports_guess_is_printed_by_the_flow_the_receipt_and_plan(project, monkeypatch):
    diffusion_policy(project.folder / "push.zarr", [4] * 5)
    project.write("tiny.toml", '[demos]\nsource = "push.zarr"\n')
    guess = "demos: The observation space is not recorded"
    for options in ((), ("--json",)):  # with a server and `--json`, no receipt is used
        assert project.call("run", "tiny.toml", *options).stderr.count(guess) == 1
    monkeypatch.delattr("demoflow.flows.servers.prefect_api.TemporaryServer")
    with contextlib.chdir(project.folder):
        receipt, plan = call("run", "tiny.toml"), call("plan", "tiny.toml")
    assert "demos: cached" in receipt.stderr and receipt.stderr.count(guess) == 1
    assert guess.removeprefix("demos: ") in plan.stdout + plan.stderr


def test_a_notice_about_one_computation_is_not_repeated(project):
    project.write("teacher.py", TEACHER)
    project.write("tiny.toml", PLAYED)
    first, second = (project.call("run", "tiny.toml", "--json").stderr for _ in range(2))
    assert (first.count("It guesses."), first.count("It waits.")) == (1, 1)
    assert (second.count("It guesses."), second.count("It waits.")) == (1, 0)


def test_a_stage_that_runs_a_program_is_computed_once_in_each_run(project):
    project.write("teacher.py", "act = lambda observation: 0")
    project.write("pole.py", ENV)
    project.write("tiny.toml", PLAYED.replace("CartPole-v1", "pole.py:Pole"))
    for _ in range(2):
        outcome = project.call("run", "tiny.toml", "--seeds", "0,1", "--json")
        experts = [stage for stage in outcome.json["stages"] if stage["name"] == "expert"]
        assert [stage["cached"] for stage in experts] == [False, True]
        assert outcome.stderr.count("Your code runs true") == 1
    assert computed(project.run("--set", "assume_unchanged=true")) == set()
