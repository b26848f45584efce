"""A report is written whatever the env's renderer does."""

import ctypes.util
import re

import pytest

PLAYED = """
expert = { source = "teacher.py:act", validation.episodes = 1 }
demos = { steps = 5, num_envs = 1 }
evaluation.episodes = 1
[env]
max_episode_steps = 5
"""
ABORTING = """
import os
from gymnasium.envs.classic_control import CartPoleEnv

class Pole(CartPoleEnv):
    def render(self):
        os.abort()
"""


@pytest.fixture
def report(project, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)

    def write(env, action):
        project.write("teacher.py", f"act = lambda observation: {action}")
        project.write("tiny.toml", f'{PLAYED}id = "{env}"')
        project.run()
        outcome = project.call("report", "tiny")
        assert outcome.status == 0, outcome.stderr
        return (project.folder / "tiny-report.html").read_text(), outcome.stderr

    return write


def test_a_renderer_that_kills_its_process_leaves_the_rewards_and_what_to_install(project, report):
    project.write("pole.py", ABORTING)
    page, stderr = report("pole.py:Pole", 0)
    assert re.search(r"return 5(\.0+)? in 5 steps", page)
    assert all("SIGABRT" in text and "libosmesa6" in text for text in (page, stderr))


def test_mujoco_is_drawn_with_no_display_where_a_library_can(report):
    pytest.importorskip("mujoco")
    page, _ = report("InvertedPendulum-v5", [0.0])
    drawn = any(map(ctypes.util.find_library, ("OSMesa", "EGL_mesa")))
    assert ("cannot be drawn" not in page) if drawn else ("libosmesa6" in page)
    assert ('class="film"' in page) == drawn
