"""diffusion-policy's Zarr, and DQN Replay."""

import json
import shutil

import numcodecs
import numpy as np
import pytest
from foreign_files import (
    counting,
    diffusion_policy,
    dqn_replay,
    imported,
    refused,
    save_gzipped,
    seen,
)

from demoflow.artifacts.interop.readers import dqn_replay as reader

PICTURES = np.random.default_rng(0).integers(0, 256, (5, 8, 10, 3), np.uint8)
BLOSC = {"compressors": numcodecs.Blosc()}


@pytest.mark.parametrize(
    "settings",
    [
        BLOSC,
        {"compressors": None, "order": "F"},
        {"compressors": numcodecs.Zlib(), "filters": [numcodecs.Shuffle(1)]},
        {"chunk_key_encoding": {"name": "v2", "separator": "/"}},
    ],
)
def test_diffusion_policy_takes_the_other_keys_as_a_dict(tmp_path, settings):
    dataset = imported(diffusion_policy(tmp_path / "a", settings=settings, img=PICTURES))
    assert dataset[1].observations["state"].tolist() == [[100], [101]]
    assert np.array_equal(dataset[1].observations["img"], PICTURES[3:])
    assert dataset[1].actions.tolist() == [[100.5] * 2, [101.5] * 2]
    assert (dataset[1].rewards, dataset[1].ending) == (None, "unknown")


@pytest.mark.parametrize("with_folder", [False, True])
def test_diffusion_policy_in_a_zip(tmp_path, with_folder):
    store = diffusion_policy(tmp_path / "in" / "a.zarr")
    shutil.make_archive(tmp_path / "a.zarr", "zip", store.parent if with_folder else store)
    assert imported(tmp_path / "a.zarr.zip").digest == imported(store).digest


def test_options_choose_the_keys(tmp_path):
    columns = {"torque": np.full((5, 1), -2.0), "reward": np.arange(5.0), "angle": np.ones((5, 2))}
    source = diffusion_policy(tmp_path / "a", **columns)
    keys = ["--action-key", "torque", "--reward-key", "reward", "--observation-keys"]
    dataset = imported(source, *keys, "state")
    assert seen(dataset) == [[0, 1, 2], [100, 101]]
    assert dataset.returns().tolist() == [3, 7]
    for_env = imported(source, *keys, "angle,reward", "--env", "Pendulum-v1")
    assert for_env[1].observations.tolist() == [[1, 1, 3], [1, 1, 4]]
    unasked = imported(source)
    assert unasked.returns().tolist() == [3, 7]
    assert set(unasked.observation_space) == {"angle", "state", "torque"}
    assert "no key 'stat'. It has: action, angle" in refused(source, *keys, "stat", status=2)


def test_a_missing_chunk_is_not_read_as_zeros_unless_asked(tmp_path):
    source = diffusion_policy(tmp_path / "a")
    (source / "data/state/2.0").unlink()
    assert "Episode 1, step 1: data/state/2.0 is missing" in refused(source)
    filled = imported(source, "--fill-missing-chunks", "--observation-keys", "state")
    assert seen(filled) == [[0, 1, 2], [100, 0]]


def test_a_damaged_store_is_refused(tmp_path):
    source = diffusion_policy(tmp_path / "a", settings=BLOSC, img=PICTURES)
    chunk = source / "data/state/1.0"
    chunk.write_bytes(chunk.read_bytes()[:-3])
    assert "data/state/1.0 is damaged" in refused(source)
    (source / "data/state/.zarray").unlink()
    assert "data/state/.zarray is missing" in refused(source)
    short = diffusion_policy(tmp_path / "b", state=counting([4]))
    assert "Episode 1, step 1: state has 4 rows" in refused(short)
    backwards = diffusion_policy(tmp_path / "c", episode_ends=np.array([3, 2, 5]))
    assert "Episode 1: episode_ends" in refused(backwards)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"filters": [{"id": "pickle"}]}, "encoded with 'pickle'"),
        ({"compressor": {"id": "pickle"}}, "encoded with 'pickle'"),
        ({"dtype": "|O"}, "does not hold plain numbers"),
        ({"shape": [5, 10**12]}, "over the limit"),
        ({"chunks": [10**12, 1]}, "over the limit"),
    ],
)
def test_a_store_cannot_ask_for_pickles_or_vast_arrays(tmp_path, change, message):
    source = diffusion_policy(tmp_path / "a")
    about = source / "data/state/.zarray"
    about.write_text(json.dumps(json.loads(about.read_text()) | change))
    assert message in refused(source, status=2)


def numbers(dataset):
    """Each episode's number, after a check that it is whole and in order."""
    found = []
    for episode in dataset:
        newest = episode.observations[:, -1, 0, :2]
        assert newest[:, 1].tolist() == list(range(1, len(episode) + 1))
        assert episode.actions.tolist() == (newest[:, 1] % 6).tolist()
        assert episode.rewards.tolist() == [0] * (len(episode) - 1) + [1]
        (number,) = set(newest[:, 0].tolist())
        found.append(number)
    return found


def test_dqn_replay_is_stored_as_frames_and_read_as_stacks(tmp_path):
    dqn_replay(tmp_path / "Pong" / "replay_logs", [6, 5, 9], 40, [20], side=84)
    dataset = imported(tmp_path / "Pong", "--env", "PongNoFrameskip-v4")
    assert numbers(dataset) == [1, 2]  # the buffer is unfilled, and the third is unfinished
    assert dataset.observation_space.shape == (4, 84, 84)
    assert dataset[1].observations[[0, 2, 4], :, 0, 1].tolist() == [
        [1, 1, 1, 1],
        [1, 1, 2, 3],
        [2, 3, 4, 5],
    ]
    stored = json.loads((dataset.path / "observations" / "zarr.json").read_text())
    assert stored["shape"] == [11, 84, 84]
    (source,) = dataset.provenance["sources"]
    assert (source["sticky_actions"], "older" in source["rom"]) == (0.25, True)
    assert (dataset[0].ending, dataset[0].has_last_observation) == ("terminated", False)


def test_dqn_replay_follows_the_circle_and_drops_what_straddles_it(tmp_path):
    # Episode e fills rows 8e - 8 to 8e - 1, and a buffer holds the last 30 rows.
    source = dqn_replay(tmp_path / "a", [5] * 12, 30, [30, 67, 96])
    # Dropped: 1 has a stale row; 4, 5 and 9 straddle; 12 ends on the stale row before the cursor.
    assert numbers(imported(source)) == [2, 3, 6, 7, 8, 10, 11]


def test_dqn_replays_last_buffer_starts_in_mid_episode(tmp_path):
    source = dqn_replay(tmp_path / "a", [5] * 12, 30, [30, 54])
    save_gzipped(source / "add_count_ckpt.1.gz", np.array(24))  # Dopamine saves its cursor there
    assert numbers(imported(source)) == [2, 3, 5, 6]


def test_dqn_replay_is_drawn_ten_episodes_at_a_time(tmp_path, monkeypatch):
    source = dqn_replay(tmp_path / "a", [2] * 200, 250, [250, 500, 750, 1000])
    monkeypatch.setattr(reader, "ROWS_DRAWN_FROM", 105)  # episodes 2 to 21 of each buffer's 50
    drawn = numbers(imported(source, "--steps", 119))
    assert len(drawn) == len(set(drawn)) == 60
    for draw in np.reshape(drawn, (6, 10)):
        assert draw.tolist() == list(range(draw[0], draw[0] + 10))
        assert draw[0] % 50 == 2 or draw[0] - 10 in drawn[: drawn.index(draw[0])]
    assert len({number // 50 for number in drawn}) > 1
    assert numbers(imported(source, "--steps", 119)) == drawn
    assert numbers(imported(source, "--steps", 119, "--seed", 1)) != drawn
    assert "gave 160 steps, fewer than the 999" in imported(source, "--steps", 999).stderr


def test_dqn_replay_damage_is_refused(tmp_path):
    source = dqn_replay(tmp_path / "a", [5] * 12, 40, [40, 80])
    frames = source / "$store$_observation_ckpt.1.gz"
    frames.write_bytes(frames.read_bytes()[:-5])
    assert f"{frames.name} is cut short" in refused(source, "--steps", 1)
    save_gzipped(frames, np.zeros((40, 8, 8), np.uint8))
    data = frames.read_bytes()
    frames.write_bytes(data[:-8] + bytes([data[-8] ^ 1]) + data[-7:])  # in its checksum
    assert f"{frames.name} is damaged" in refused(source)
    save_gzipped(frames, np.ones((40, 8, 8), np.uint8))
    assert "does not start with 3 rows of zeros" in refused(source)
    save_gzipped(source / "$store$_reward_ckpt.0.gz", np.zeros(39, np.float32))
    assert "40 frames but 39 rewards" in refused(source)
    (source / "add_count_ckpt.1.gz").unlink()
    assert "add_count_ckpt.1.gz is missing" in refused(source)
