"""What LeRobot's numbers mean, through `data import` and `data export`.

What an export must hold was learned from LeRobot's own tools, by benchmarks/lerobot_check.py.
"""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from foreign_files import d4rl, imported, refused
from gymnasium.spaces import Box, Dict
from PIL import Image
from projects import call

from demoflow.artifacts import DatasetWriter, open_dataset
from demoflow.artifacts.store.files import seal
from demoflow.rl_core import Episode

JOINTS = ("pan", "lift", "grip")
STATE, DEPTH = "observation.state", "observation.images.depth"


def lerobot(path, names=JOINTS, tasks=("open", "close"), features=None, columns=None, **info):
    """A v2.1 set with an episode of 3 steps for each task. The first one succeeds."""
    (path / "data/chunk-000").mkdir(parents=True)
    (path / "meta").mkdir()
    for e in range(len(tasks)):
        rows = {"episode_index": [e] * 3, "task_index": [5 + e] * 3, "frame_index": range(3)}
        rows |= {key: [[0.5 + t, 10.5, 20.5 + e] for t in range(3)] for key in (STATE, "action")}
        rows |= {"next.success": [False, e == 0, False], "intervention": [False, False, True]}
        pq.write_table(pa.table(rows | (columns or {})), path / f"data/chunk-000/{e}.parquet")
    lines = (json.dumps({"task_index": 5 + e, "task": task}) for e, task in enumerate(tasks))
    (path / "meta/tasks.jsonl").write_text("\n".join(lines))
    named = {key: {"dtype": "float32", "names": names} for key in (STATE, "action")}
    about = {"codebase_version": "v2.1", "fps": 30, "robot_type": "so101", "video_path": "0.mp4"}
    about |= {"total_episodes": len(tasks), "total_frames": 3 * len(tasks)}
    about["features"] = named | (features or {})
    (path / "meta/info.json").write_text(json.dumps(about | info))
    return path


def export(dataset, *flags):
    path = dataset.path.with_suffix(".out")
    return path, call("data", "export", dataset.path, path, "--format=lerobot", *flags)


def round_trip(dataset, *flags):
    path, outcome = export(dataset, *flags)
    assert outcome.status == 0, outcome.stderr
    return json.loads((path / "meta/info.json").read_text()), imported(path)


def test_one_list_of_names_cuts_sets_to_their_common_joints(tmp_path):
    sources = [lerobot(tmp_path / "a"), lerobot(tmp_path / "b", ("lift", "roll", "pan"))]
    keys = f"--observation-keys={STATE}[pan|lift]", "--action-key=action[pan|lift]"
    merged = imported(sources, *keys)
    assert merged.schema.actions[0].names == ("pan", "lift")
    for episode, row in ((merged[0], [0.5, 10.5]), (merged[2], [20.5, 0.5])):
        assert episode.observations[0].tolist() == episode.actions[0].tolist() == row


@pytest.mark.parametrize(
    ("given", "names"),
    [
        ([JOINTS], JOINTS),
        ({"motors": JOINTS}, JOINTS),
        ({"grip": 2, "pan": 0, "lift": 1}, JOINTS),
        ({"left": ["x", "y"], "right": ["x"]}, ("left.x", "left.y", "right.x")),
        (["x", "y", "X"], ("x", "y", "X#2")),
        (["state"], None),
        (["x", "y"], None),
        (None, None),
    ],
)
def test_names_come_in_many_forms(tmp_path, given, names):
    dataset = imported(lerobot(tmp_path / "a", given))
    assert dataset.schema.actions[0].names == dataset.schema.observations[0].names == names
    assert ("3 numbers and 2 names" in dataset.stderr) == (given == ["x", "y"])


def test_sets_are_merged_by_name_and_keep_their_sentences(tmp_path):
    one, other = lerobot(tmp_path / "a"), lerobot(tmp_path / "b", JOINTS[::-1], ["wipe", "open"])
    dataset = imported([one, other], "--observation-keys", f"{STATE},task_index")
    assert dataset.tasks == ["open", "close", "wipe", "open"]
    assert dataset[2].actions[0].tolist() == [20.5, 10.5, 0.5]
    sentences = dataset.schema.observations[1].categories
    assert [sentences[e.observations["task_index"][0]] for e in dataset] == dataset.tasks
    assert round_trip(dataset)[1].tasks == dataset.tasks
    for index, change in enumerate([{"fps": 50}, {"robot_type": "koch"}]):
        message = refused([one, lerobot(tmp_path / str(index), **change)], status=2)
        assert str(*change.values()) in message


def test_an_episodes_entry_gives_the_task_that_its_rows_lack_and_is_doubted_if_it_differs(tmp_path):
    source = lerobot(tmp_path / "a", tasks=("open", "close", "wipe"))
    lines = (source / "meta/tasks.jsonl").read_text().splitlines()
    (source / "meta/tasks.jsonl").write_text("\n".join(lines[:2]))
    listed = [["Open", "valid"], ["open"], ["wipe"]]
    entries = (json.dumps({"episode_index": e, "tasks": tasks}) for e, tasks in enumerate(listed))
    (source / "meta/episodes.jsonl").write_text("\n".join(entries))
    dataset = imported(source)
    assert dataset.tasks == ["open", "close", "wipe"]
    assert "in episode 1, meta/episodes names another task" in dataset.stderr


def test_a_task_that_changes_within_an_episode_is_kept(tmp_path):
    source = lerobot(tmp_path / "a", columns={"task_index": [6, 6, 5]})
    assert imported(source).tasks == ["close; open"] * 2
    path, _ = export(imported(source, "--observation-keys", f"{STATE},task_index"))
    assert pq.read_table(path / "data")["task_index"].to_pylist() == [0, 0, 1] * 2


def test_a_round_trip_keeps_all_and_has_what_lerobots_tools_read(tmp_path):
    keypoints = {"observation.keypoints": [[[0.5, t], [2, 3]] for t in range(3)]}
    dataset = imported(lerobot(tmp_path / "a", columns=keypoints, fps=12.5))
    info, back = round_trip(dataset)
    assert (back.digest, back.successes) == (dataset.digest, [True, False])
    assert (info["fps"], info["robot_type"]) == (12.5, "so101")
    assert info["features"]["action"]["names"] == list(JOINTS)  # replay takes a flat list
    # Merging with the original needs the same features.
    indices = {"timestamp", "frame_index", "episode_index", "index", "task_index"}
    own = {"action", STATE, "observation.keypoints", "next.success", "intervention"}
    assert set(info["features"]) == own | indices
    # Deleting and splitting compute the statistics anew from each episode's.
    _, second = pq.read_table(dataset.path.with_suffix(".out") / "meta/episodes").to_pylist()
    for key in info["features"]:
        assert second[f"stats/{key}/count"] == [3]
        for name in ("min", "max", "mean", "std", "q01", "q10", "q50", "q90", "q99"):
            assert len(second[f"stats/{key}/{name}"]) == info["features"][key]["shape"][-1]
    assert (second["stats/action/mean"], second["tasks"]) == ([1.5, 10.5, 21.5], ["close"])


def test_an_export_neither_invents_a_frame_rate_nor_changes_one(tmp_path):
    assert "Give --fps" in export(imported(d4rl(tmp_path / "a")))[1].stderr
    twice = imported(imported(lerobot(tmp_path / "b")).path)
    assert "recorded at 30 fps, not 10" in export(twice, "--fps=10")[1].stderr
    assert round_trip(twice, "--fps=30")[0]["fps"] == 30


@pytest.mark.parametrize("rates", [(10, 10), (10, 30)])
def test_a_dataset_as_earlier_releases_stored_it_exports_what_it_recorded(tmp_path, rates):
    source = {"format": "lerobot", "episodes": 1, "robot_type": "koch"}
    sources = [source | {"fps": fps, "tasks": {"0": f"job {i}"}} for i, fps in enumerate(rates)]
    depth = np.full((2, 8, 8), 4000, np.uint16)
    spaces = Dict({DEPTH: Box(0, 65535, (8, 8), np.uint16)}), Box(-1, 1, (1,))
    with DatasetWriter(tmp_path / "a", *spaces, provenance={"sources": sources}) as writer:
        for _ in sources:
            extras = {"task_index": np.zeros(2, int)}
            writer.add(Episode({DEPTH: depth}, np.full((2, 1), 0.5), None, extras=extras))
    root = json.loads((file := tmp_path / "a/zarr.json").read_text())
    new = ("schema", "annotations", "checksum")
    old = {key: value for key, value in root["attributes"].items() if key not in new}
    file.write_text(json.dumps(root | {"attributes": seal(old)}))
    if rates[0] != rates[1]:
        assert "at 10 and 30 fps" in export(open_dataset(tmp_path / "a"), "--fps=10")[1].stderr
        return
    _, back = round_trip(open_dataset(tmp_path / "a"))
    assert (back.schema.rate, back.schema.robot, back.tasks) == (10, "koch", ["job 0", "job 1"])
    assert np.array_equal(back[0].observations[DEPTH], depth[..., None])


@pytest.mark.parametrize("lossless", [False, True])
def test_our_own_dataset_exports_and_nothing_is_made_up(tmp_path, lossless):
    pytest.importorskip("av")
    observed = Dict(pixels=Box(0, 255, (3, 16, 16), np.uint8), x=Box(-9, 9, (2,)), y=Box(-9, 9))
    with DatasetWriter(tmp_path / "ours", observed, Box(-1, 1, (1,))) as writer:
        for steps, success in ((3, True), (2, None)):
            pixels = np.zeros((steps + 1, 3, 16, 16), np.uint8)
            pixels[:, 0] = 50 * np.arange(steps + 1)[:, None, None]
            seen = {"pixels": pixels, "x": np.full((steps + 1, 2), steps)}
            seen["y"] = np.ones((steps + 1, 1))
            actions = np.linspace(-1, 1, steps)[:, None]
            writer.add(Episode(seen, actions, np.ones(steps), success=success))
    flags = ["--lossless"] if lossless else []
    _, back = round_trip(open_dataset(tmp_path / "ours"), "--fps", 25, *flags)
    assert back.returns().tolist() == [3, 2] and back[0].actions.ravel().tolist() == [-1, 0, 1]
    assert (back.tasks, back.successes, back.schema.rate) == ([None] * 2, [True, None], 25)
    assert back[1].observations[STATE].tolist() == [[2, 2, 1]] * 2
    assert back.schema.observations[1].names == ("x.0", "x.1", "y.0")
    colours = back[0].observations["observation.images.pixels"].mean((1, 2))
    assert np.abs(colours - [[0, 0, 0], [50, 0, 0], [100, 0, 0]]).max() <= (0 if lossless else 5)
    statistics = json.loads((tmp_path / "ours.out/meta/stats.json").read_text())
    assert statistics[STATE]["mean"] == pytest.approx([2.6, 2.6, 1])
    assert np.shape(statistics["observation.images.pixels"]["mean"]) == (3, 1, 1)


def assert_depth_survives(source, expected, unit):
    dataset = imported(source)
    info, back = round_trip(dataset)
    for each in (dataset, back):
        part, depth = each.schema.observations[0], each[0].observations[DEPTH]
        assert (part.kind, part.unit, depth.dtype) == ("depth", unit, expected.dtype)
        assert np.array_equal(depth, expected[..., None])
    assert info["features"][DEPTH]["info"].get("depth_unit") == unit


@pytest.mark.parametrize(
    ("form", "dtype", "unit"), [("PNG", "u2", None), ("TIFF", "u2", "mm"), ("TIFF", "f4", "m")]
)
def test_depth_images_stay_depth(tmp_path, form, dtype, unit):
    depth = np.random.default_rng(0).integers(0, 256 if unit == "m" else 65536, (3, 32, 40))
    images = []
    for frame in depth.astype(dtype):
        Image.fromarray(frame).save(file := io.BytesIO(), form)
        images.append({"bytes": file.getvalue(), "path": ""})
    feature = {"dtype": "image", "info": unit and {"is_depth_map": True, "depth_unit": unit}}
    source = lerobot(tmp_path / "a", features={DEPTH: feature}, columns={DEPTH: images})
    assert_depth_survives(source, depth.astype(dtype), unit)


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        # 3.51 * (13.5 / 3.51) ** (code / 4095) - 3.5 metres
        ({}, np.uint16([10, 1999, 10000])),
        (
            {"video.use_log": False, "video.depth_min": 1, "video.depth_max": 4, "depth_unit": "m"},
            np.float32([1, 2, 4]),
        ),
    ],
)
def test_a_12_bit_video_gives_depth_in_its_unit(tmp_path, scale, expected):
    av = pytest.importorskip("av")
    feature = {"dtype": "video", "info": {"is_depth_map": True} | scale}
    source = lerobot(tmp_path / "a", tasks=["look"], features={DEPTH: feature})
    with av.open(source / "0.mp4", "w") as container:
        video = container.add_stream("libx265", 30, {"x265-params": "lossless=1:log-level=none"})
        video.width, video.height, video.pix_fmt = 72, 64, "gray12le"
        for code in (0, 1365, 4095):
            codes = np.full((64, 72), code, np.uint16)
            container.mux(video.encode(av.VideoFrame.from_ndarray(codes, "gray12le")))
        container.mux(video.encode())
    depth = np.broadcast_to(expected[:, None, None], (3, 64, 72))
    assert_depth_survives(source, depth, scale.get("depth_unit", "mm"))


def test_minari_keeps_the_schema_the_tasks_and_success(tmp_path):
    dataset = imported(lerobot(tmp_path / "a", columns={"next.reward": [0.0, 1.0, 0.0]}))
    flags = "--format=minari", "--drop-last-step"
    assert call("data", "export", dataset.path, tmp_path / "b", *flags).status == 0
    back = imported(tmp_path / "b")
    assert back.schema == dataset.schema
    assert (back.tasks, back.successes) == (["open", "close"], [True, False])
