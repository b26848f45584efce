"""Files that are valid, and that would mislead if they were read as they stand."""

import json
import shutil

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pytest
import zarr
from foreign_files import counting, d4rl, diffusion_policy, imitation, imported, refused, seen
from gymnasium.spaces import Box, Discrete
from projects import call

from demoflow.rl_core.base.spaces import is_image

PICTURES = np.random.default_rng(0).integers(0, 256, (5, 32, 40, 3), np.uint8)


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        (PICTURES.astype(np.float32), PICTURES),
        (PICTURES / 255, PICTURES),
        (np.float32(PICTURES.transpose(0, 3, 1, 2)), PICTURES.transpose(0, 3, 1, 2)),
        (np.float32(PICTURES[..., 0]), PICTURES[..., 0]),
    ],
    ids=["to 255", "to 1", "channels first", "grey"],
)
def test_pictures_stored_as_floats_become_bytes(tmp_path, stored, wanted):
    dataset = imported(d4rl(tmp_path / "a", observations=stored))
    assert is_image(dataset.observation_space)
    assert np.array_equal(dataset[1].observations, wanted[3:])


def test_a_depth_map_stays_floats_and_a_picture_past_255_is_refused(tmp_path):
    depth = np.float32(PICTURES[..., 0] / 97)
    assert np.array_equal(
        imported(d4rl(tmp_path / "a", observations=depth))[1].observations, depth[3:]
    )
    bright = np.float32(PICTURES)
    bright[4, 0, 0] = 300
    assert "Episode 1, step 1" in refused(d4rl(tmp_path / "b", observations=bright))


def test_features_are_chosen_renamed_sliced_and_resized(tmp_path):
    state = counting([3, 2]) + np.float32([0, 0.25, 0.5])
    source = diffusion_policy(tmp_path / "a", state=state, img=np.full((5, 32, 40, 3), 7.0))
    keys = "--observation-keys", "pixels=img,agent_pos=state[0:2]"
    first = imported(source, *keys, "--resize", "8,10")[1].observations
    assert first["agent_pos"].tolist() == [[100, 100.25], [101, 101.25]]
    assert np.array_equal(first["pixels"], np.full((2, 8, 10, 3), 7, np.uint8))
    assert seen(imported(source, "--observation-keys", "st*[-1]"))[1] == [100.5, 101.5]
    assert "not within its shape" in refused(source, "--observation-keys=state[2:9]", status=2)


def test_actions_from_before_the_envs_clip(tmp_path):
    actions = np.array([0, 7, -2, 0, -2.5])
    source = d4rl(tmp_path / "a", observations=np.zeros((5, 3)), actions=actions)
    assert "--clip-actions" in refused(source, "--env", "Pendulum-v1")
    clipped = imported(source, "--env", "Pendulum-v1", "--clip-actions")
    assert clipped.table().actions.ravel().tolist() == [0, 2, -2, 0, -2]
    assert "no bounds to clip to" in refused(source, "--clip-actions", status=2)


@pytest.mark.parametrize(
    ("actions", "options", "space"),
    [
        ([200.0, 900, 450, 300, 200], (), Box(200, 900, (1,), np.float64)),
        ([-1.0, 1, 0, 1, 0], (), Box(-1, 1, (1,), np.float64)),
        ([0.0, 2, 1, 1, 0], (), Discrete(3)),
        ([0, 2, 1, 1, 0], ("--action-kind", "continuous"), Box(0, 2, (1,), np.float64)),
        ([0.0, 40, 1, 1, 0], ("--action-kind", "discrete"), Discrete(41)),
    ],
)
def test_whole_floats_are_choices_only_if_they_look_like_indices(tmp_path, actions, options, space):
    assert imported(d4rl(tmp_path / "a", actions=np.array(actions)), *options).action_space == space


def test_values_outside_the_envs_spaces_are_refused_with_their_share(tmp_path):
    observations, actions = np.zeros((10, 3)), np.zeros((10, 1))
    observations[:7, 1], actions[:2] = 5, 9
    source = d4rl(tmp_path / "a", [5, 5], observations=observations, actions=actions)
    assert "70% of column 1" in refused(source, "--env=Pendulum-v1", "--clip-actions", status=2)
    outcome = call("data", "verify", imported(source).path, "--env", "Pendulum-v1")
    assert (outcome.status, "observations, 70% of column 1" in outcome.stderr) == (2, True)
    source = d4rl(tmp_path / "b", [5, 5], observations=np.zeros((10, 3)), actions=actions)
    outcome = call("data", "verify", imported(source).path, "--env", "Pendulum-v1")
    assert (outcome.status, "actions, 20% of column 0" in outcome.stderr) == (0, True)


def test_an_env_whose_own_values_pass_its_bounds_takes_such_data(tmp_path):
    observations = np.tile([0, 0, 20.0], (5, 1))
    source = d4rl(tmp_path / "a", observations=observations)
    assert "100% of column 2" in refused(source, "--env=Pendulum-v1", status=2)

    def understated():
        env = gym.make("Pendulum-v1")
        env.observation_space = Box(-np.float32([1, 1, 0.1]), np.float32([1, 1, 0.1]))
        return env

    gym.register("Understated-v0", understated, disable_env_checker=True)
    assert imported(source, "--env=Understated-v0")[0].observations[0].tolist() == [0, 0, 20]


def test_terminals_that_stay_set_at_a_goal_cut_no_episode(tmp_path):
    step = np.arange(300) % 30
    at_goal = (step >= 10) & (step != 20)  # it strays once
    maze = {"terminals": at_goal, "timeouts": step == 29}
    source = d4rl(tmp_path / "a", [30] * 10, **maze)
    dataset = imported(source)
    assert (dataset.lengths.tolist(), set(dataset.endings)) == ([30] * 10, {"truncated"})
    assert dataset[3].extras["at_goal"].tolist() == at_goal[:30].tolist()
    assert "--terminated-key" in dataset.stderr
    assert len(imported(source, "--terminated-key", "terminals")) == 190

    for name, timeouts in (("b", None), ("c", step < 0)):
        source = d4rl(tmp_path / name, [30] * 10, **maze | {"timeouts": timeouts})
        assert "--max-episode-steps" in refused(source, status=2)
        assert imported(source, "--max-episode-steps", 30).lengths.tolist() == [30] * 10


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"compressors": zarr.codecs.BloscCodec(), "chunk_key_encoding": {"name": "v2"}},
        {"shards": (4, 2), "filters": [zarr.codecs.TransposeCodec(order=(1, 0))]},
    ],
)
def test_a_diffusion_policy_store_in_zarr_3(tmp_path, settings):
    state = counting([3, 2]) + np.float32([1, 2])
    store = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=3)
    store.create_array("meta/episode_ends", data=np.array([3, 5]))
    for name, values in (("state", state), ("action", state / 7)):
        store.create_array(f"data/{name}", data=values, chunks=(2, 1), **settings)
    wanted = imported(diffusion_policy(tmp_path / "b", state=state, action=state / 7)).digest
    shutil.make_archive(tmp_path / "a.zarr", "zip", tmp_path / "a.zarr")
    assert (
        imported(tmp_path / "a.zarr").digest == imported(tmp_path / "a.zarr.zip").digest == wanted
    )

    folder = tmp_path / "a.zarr/data/state"
    chunk = next(p for p in sorted(folder.rglob("*")) if p.is_file())
    chunk.write_bytes(chunk.read_bytes()[:-3])
    assert "is damaged" in refused(tmp_path / "a.zarr")
    chunk.unlink()
    assert "fill_missing_chunks" in refused(tmp_path / "a.zarr")
    about = json.loads((folder / "zarr.json").read_text())
    (folder / "zarr.json").write_text(
        json.dumps(about | {"codecs": [{"name": "numcodecs.pickle"}]})
    )
    assert "does not decode" in refused(tmp_path / "a.zarr", status=2)


def hugging_face(path, **columns):
    """As `save_to_disk` lays it out, with a shard for each row."""
    path.mkdir()
    table = pa.table(columns)
    names = [f"data-{i:05d}-of-{len(table):05d}.arrow" for i in range(len(table))]
    for row, name in enumerate(names):
        with pa.ipc.new_stream(path / name, table.schema) as writer:
            writer.write(table[row : row + 1])
    (path / "state.json").write_text(json.dumps({"_data_files": [{"filename": n} for n in names]}))
    (path / "dataset_info.json").write_text("{}")
    return path


def test_imitations_hugging_face_folder(tmp_path):
    rows = counting([3, 2], last=True)
    columns = {
        "obs": [list(rows[:4]), list(rows[4:])],
        "acts": [[0, 1, 0], [1, 0]],
        "infos": [["{}"] * 3, ["{}"] * 2],
        "terminal": [True, True],
        "rews": [[1.0] * 3, [1.0] * 2],
    }
    source, limit = hugging_face(tmp_path / "a", **columns), "--max-episode-steps=3"
    assert imported(source, limit).digest == imported(imitation(tmp_path / "a.npz"), limit).digest
    (source / "data-00001-of-00002.arrow").unlink()
    assert "data-00001-of-00002.arrow is missing" in refused(source)
    short = hugging_face(tmp_path / "b", **columns | {"obs": [list(rows[:4]), list(rows[5:])]})
    assert "Episode 1, step 2: obs has 2 rows, not 3" in refused(short)
    assert "not imitation's" in refused(hugging_face(tmp_path / "c", text=["a"]), status=2)
