"""`data view`: its folder, and its page in a real browser, opened as a file."""

import io
import shlex

import numpy as np
import pytest
from browsing import PATIENCE, chromium
from gymnasium.spaces import Box, Dict, Discrete, Text
from PIL import Image
from projects import call, wait_for
from videos import FPS, video_set, write_video

from demoflow.artifacts import DatasetWriter, open_dataset
from demoflow.rl_core import Episode, Schema

TASKS = ["pick it up", "</script><img src=x onerror=alert(1)> & 拿起", "pick it up"]
JOINTS = ["<b>elbow</b>", "wrist"]


def viewed(path):
    outcome = call("data", "view", path, "--out", path.with_name("page"))
    assert outcome.status == 0, outcome.stderr
    return path.with_name("page") / "index.html"


def brightening(rows, *shape):
    """An image's brightness tells its step."""
    return np.stack([np.full(shape, 10 + 8 * step, np.uint8) for step in range(rows)])


def robot(path, lengths=(20, 30, 25)):
    cameras = {name: Box(0, 255, (48, 64, 3), np.uint8) for name in ("top", "wrist")}
    space, names = Dict(state=Box(-99, 99, (2,)), **cameras), {"state": JOINTS, "action": JOINTS}
    schema = Schema.of(space, Box(-99, 99, (2,)), names=names, rate=10)
    with DatasetWriter(path, schema=schema) as writer:
        for index, steps in enumerate(lengths):
            state = np.arange(steps, dtype=np.float32)[:, None] * np.float32([1, -1])
            images = brightening(steps, 48, 64, 3)
            seen = {"state": state, "top": images, "wrist": 255 - images}
            rewards, task = np.full(steps, index + 1.0), TASKS[index]
            writer.add(Episode(seen, state + 0.5, rewards, task=task, success=index != 1))
    return path


def test_a_page_replaces_an_earlier_one_and_nothing_else(tmp_path):
    index = viewed(robot(tmp_path / "three"))
    assert (viewed(robot(tmp_path / "one", [5])).parent / "episodes" / "0.js").exists()
    assert not (index.parent / "episodes" / "2.js").exists()
    notes = index.parent / "episodes" / "notes.txt"
    notes.write_text("mine")
    for out, message in (index.parent, "already exists"), (tmp_path / "one" / "a", "inside"):
        outcome = call("data", "view", tmp_path / "one", "--out", out)
        assert outcome.status == 2 and message in outcome.stderr
    assert notes.read_text() == "mine"
    assert sorted(file.name for file in tmp_path.iterdir()) == ["one", "page", "three"]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def show(browser):
    """Opens a dataset's page. It must raise no error or dialog, and load only its own files."""
    context, troubles = browser.new_context(offline=True), []
    context.set_default_timeout(PATIENCE)

    def show(path, width=1280):
        index, page = viewed(path), context.new_page()
        page.set_viewport_size({"width": width, "height": 900})
        for event in ("pageerror", "dialog", "console"):
            page.on(event, lambda trouble: troubles.append(trouble))
        own = (index.parent.as_uri(), "data:")
        page.on("request", lambda asked: asked.url.startswith(own) or troubles.append(asked))
        page.goto(index.as_uri())
        page.locator(".frame").first.wait_for()
        return page

    yield show
    context.close()
    assert not troubles


def column(page, name):
    return page.locator(f"#rows td.{name}").all_inner_texts()


def brightness(page):
    """Of each camera, as it is on the screen."""
    page.wait_for_function(
        "() => [...document.querySelectorAll('video')].every(v => !v.seeking && v.readyState > 1)"
    )
    shots = [Image.open(io.BytesIO(video.screenshot())) for video in page.locator("video").all()]
    return [shot.convert("L").getpixel((shot.width // 2, shot.height // 2)) for shot in shots]


def comes_to_show(page, levels):
    """A frame is painted some time after its seek has ended."""
    wait_for(lambda: brightness(page) == pytest.approx(levels, abs=3.5), seconds=10)


@pytest.mark.slow
def test_cameras_and_plots_show_the_same_step(show, tmp_path):
    # Through LeRobot's format, where episodes share a video, and then cut between keyframes.
    for arguments in (
        ("export", robot(tmp_path / "raw"), tmp_path / "lerobot", "--format", "lerobot"),
        ("import", tmp_path / "lerobot", tmp_path / "video"),
        ("edit", tmp_path / "video", tmp_path / "cut", "--trim-start", 3),
    ):
        assert call("data", *arguments).status == 0
    for path, first in (tmp_path / "raw", 0), (tmp_path / "cut", 3):
        page = show(path)
        page.locator("#rows tr").nth(1).click()
        page.wait_for_function("() => document.querySelector('video').src.includes('/1-')")
        for step in (0, 13, 14, 29 - first):
            page.get_by_label("Step").fill(str(step))
            level = 10 + 8 * (first + step)
            comes_to_show(page, [level, 255 - level])
            assert page.locator(".value").first.inner_text() == str(first + step + 0.5)
        page.get_by_label("Step").fill("20")
        page.get_by_role("button", name="Play").click()
        page.get_by_text(f"step {29 - first},").wait_for()
        comes_to_show(page, [242, 13])


@pytest.mark.slow
def test_a_camera_that_is_faster_than_the_steps_shows_each_steps_frame(show, tmp_path):
    video_set(tmp_path / "source", lengths=[9], rate=3 * FPS)
    write_video(tmp_path / "source" / "top.mp4", brightening(27, 64, 64, 3), rate=3 * FPS)
    assert call("data", "import", tmp_path / "source", tmp_path / "fast").status == 0
    page = show(tmp_path / "fast")
    page.get_by_label("Step").fill("5")
    comes_to_show(page, [10 + 8 * 15])


@pytest.mark.slow
def test_episodes_are_sorted_filtered_and_marked_for_a_command_that_runs(
    show, tmp_path, monkeypatch
):
    page = show(robot(tmp_path / "-it's $HOME.zarr"))
    assert column(page, "task") == TASKS
    assert JOINTS[0] in page.locator("#plots").inner_text()
    for order in (["0", "2", "1"], ["1", "2", "0"]):
        page.get_by_role("button", name="length").click()
        assert column(page, "episode") == order
    for text, found in ("PICK", ["2", "0"]), ("pick length > 20", ["2"]), ("拿", ["1"]):
        page.get_by_label("Filter").fill(text)
        assert column(page, "episode") == found
    page.get_by_label("Filter").fill("")
    page.get_by_label("Drop episode 2").check()
    page.get_by_label("Show").select_option("failed")
    page.get_by_role("button", name="Mark these").click()
    page.reload()
    program, *arguments = shlex.split(page.locator("#command").inner_text())
    monkeypatch.chdir(tmp_path)
    assert program == "demoflow" and call(*arguments).status == 0
    assert open_dataset("it's $HOME-clean").lengths.tolist() == [20]


@pytest.mark.slow
def test_a_thousand_episodes_of_a_table_fit_a_phone(show, tmp_path):
    space = Dict(temperature=Box(0, 2000, (1,)), mode=Discrete(2), note=Text(40))
    schema = Schema.of(space, Discrete(2), categories={"mode": ["warm", "hold"]}, rate=1 / 60)
    with DatasetWriter(tmp_path / "log", schema=schema) as writer:
        for index in range(1000):
            seen = {"temperature": np.full((2, 1), index, np.float32), "mode": np.array([0, 1])}
            seen["note"] = np.array(["go", "<i>stop</i>"])
            task = "unbroken" * 20
            writer.add(Episode(seen, np.array([1, 0]), np.ones(2), task=task, success=True))
    page = show(tmp_path / "log", width=360)
    assert 0 < page.locator("#rows tr").count() < 1000
    page.get_by_label("Filter").fill("episode>=999")
    page.locator("#rows tr").click()
    page.locator(".value", has_text="999").wait_for()
    page.get_by_role("button", name="Play").click()
    page.get_by_text("step 1, 60.00 s").wait_for()
    assert page.locator(".value").all_inner_texts() == ["0", "hold", "<i>stop</i>", "999", "1"]
    overflows = "e => e.scrollWidth > e.clientWidth"
    assert not any(page.locator(name).evaluate(overflows) for name in ("html", "#scroll"))


@pytest.mark.slow
def test_stacked_frames_channels_first_and_depth_are_shown(show, tmp_path):
    space = Dict(
        depth=Box(0, 9000, (4, 20, 20, 1), np.uint16),
        grey=Box(0, 255, (4, 21, 21), np.uint8),
        planar=Box(0, 255, (4, 3, 20, 20), np.uint8),
    )
    schema = Schema.of(space, Discrete(6), kinds={"depth": "depth"})
    stacks = (np.arange(12)[:, None] + np.arange(-3, 1)).clip(0)
    seen = {
        "depth": brightening(12, 20, 20, 1)[stacks].astype(np.uint16) * 50,
        "grey": brightening(12, 21, 21)[stacks],
        "planar": brightening(12, 3, 20, 20)[stacks],
    }
    with DatasetWriter(tmp_path / "atari", schema=schema, frame_stack=4) as writer:
        writer.add(Episode(seen, np.zeros(11, int), np.zeros(11), "terminated"))
    page = show(tmp_path / "atari")
    page.get_by_label("Step").fill("5")
    comes_to_show(page, [127, 50, 50])
