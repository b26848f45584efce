"""`evaluate` and `promote` play the env that a model was scored in, or refuse."""

import contextlib

import pytest
from projects import call

ENV = """
import os
import gymnasium as gym

def number(path):
    return float(open(path).read()) if os.path.exists(path) else 0.0

class Paid(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)

    def __init__(self, tariff):
        self.fixed = number("bonus") + number(tariff)

    def reset(self, *, seed=None, options=None):
        self.pay = self.fixed + number("data/rate") + number("listed")
        return 0, {}

    def step(self, action):
        return 0, self.pay, True, False, {}
"""
EXPERIMENT = """
[env]
id = "paid.py:Paid"
kwargs = { tariff = "TARIFF" }
files = ["listed"]

[expert]
source = "answer.py:act"

[demos]
steps = 10

[evaluation]
episodes = 2
"""
MODEL = "models:/paid-expert/1"


@pytest.fixture(scope="module")
def paid(new_project, tmp_path_factory):
    project = new_project()
    project.tariff = tmp_path_factory.mktemp("elsewhere") / "tariff"
    project.tariff.write_text("1000")
    files = {"paid.py": ENV, "bonus": "1", "data/rate": "10", "listed": "100"}
    files["answer.py"] = "def act(observation):\n    return 0\n"
    files["paid.toml"] = EXPERIMENT.replace("TARIFF", str(project.tariff))
    for name, text in files.items():
        project.write(name, text)
    project.run(experiment="paid.toml")
    return project


@contextlib.contextmanager
def edited(path):
    before = path.read_text()
    path.write_text("7")
    try:
        yield
    finally:
        path.write_text(before)


def test_it_finds_its_files_from_any_folder_and_has_a_copy_of_those_listed(paid, tmp_path):
    arguments = "evaluate", MODEL, "--episodes", 2, "--json", "--workspace", paid.workspace
    with contextlib.chdir(tmp_path):
        assert call(*arguments).json["mean_return"] == 1111
    with edited(paid.folder / "listed"):
        assert paid.call(*arguments).json["mean_return"] == 1111


@pytest.mark.parametrize("name", ["bonus", "data/rate", "tariff"])
def test_a_changed_file_is_refused_by_name(paid, name):
    with edited(paid.tariff if name == "tariff" else paid.folder / name):
        for command in ("evaluate", "promote"):
            outcome = paid.call(command, MODEL)
            assert outcome.status == 2 and f"{name}, which is not as it was" in outcome.stderr
    assert not paid.mlflow.get_registered_model("paid-expert").aliases
