"""The user's own env, expert, learner and encoder, through the whole flow."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from projects import TINY, computed, finish, score, stage

from demoflow.artifacts import load_policy, open_dataset

EXAMPLES = Path(__file__).parents[3] / "examples" / "own"


@pytest.fixture(scope="module")
def examples(new_project):
    """A project with the examples in a subfolder, so that their paths are relative to the file."""
    project = new_project()
    shutil.copytree(EXAMPLES, project.folder / "own")
    return project


@pytest.fixture(scope="module")
def maze(examples):
    return examples.run(experiment="own/env.toml")


def test_an_own_env_is_learned_and_its_model_plays_in_it(examples, maze):
    assert score(maze, "bc")["success_rate"] >= 0.95
    assert score(maze, "bc")["mean_return"] > score(maze, "random")["mean_return"] + 10
    again = examples.call("evaluate", score(maze, "bc")["model_uri"], "--json")
    assert again.json["returns"] == score(maze, "bc")["returns"]


@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        ("maze.py", "-1.0, out", "-2.0, out", "code changed: maze.py"),
        ("maze.txt", "#.#...#", "#.....#", "maze.txt changed"),
        ("maze.py", "# draw from", "# take from", None),
    ],
)
def test_editing_what_an_env_runs_or_reads_reruns_everything(
    examples, maze, tmp_path, file, old, new, reason
):
    copy = shutil.copytree(EXAMPLES, tmp_path / "moved")
    text = (copy / file).read_text()
    assert old in text
    (copy / file).write_text(text.replace(old, new))
    plan = examples.call("plan", copy / "env.toml", "--json").json
    assert computed(plan) == (computed(maze) if reason else set())
    assert stage(plan, "expert")["reasons"] == ([reason] if reason else [])


def test_a_function_is_an_expert_and_is_held_to_its_target(examples):
    result = examples.run(experiment="own/expert.toml")
    assert score(result, "expert")["mean_return"] == 500
    assert score(result, "bc")["mean_return"] > 400
    outcome = examples.call("run", "own/expert.toml", "--set", "expert.target_return=501")
    assert outcome.status == 1 and "it scores 500.00 over 200 episodes" in outcome.stderr


def test_an_own_learner_and_encoder_load_elsewhere_only_once_trusted(examples, tmp_path):
    result = examples.run(experiment="own/learner.toml")
    for name in ("smoothed", "bc"):
        assert score(result, name)["mean_return"] > 300
        assert stage(result, name)["metrics"]["held_out_loss"] < np.log(2)
        assert (f"learner-{name}", 1) in examples.versions()

    for name in ("smoothed", "bc"):
        shutil.copytree(stage(result, name)["path"], tmp_path / name)
        elsewhere = ("evaluate", tmp_path / name, "--workspace", tmp_path, "--json")
        refused = examples.call(*elsewhere)
        assert refused.status == 2 and "--trust" in refused.stderr
    trusted = finish(examples.start(*elsewhere, "--trust", own_server=True))
    assert trusted.json["returns"] == score(result, "bc")["returns"]
    policy = load_policy(tmp_path / "smoothed", workspace=tmp_path, trust=True)
    assert policy.act(np.float32([[0, 0, 0.1, 1], [0, 0, -0.1, -1]])).tolist() == [1, 0]


def test_sac_with_hindsight_solves_the_reaching_task(examples):
    brief = "--set=demos.steps=200", "--set=students.bc.updates=2"  # only the expert is judged
    result = examples.run(*brief, experiment="own/reach.toml")
    assert (
        score(result, "expert")["success_rate"]
        >= 0.9
        > 0.5
        > score(result, "random")["success_rate"]
    )


def test_a_registered_model_and_its_folder_are_the_same_expert(warm):
    def loading(source):
        text = (warm.folder / "tiny.toml").read_text().partition("[expert]")[0]
        rest = "[demos]\nsteps = 50\n[evaluation]\nepisodes = 4\n"
        return warm.write("loads.toml", f"{text}[expert]\nsource = '{source}'\n{rest}")

    result = warm.run(experiment=loading("models:/tiny-bc/1"))
    assert stage(result, "expert")["digest"] == stage(warm.first, "bc")["digest"]
    assert score(result, "expert")["returns"] == score(warm.first, "bc")["returns"]
    plan = warm.call("plan", loading(stage(warm.first, "bc")["path"]), "--json").json
    assert computed(plan) == set()


MIXED = """\
import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from rules import pay


class Mixed(gym.Env):
    action_space = Box(np.float32([2, -9]), np.float32([3, -1]))

    def __init__(self):
        parts = Tuple([Discrete(3, start=-1), MultiBinary(2), MultiDiscrete([2, 5])])
        self.observation_space = Dict({"a/b": parts, "eye": Box(0, 255, (8, 8, 3), np.uint8)})

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        print("an env may talk")
        assert action in self.action_space
        return self.observation_space.sample(), pay(action), False, False, {}
"""
EVERY_STUDENT = """\
env = { id = "mixed.py:Mixed", max_episode_steps = 5, subprocesses = 1 }
demos = { steps = 40, mix = [{ noise = 0.3 }] }
evaluation = { episodes = 3 }
[expert]
algo = "sac"
max_steps = 64
batch_size = 8
num_envs = 2
hidden = [8]
validation = { episodes = 2, confirm_episodes = 2 }
[students]
bc = { updates = 3, batch_size = 8 }
iql = { updates = 3, batch_size = 8 }
dt = { updates = 3, batch_size = 8, width = 8 }
dagger = { updates = 3, batch_size = 8, rounds = 1, labels_per_round = 5 }
"""


def test_nested_spaces_with_an_image_go_through_every_stage(project):
    project.write("mixed.py", MIXED)
    project.write("rules.py", "def pay(action):\n    return float(action[0])\n")
    project.write("mixed.toml", EVERY_STUDENT)
    result = project.run(experiment="mixed.toml")
    assert len(result["scores"]) == 6
    assert all(10 <= score["mean_return"] <= 15 for score in result["scores"])
    seen = open_dataset(stage(result, "demos")["path"])[0].observations
    assert seen["eye"].shape == (6, 8, 8, 3) and set(seen["a/b"][0]) <= {-1, 0, 1}

    project.write("rules.py", "def pay(action):\n    return float(action[1])\n")
    assert computed(project.call("plan", "mixed.toml", "--json").json) == computed(result)


def test_demoflow_knows_its_own_code_when_it_is_imported_through_a_link(project, tmp_path):
    (tmp_path / "demoflow").symlink_to(EXAMPLES.parents[1])
    project.write("env.toml", TINY.partition("[demos]")[0])
    options = "env.toml", "--json", "--set", "env.subprocesses=1"
    outcome = finish(project.start("run", *options, env={"PYTHONPATH": str(tmp_path)}))
    assert outcome.status == 0, outcome.stderr
    assert not computed(project.call("plan", *options).json)
