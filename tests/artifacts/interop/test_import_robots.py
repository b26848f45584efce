"""LeRobot's files and videos, robomimic and ALOHA. test_lerobot.py has the schema and exports."""

import io
import json
import re
import shutil
import tracemalloc

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from foreign_files import diffusion_policy, imported, refused, write_hdf5
from PIL import Image
from projects import call

from demoflow.artifacts import open_dataset

av = pytest.importorskip("av")
TOP = "observation.images.top"


def write_video(path, levels, side=32):
    """Frame i is all `levels[i]`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        options = {"crf": "1", "g": "3", "preset": "ultrafast", "bf": "1"}
        video = container.add_stream("libx264", 10, options)
        video.width = video.height = side
        for level in levels:
            frame = av.VideoFrame.from_ndarray(np.full((side, side, 3), level, np.uint8))
            container.mux(video.encode(frame))
        container.mux(video.encode())


def lerobot(path, version, lengths=(4, 3), late=0.0, side=32):
    """Step t of episode e has the state 100e + t, and an image at the level 100e + 10t."""
    v3, tables, listing, levels = version == "v3.0", [], [], []
    (path / "data/chunk-000").mkdir(parents=True)
    (path / "meta/episodes/chunk-000").mkdir(parents=True)
    for e, length in enumerate(lengths):
        t = np.arange(length)[::-1]  # rows need not be in order
        columns = {"episode_index": [e] * length, "timestamp": late + t / 10, "next.reward": t}
        columns["observation.state"] = [[100.0 * e + i, 0] for i in t]
        tables.append(pa.table(columns | {"action": [[0.5 * i, -1] for i in t]}))
        start, levels = len(levels) / 10, [*levels, *(100 * e + 10 * t[::-1]) % 256]
        span = {"from_timestamp": start, "to_timestamp": len(levels) / 10}
        span = {f"videos/{TOP}/{k}": v for k, v in (span | {"file_index": 0}).items()}
        listing.append({"episode_index": e, "length": length} | (span if v3 else {}))
        if not v3:
            pq.write_table(tables[-1], path / f"data/chunk-000/episode_{e:06}.parquet")
            write_video(path / f"videos/chunk-000/{TOP}/episode_{e:06}.mp4", levels[-length:], side)
    if v3:
        pq.write_table(pa.concat_tables(tables), path / "data/chunk-000/file-007.parquet")
        pq.write_table(pa.Table.from_pylist(listing), path / "meta/episodes/chunk-000/a.parquet")
        write_video(path / f"videos/{TOP}/file-000.mp4", levels)
    else:
        (path / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, listing)))
    old = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    info = {"codebase_version": version, "fps": 10, "features": {TOP: {"dtype": "video"}}}
    info |= {"total_episodes": len(lengths), "total_frames": sum(lengths)}
    info["video_path"] = "videos/{video_key}/file-{file_index:03d}.mp4" if v3 else old
    (path / "meta/info.json").write_text(json.dumps(info))
    return path


def edit_info(path, **changes):
    file = path / "meta/info.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("late", [0, 0.1, 7])
@pytest.mark.parametrize("version", ["v2.0", "v3.0"])
def test_each_row_gets_its_own_frame(tmp_path, version, late):
    first, second = imported(lerobot(tmp_path / "a", version, late=late))
    assert second.observations["observation.state"][:, 0].tolist() == [100, 101, 102]
    assert first.observations[TOP].mean((1, 2, 3)) == pytest.approx([0, 10, 20, 30], abs=3)
    assert second.observations[TOP].mean((1, 2, 3)) == pytest.approx([100, 110, 120], abs=3)
    assert (second.rewards.tolist(), second.ending) == ([0, 1, 2], "unknown")


def test_features_are_chosen_renamed_sliced_and_resized(tmp_path):
    keys = f"pixels={TOP},x=observation.state[0]"
    dataset = imported(
        lerobot(tmp_path / "a", "v2.1"), "--observation-keys", keys, "--resize", "8,16"
    )
    assert {k: v.shape for k, v in dataset[0].observations.items()} == {
        "pixels": (4, 8, 16, 3),
        "x": (4, 1),
    }


def test_what_is_missing_is_named_with_the_way_on(tmp_path):
    source = lerobot(tmp_path / "a", "v2.1", (2, 3, 4))
    (source / "data/chunk-000/episode_000000.parquet").unlink()
    (source / f"videos/chunk-000/{TOP}/episode_000002.mp4").unlink()
    edit_info(source, features={name: {"dtype": "video"} for name in (TOP, "observation.wrist")})
    message = refused(source, status=2)
    for words in ("wrist is missing", "top is missing in episode 2", "lists episode 0"):
        assert words in message
    assert "--skip-missing" in message
    assert imported(source, "--skip-missing").lengths.tolist() == [3]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_video_that_is_one_image_short_is_refused(tmp_path, version):
    source = lerobot(tmp_path / "a", version)
    *_, video = sorted(source.rglob("*.mp4"))
    write_video(video, [0] * (6 if version == "v3.0" else 2))
    assert re.search(r"Episode 1: it has 3 rows, and .*\.mp4 2 images", refused(source))


def test_an_episode_takes_no_image_from_the_next_in_its_file(tmp_path):
    source = lerobot(tmp_path / "a", "v3.0")
    rows = pq.read_table(file := source / "meta/episodes/chunk-000/a.parquet").to_pylist()
    rows[0][f"videos/{TOP}/to_timestamp"] = rows[1][f"videos/{TOP}/from_timestamp"] = 0.3
    pq.write_table(pa.Table.from_pylist(rows), file)
    assert "Episode 0: it has 4 rows" in refused(source)


@pytest.mark.parametrize(("late", "levels"), [(0.1, [10, 20]), (7, [0, 10])])
def test_rows_find_their_images_in_a_longer_video_by_time(tmp_path, late, levels):
    source = lerobot(tmp_path / "a", "v2.1", (2,), late)
    write_video(next(source.rglob("*.mp4")), [0, 10, 20, 30])
    assert imported(source)[0].observations[TOP].mean((1, 2, 3)) == pytest.approx(levels, abs=3)


def test_a_template_that_leaves_the_folder_is_refused(tmp_path):
    source = lerobot(tmp_path / "a", "v2.1")
    edit_info(source, video_path="../{video_key.__class__}.mp4")
    assert "outside itself" in refused(source)


def test_video_is_streamed(tmp_path):
    peaks = []
    for frames in (40, 40, 400):  # the first loads the libraries
        source = lerobot(tmp_path / str(len(peaks)), "v2.1", (frames,), side=128)
        tracemalloc.start()
        imported(source)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 360 * 128 * 128 * 3 / 10


def robomimic(path):
    arrays = {"mask/train": np.array([b"demo_10", b"demo_2"]), "mask/valid": [b"demo_2", b"demo_5"]}
    for n in (10, 2, 0):
        arrays[f"data/demo_{n}/actions"] = np.full((3, 2), 0.5)
        arrays[f"data/demo_{n}/dones"] = arrays[f"data/demo_{n}/rewards"] = [0, 1, 1]
        for group, start in (("obs", n), ("next_obs", n + 1)):
            arrays[f"data/demo_{n}/{group}/x"] = start + np.arange(3.0)[:, None]
            arrays[f"data/demo_{n}/{group}/camera"] = np.full((3, 8, 8, 3), start, np.uint8)
    return write_hdf5(path, arrays)


def test_robomimic_splits_by_group_and_by_mask(tmp_path):
    source = robomimic(tmp_path / "a.hdf5")
    dataset = imported(source)
    assert [e.observations["x"][0, 0] for e in dataset] == [0, 2, 10]
    assert dataset[2].observations["x"].ravel().tolist() == [10, 11, 12, 13]
    assert dataset[2].observations["camera"][:, 0, 0, 0].tolist() == [10, 10, 10, 11]
    assert len(imported(source, "--filter-key", "train")) == 2
    assert "episode 5" in refused(source, "--filter-key", "valid", status=2)
    assert "'train'" in refused(source, "--filter-key", "trian", status=2)
    with h5py.File(source, "a") as file:
        del file["data/demo_0/obs"]
    assert "dataset_states_to_obs" in refused(source, status=2)


def test_robomimic_and_its_kin_give_the_rate_robot_task_and_success(tmp_path):
    source = robomimic(tmp_path / "a.hdf5")
    dataset = imported(source)
    assert (dataset.schema.rate, dataset.schema.robot, dataset[0].task) == (None, None, None)
    env = {"env_name": "Lift", "env_kwargs": {"control_freq": 20, "robots": ["Panda"]}}
    with h5py.File(source, "a") as file:
        file["data"].attrs["env_args"] = json.dumps(env)
        file["data/demo_2"].attrs["ep_meta"] = json.dumps({"lang": "open the drawer"})
        file["data/demo_2/dones"][:] = [0, 0, 1]  # as done_mode 2 marks a failure
        file["data/demo_2/rewards"][:] = 0
        file["data/demo_10/dones"][:] = [0, 0, 1]
        del file["data/demo_10/rewards"]
        file["data/demo_10/rewards"] = [0.1, 0.2, 0.3]  # shaped, so nothing tells
    dataset = imported(source)
    assert (dataset.schema.rate, dataset.schema.robot) == (20, "Panda")
    assert dataset.tasks == ["Lift", "open the drawer", "Lift"]
    assert dataset.successes == [True, False, None]
    with h5py.File(source, "a") as file:
        file["data"].attrs["env_args"] = json.dumps({"sim_args": {"dt": 0.01, "decimation": 2}})
        file["data"].attrs["problem_info"] = json.dumps({"language_instruction": '"stack them"'})
        file["data/demo_0"].attrs["success"] = False
    dataset = imported(source)
    assert (dataset.schema.rate, dataset[0].task, dataset[0].success) == (50, "stack them", False)


def test_mobile_aloha_has_its_base_its_depth_and_its_task(tmp_path):
    (folder := tmp_path / "a").mkdir()
    depth = np.arange(2 * 64, dtype=np.uint16).reshape(2, 8, 8) * 300
    arrays = {"action": np.full((2, 14), 0.5), "observations/images_depth/top": depth}
    more = {"base_action": np.full((2, 2), -0.25), "instruction": "fold it"}
    write_hdf5(folder / "episode_0.hdf5", arrays | more)
    dataset = imported(folder)
    assert dataset[0].actions.tolist() == [[0.5] * 14 + [-0.25] * 2] * 2
    assert (dataset[0].task, dataset.schema.observations[0].kind) == ("fold it", "depth")
    assert np.array_equal(dataset[0].observations["images_depth/top"], depth)
    write_hdf5(folder / "episode_1.hdf5", arrays)
    assert "base_action is missing in episode 1" in refused(folder)
    assert imported(folder, "--action-key", "action").action_space.shape == (14,)


def test_diffusion_policy_gives_success_and_keeps_depth_as_it_is(tmp_path):
    depth = np.random.default_rng(0).integers(1, 4, (5, 32, 32)).astype(np.float32)
    source = diffusion_policy(tmp_path / "a", success=np.array([0, 0, 1, 0, 0]), depth=depth)
    dataset = imported(source, "--resize", 16, "--fill-missing-chunks")
    assert (dataset.successes, dataset.schema.observations[0].kind) == ([True, False], "depth")
    kept = dataset[0].observations["depth"]
    assert kept.dtype == np.float32 and np.array_equal(kept, depth[:3, 1::2, 1::2])


def test_aloha_gives_the_cameras_own_colours(tmp_path):
    (folder := tmp_path / "a").mkdir()
    red = np.tile(np.uint8([200, 0, 0]), (2, 16, 16, 1))
    Image.fromarray(red[0, ..., ::-1]).save(jpeg := io.BytesIO(), "JPEG")  # as OpenCV would
    padded = np.frombuffer(jpeg.getvalue() + bytes(9), np.uint8)
    for n, images in ((10, red), (8, np.stack([padded] * 2))):
        arrays = {"action": np.full((2, 3), n + 0.5), "observations/qpos": np.zeros((2, 3))}
        write_hdf5(folder / f"episode_{n}.hdf5", arrays | {"observations/images/top": images})
    dataset = imported(folder)
    assert [e.actions[0, 0] for e in dataset] == [8.5, 10.5] and "episode 9" in dataset.stderr
    assert np.abs(dataset[0].observations["images/top"] - red.astype(int)).max() < 4
    assert len(imported(shutil.copy(folder / "episode_8.hdf5", tmp_path / "b.hdf5"))) == 1
    write_hdf5(folder / "episode_9.hdf5", arrays)
    assert "images/top is missing in episode 9" in refused(folder, status=2)


@pytest.mark.parametrize(
    ("name", "flags", "episodes", "steps", "action_sum"),
    [
        ("lerobot/v20-gr00t/dataset", ["--skip-missing", "--resize", 16], 5, 2096, -17347.797),
        ("lerobot/v21-g1/dataset", ["--skip-missing", "--resize", 16], 2, 736, 5998.471),
        ("lerobot/v30-rebot/dataset", [], 1, 871, -67691.6),
        ("robomimic/lift_ph_low_dim.hdf5", [], 2, 117, None),
        ("robomimic/lift_mh_image.hdf5", [], 1, 48, None),
    ],
)
def test_real_files(shared_data, tmp_path, name, flags, episodes, steps, action_sum):
    outcome = call("data", "import", shared_data / name, tmp_path / "a", *flags)
    assert outcome.status == 0, outcome.stderr
    dataset = open_dataset(tmp_path / "a")
    assert (len(dataset), dataset.lengths.sum()) == (episodes, steps)
    if action_sum:
        total = sum(episode.actions.sum(dtype=np.float64) for episode in dataset)
        assert total == pytest.approx(action_sum, rel=1e-5)
    rate, robot, joint, task = {
        "v20-gr00t": (20, "GR1ArmsOnly", "motor_0", "pick the pear from the counter"),
        "v21-g1": (30, "Unitree_G1_Inspire", "kLeftShoulderPitch", "Pick up the yellow bottle"),
        "v30-rebot": (30, "seeed_b601_dm_follower", "shoulder_pan.pos", ""),
    }.get(name.split("/")[1], (None,) * 4)
    assert (dataset.schema.rate, dataset.schema.robot) == (rate, robot)
    if joint:
        assert dataset.schema.actions[0].names[0] == joint
        assert dataset.episode(0, decode=False).task.startswith(task)
    else:
        assert all(dataset.successes)
