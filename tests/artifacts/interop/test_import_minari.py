"""Minari, against its own writer and reader."""

import json
import shutil

import gymnasium
import h5py
import numpy as np
import pytest
from foreign_files import d4rl, imitation, imported, minari_dataset, refused
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.utils.env_checker import data_equivalence
from projects import call

from demoflow.artifacts import DatasetWriter, open_dataset
from demoflow.artifacts.interop.import_options import ImportOptions
from demoflow.artifacts.interop.importer import import_data
from demoflow.rl_core.base.episode import Episode
from demoflow.rl_core.base.monitor import Monitor
from demoflow.rl_core.base.spaces import is_masked
from demoflow.rl_core.envs.config import EnvConfig

minari = pytest.importorskip("minari")

STORAGES = ["hdf5", "arrow", "parquet"]
VECTOR, CHOICE = Box(-np.inf, np.inf, (2,)), Discrete(3, start=-1)
NESTED = Dict(
    grid=Box(-1, 1, (2, 3), np.float64),
    pair=Tuple([Discrete(4), MultiBinary(3), Dict({"0": MultiDiscrete([2, 5])})]),
    small_picture=Box(0, 255, (8, 8, 3), np.uint8),  # too small for JPEG, whatever the flag says
)


def edit_metadata(source, **changes):
    path = source / "data" / "metadata.json"
    metadata = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in metadata.items() if v is not None}))


def assert_same(ours, theirs):
    assert len(ours) == len(theirs)
    for one, other in zip(ours, theirs, strict=True):
        assert data_equivalence(one.observations, other.observations, exact=True)
        assert data_equivalence(one.actions, other.actions, exact=True)
        assert one.rewards.tolist() == list(other.rewards)


@pytest.mark.parametrize("storage", STORAGES)
def test_nested_spaces_come_back_exactly(tmp_path, storage):
    actions = Box(-2, 2, (2, 2))
    written = minari_dataset(tmp_path / "a", NESTED, actions, [2] * 11, data_format=storage)
    dataset = imported(tmp_path / "a")
    assert_same(dataset, written)
    assert (dataset.observation_space, dataset.action_space) == (NESTED, actions)
    assert dataset.endings[:2].tolist() == ["truncated", "terminated"]  # both flags in the second
    assert dataset[10].seed == 2**63 + 10
    assert "Warning" not in dataset.stderr


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(
    ("shape", "jpeg"), [((32, 40), True), ((32, 40, 3), True), ((32, 40, 3), False)]
)
def test_frames_are_what_minari_decodes(tmp_path, storage, shape, jpeg):
    space = Dict(frame=Box(0, 255, shape, np.uint8))
    minari_dataset(tmp_path / "a", space, CHOICE, data_format=storage, jpeg_encoding=jpeg)
    assert_same(imported(tmp_path / "a"), list(minari.MinariDataset(tmp_path / "a" / "data")))


def test_jpeg_frames_of_one_length_are_a_plain_array(tmp_path):
    minari_dataset(tmp_path / "a", Box(0, 255, (32, 32), np.uint8), CHOICE, [2])
    with h5py.File(tmp_path / "a/data/main_data.hdf5", "a") as file:
        rows = np.stack([file.pop("episode_0/observations")[0]] * 3)
        file["episode_0/observations"] = rows
    assert_same(imported(tmp_path / "a"), list(minari.MinariDataset(tmp_path / "a" / "data")))

    with h5py.File(tmp_path / "a/data/main_data.hdf5", "a") as file:
        file["episode_0/observations"][2, :100] = 0
    assert "Episode 0, step 2: /episode_0/observations has a damaged" in refused(tmp_path / "a")


def test_an_episode_may_span_record_batches(tmp_path):
    import pyarrow as pa

    written = minari_dataset(tmp_path / "a", NESTED, CHOICE, [7], data_format="arrow")
    path = tmp_path / "a/data/0/part-0.arrow"
    table = pa.ipc.open_file(path.read_bytes()).read_all()
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    assert_same(imported(tmp_path / "a"), written)


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_without_spaces_they_are_guessed_and_the_env_spec_is_not_imported(
    tmp_path, storage, monkeypatch
):
    written = minari_dataset(tmp_path / "a", Tuple([VECTOR, VECTOR]), CHOICE, data_format=storage)
    (tmp_path / "planted.py").write_text("raise SystemExit(99)")
    monkeypatch.syspath_prepend(tmp_path)
    spec = json.dumps({"id": "planted:Env-v0", "entry_point": "planted:Env"})
    edit_metadata(tmp_path / "a", observation_space=None, action_space=None, env_spec=spec)
    dataset = imported(tmp_path / "a")
    assert_same(dataset, written)
    assert dataset.provenance["guessed_spaces"] == ["observation", "action"]


def test_a_text_observation_can_be_left_out(tmp_path):
    minari_dataset(tmp_path / "a", Dict(state=VECTOR, other=VECTOR), CHOICE)
    with h5py.File(tmp_path / "a/data/main_data.hdf5", "a") as file:
        for episode in file.values():
            episode["observations/mission"] = ["go"] * len(episode["observations/state"])
    space = Dict(state=VECTOR, other=VECTOR, mission=Text(5))
    edit_metadata(tmp_path / "a", observation_space=minari.serialization.serialize_space(space))
    assert imported(tmp_path / "a")[1].observations["mission"].tolist() == ["go"] * 3
    other = minari.serialization.serialize_space(space).replace('"Text"', '"Graph"')
    edit_metadata(tmp_path / "a", observation_space=other)
    assert "Leave out 'mission'" in refused(tmp_path / "a", status=2)
    assert imported(tmp_path / "a", "--observation-keys", "state").observation_space == VECTOR


def test_the_layout_before_version_0_5_and_the_file_alone(tmp_path):
    written = minari_dataset(tmp_path / "a", VECTOR, CHOICE)
    main = tmp_path / "a/data/main_data.hdf5"
    assert call("data", "import", main, tmp_path / "from-file").status == 0
    metadata = json.loads(main.with_name("metadata.json").read_text())
    main.with_name("metadata.json").unlink()
    assert "metadata.json is missing" in refused(tmp_path / "a")
    with h5py.File(main, "a") as file:
        file.attrs.update(metadata)
        file["episode_0/rewards"] = file.pop("episode_0/rewards")[:][:, None]
    assert_same(imported(tmp_path / "a"), written)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("observations", lambda rows: rows[:-1], "Episode 3, step 4: observations has 4 rows"),
        ("rewards", lambda rows: rows[:-1], "Episode 3, step 3: rewards has 3 rows"),
        ("actions", lambda rows: rows * 0 + [0, 0, 2, 0], "Episode 3, step 2: the action holds 2"),
        ("terminations", lambda rows: rows[::-1], "Episode 3, step 0: terminations holds True"),
    ],
)
def test_a_damaged_episode_is_named(tmp_path, name, change, message):
    minari_dataset(tmp_path / "a", VECTOR, CHOICE, [4] * 5)
    with h5py.File(tmp_path / "a/data/main_data.hdf5", "a") as file:
        file[f"episode_3/{name}"] = change(file.pop(f"episode_3/{name}")[:])
    assert message in refused(tmp_path / "a")


@pytest.mark.parametrize("storage", ["arrow", "parquet"])
def test_a_lost_or_cut_episode_is_named(tmp_path, storage):
    minari_dataset(tmp_path / "a", VECTOR, CHOICE, [2, 2, 2], data_format=storage)
    part = tmp_path / f"a/data/1/part-0.{storage}"
    part.write_bytes(part.read_bytes()[:-40])
    assert "episode 1" in refused(tmp_path / "a")
    shutil.rmtree(tmp_path / "a/data/2")
    assert "Episode 2: it is missing" in refused(tmp_path / "a")


def test_spaces_past_the_limits_are_refused(tmp_path):
    minari_dataset(tmp_path / "a", VECTOR, CHOICE)
    deep = {"type": "Discrete", "n": 2}
    for _ in range(100):
        deep = {"type": "Tuple", "subspaces": [deep]}
    vast = {"type": "Box", "dtype": "float32", "shape": [10**6, 10**6], "low": 0, "high": 1}
    for space in (deep, vast, {"type": "MultiBinary", "n": [10**10, 10**10]}):
        edit_metadata(tmp_path / "a", observation_space=json.dumps(space))
        assert "over the limit" in refused(tmp_path / "a", status=2)


def test_minari_reads_an_export_back_equal(tmp_path, monkeypatch):
    space = Dict(**NESTED, frame=Box(0, 255, (32, 32, 3), np.uint8), far=VECTOR)
    written = minari_dataset(tmp_path / "a", space, CHOICE, [2] * 11, jpeg_encoding=False)
    ours = imported(tmp_path / "a")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "hub"))
    destination = tmp_path / "hub/mine/demos-v1"
    assert call("data", "export", ours.path, destination, "--format", "minari").status == 0

    assert list(minari.list_local_datasets()) == ["mine/demos-v1"]
    theirs = minari.load_dataset("mine/demos-v1")
    assert_same(list(theirs), written)
    assert (theirs.observation_space, theirs.action_space) == (space, CHOICE)
    assert (theirs.total_episodes, theirs.total_steps) == (11, 22)
    flags = [(e.terminations.tolist(), e.truncations.tolist()) for e in theirs]
    assert flags[:2] == [([False, False], [False, True]), ([False, True], [False, False])]
    assert next(iter(theirs.storage.get_episode_metadata([3])))["seed"] == 2**63 + 3
    assert imported(destination).digest == ours.digest


@pytest.mark.parametrize("storage", STORAGES[:2])
@pytest.mark.parametrize(
    "actions",
    [MultiDiscrete([2, 5]), MultiBinary(3), Dict(arm=Box(-1, 1, (2,)), grip=Tuple([CHOICE]))],
    ids=["multi-discrete", "multi-binary", "mixed"],
)
def test_actions_with_parts_go_in_and_out(tmp_path, storage, actions):
    written = minari_dataset(tmp_path / "a", VECTOR, actions, data_format=storage)
    ours = imported(tmp_path / "a")
    assert_same(ours, written)
    call("data", "export", ours.path, tmp_path / "b", "--format", "minari")
    theirs = minari.MinariDataset(tmp_path / "b" / "data")
    assert_same(list(theirs), written)
    assert ours.action_space == theirs.action_space == actions


@pytest.mark.parametrize("storage", STORAGES[:2])
def test_masks_come_in_from_infos_and_go_out_again(tmp_path, storage):
    name = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    env = gymnasium.make(name)
    env.action_space.seed(0)
    state, info = env.reset(seed=0)
    states, masks, actions = [state], [info["action_mask"]], []
    for _ in range(6):
        actions.append(env.action_space.sample(masks[-1]))
        state, *_, info = env.step(actions[-1])
        states, masks = [*states, state], [*masks, info["action_mask"]]
    played = {"observations": states, "actions": actions, "infos": {"action_mask": np.array(masks)}}
    spaces = env.observation_space, env.action_space
    minari_dataset(tmp_path / "taxi-v0", *spaces, [6], played, data_format=storage)
    config = EnvConfig(id=name, action_mask=True)
    digest = import_data(
        [tmp_path / "taxi-v0"], tmp_path / "a", ImportOptions(), config, 0, Monitor()
    )
    ours = open_dataset(tmp_path / "a")
    assert is_masked(ours.observation_space)
    assert np.array_equal(ours[0].observations["action_mask"], masks)

    call("data", "export", ours.path, tmp_path / "b", "--format", "minari")
    theirs = minari.MinariDataset(tmp_path / "b" / "data")
    assert np.array_equal(theirs[0].observations["action_mask"], masks)
    assert "env_spec" not in theirs.storage.metadata  # that env's observations have no mask
    assert imported(tmp_path / "b").digest == digest
    plain = imported(tmp_path / "b", "--env", name)
    assert plain.digest == imported(tmp_path / "taxi-v0").digest


def test_an_export_keeps_its_env_and_extras(tmp_path):
    env = {"id": "CartPole-v1", "max_episode_steps": 30}
    with DatasetWriter(tmp_path / "a", VECTOR, CHOICE, provenance={"env": env}) as writer:
        extras = {"values": np.array([4.0, 5.0])}
        writer.add(Episode(np.zeros((3, 2)), np.zeros(2, int), np.ones(2), extras=extras))
    call("data", "export", tmp_path / "a", tmp_path / "b", "--format", "minari")
    theirs = minari.MinariDataset(tmp_path / "b" / "data")
    assert theirs.recover_environment().spec.max_episode_steps == 30
    assert theirs[0].infos["values"].tolist() == [4, 5]
    assert not (theirs[0].terminations | theirs[0].truncations).any()  # unknown stays unknown


def test_an_export_invents_nothing(tmp_path):
    def export(dataset, *options):
        return call("data", "export", dataset.path, tmp_path / "out", "--format=minari", *options)

    outcome = export(imported(imitation(tmp_path / "a.npz", rews=None)))
    assert (outcome.status, "requires rewards" in outcome.stderr) == (2, True)
    no_last = imported(d4rl(tmp_path / "b"))
    outcome = export(no_last)
    assert (outcome.status, "--drop-last-step" in outcome.stderr) == (2, True)
    assert not list(tmp_path.glob("out")) + list(tmp_path.glob(".*"))

    assert export(no_last, "--drop-last-step").status == 0
    second = minari.MinariDataset(tmp_path / "out" / "data")[1]
    assert (second.observations.tolist(), second.rewards.tolist()) == ([[100], [101]], [4])
    assert not second.terminations.any()
    assert "already exists" in export(no_last, "--drop-last-step").stderr
