"""The report of experiments with tasks, sentences, encoded images and real trials."""

import html
import re
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Text

from demoflow.artifacts import DatasetWriter
from demoflow.artifacts.datasets.frames import Frames, jpeg
from demoflow.rl_core import Episode

EXAMPLE = Path(__file__).parents[3] / "examples" / "tasks"


def report(project, name):
    outcome = project.call("report", name, "--json")
    assert outcome.status == 0 and "could not be run" not in outcome.stderr
    return html.unescape(re.sub("<[^>]*>", "", Path(outcome.json["path"]).read_text()))


@pytest.mark.slow
def test_the_worst_tasks_come_first_and_their_episodes_are_those_that_were_scored(project):
    for name in ("table.py", "table.toml"):
        project.write(name, (EXAMPLE / name).read_text())
    changes = "demos.episodes=20", "students.bc.updates=150", "evaluation.episodes=20"
    result = project.run(*(f"--set={change}" for change in changes), experiment="table.toml")
    (tasks,) = (score["tasks"] for score in result["scores"] if score["policy"] == "bc")
    worst, page = min(tasks, key=tasks.get), report(project, "table")
    assert f"task bc expert random{worst} {tasks[worst]:.2f} 1.00" in page
    assert f"Overrides: {'; '.join(changes)}" in page
    # The return is that of the episode as it was run again, with its instruction.
    assert re.search("best episode of the task .*, with success 1.00 and return 1.00", page)
    assert f"worst episode of the task {worst}, with success 0.00 and return 0.00" in page
    assert re.search('held-out episode .*, of "(Go to|Reach for) the ', page)


@pytest.mark.slow
def test_a_robots_report_has_its_trials_and_decodes_no_whole_episode(project, monkeypatch):
    camera, generator = Box(0, 255, (32, 32, 3), np.uint8), np.random.default_rng(0)
    with DatasetWriter(
        project.folder / "arm.zarr", Dict(camera=camera, order=Text(9)), Box(-1, 1, (1,))
    ) as writer:
        for order in ["left", "right"] * 6:
            images = generator.integers(256, size=(5, *camera.shape), dtype=np.uint8)
            frames = Frames.of_jpegs(list(map(jpeg, images)), camera.shape)
            seen = {"camera": frames, "order": np.array([order] * 5)}
            writer.add(Episode(seen, generator.uniform(-1, 1, (4, 1)).astype("f"), None))
    project.write("arm.toml", 'demos.source = "arm.zarr"\nstudents.bc.updates = 2\n')
    project.run(experiment="arm.toml")
    counts = "--successes=9", "--episodes=10"
    assert project.call("trials", "add", "models:/arm-bc/1", *counts).status == 0
    assert project.call("promote", "models:/arm-bc/1").status == 0

    monkeypatch.delattr(Frames, "__array__")
    page = report(project, "arm")
    assert "held-out episode" in page and "models:/arm-bc/1 9 10 0.90 0.55 to 1.00" in page
    assert (
        "models:/arm-bc/1 is the champion.\nDecided earlier: Promoted. There was no champion."
        in page
    )
    assert "0.55 to 1.00" in project.call("compare", "arm").stdout
