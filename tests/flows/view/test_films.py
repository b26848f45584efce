"""`evaluate --video` and `--record`."""

import json
import re

import av
import numpy as np
import pytest
from projects import score

from demoflow.artifacts import open_dataset

LAMP = """
import os
import gymnasium as gym
import numpy as np

class Lamp(gym.Env):
    '''It brightens for a number of steps that no seed fixes. Even seeds succeed.'''
    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}
    observation_space, action_space = gym.spaces.Box(-9, 9, (4,)), gym.spaces.Discrete(2)

    def __init__(self, render_mode=None, aborts=False):
        self.aborts = aborts

    def reset(self, seed=None, options=None):
        self.steps, self.length, self.wins = 0, 3 + os.urandom(1)[0] % 5, seed % 2 == 0
        return np.zeros(4, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(4, np.float32), 1, self.steps == self.length, False, {"success": self.wins}

    def render(self):
        if self.aborts:
            os.abort()
        return np.full((31, 41, 3), 30 * self.steps, np.uint8)
"""


def frames_in(file):
    with av.open(file) as video:
        return [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]


@pytest.fixture
def evaluate(finished, tmp_path, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    (tmp_path / "lamp.py").write_text(LAMP)
    return lambda *options: finished.call("evaluate", "models:/tiny-bc/1", "--json", *options)


def test_the_scored_episodes_are_kept_and_replay(finished, evaluate, tmp_path):
    options = "--episodes", 4, "--record", tmp_path / "kept", "--video", tmp_path / "films"
    returns = evaluate(*options).json["returns"]
    dataset = open_dataset(tmp_path / "kept")
    assert returns == dataset.returns().tolist() == score(finished.first, "bc")["returns"]
    assert {episode.source for episode in dataset} == {"models:/tiny-bc/1"}
    replayed = finished.call("data", "verify", tmp_path / "kept", "--env", "CartPole-v1")
    assert "4 of 4 episodes replay" in replayed.stdout
    frames = frames_in(tmp_path / "films" / "episode-003.mp4")
    assert len(frames) == returns[3] + 1 and (frames[0] != frames[-1]).any()
    again = evaluate(*options)
    assert again.status == 2 and "already exists" in again.stderr


def test_each_film_is_of_its_own_episode_and_failures_come_first(evaluate, tmp_path):
    films = tmp_path / "films"
    result = evaluate("--env", tmp_path / "lamp.py:Lamp", "--episodes", 3, "--video", films).json
    names = ["success-000.mp4", "failure-001.mp4", "success-002.mp4"]
    for name, length in zip(names, result["returns"], strict=True):
        levels = [frame.mean() for frame in frames_in(films / name)]
        assert levels == pytest.approx(30 * np.arange(length + 1), abs=4)
    listed = re.search(r'application/json">(.*)</script>', (films / "index.html").read_text())
    assert json.loads(listed[1])["order"] == "success"


def test_a_renderer_that_aborts_is_named_and_leaves_nothing(evaluate, tmp_path):
    lamp = "--env", tmp_path / "lamp.py:Lamp", "--env-kwarg", "aborts=true"
    outcome = evaluate(*lamp, "--video", tmp_path / "films", "--record", tmp_path / "kept")
    assert outcome.status == 2 and "SIGABRT" in outcome.stderr
    assert {file.name for file in tmp_path.iterdir()} <= {"lamp.py", "__pycache__"}
