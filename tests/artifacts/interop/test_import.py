"""What holds for every import: spaces, several sources, refusals, and the real files."""

import io
import pickle
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import foreign_files as files
import h5py
import numpy as np
import pytest
from foreign_files import counting, imported, refused, seen
from gymnasium.spaces import Box, Discrete
from projects import call

from demoflow.artifacts import DatasetWriter, open_dataset
from demoflow.artifacts.interop.import_options import ImportOptions
from demoflow.artifacts.interop.importer import import_data
from demoflow.rl_core.base.monitor import Monitor
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.making import make_env


@pytest.mark.parametrize(
    ("name", "episodes", "steps", "mean_return", "endings"),
    [
        ("imitation/cartpole_rollouts.npz", 57, 26_964, 473.0526, (0, 0, 57)),
        ("imitation/pendulum_rollouts.npz", 56, 11_200, -189.4005, (0, 0, 56)),
        ("stable-baselines/expert_cartpole.npz", 100, 49_527, 495.27, (0, 0, 100)),
        ("diffusion-policy/pusht_lowdim.zarr", 151, 24_644, None, (0, 0, 151)),
        ("minari/cartpole-hdf5", 8, 2_286, 285.75, (4, 4, 0)),
        ("minari/cartpole-arrow", 8, 2_286, 285.75, (4, 4, 0)),
        ("minari/bits-dict-hdf5", 12, 58, -4.1667, (8, 4, 0)),
        ("minari/pong-jpeg-hdf5", 2, 160, -1.0, (0, 2, 0)),
        ("d3rlpy/cartpole_mixed.h5", 8, 2_286, 285.75, (4, 4, 0)),
    ],
)
def test_real_files_have_their_true_counts(
    shared_data, tmp_path, name, episodes, steps, mean_return, endings
):
    about = call("data", "import", shared_data / name, tmp_path / "a", "--json").json
    assert (about["episodes"], about["steps"]) == (episodes, steps)
    assert about["mean_return"] == (mean_return and pytest.approx(mean_return, abs=1e-4))
    assert (about["terminated"], about["truncated"], about["unknown_ending"]) == endings


def test_the_real_di_engine_file_is_untangled(shared_data, tmp_path):
    source = shared_data / "di-engine/cartpole_untrained_dqn_demos.hdf5"
    call("data", "import", source, tmp_path / "a", "--env", "CartPole-v1")
    dataset = open_dataset(tmp_path / "a")
    assert dataset.endings.tolist() == ["terminated"] * 16 + ["unknown"] * 8
    assert (dataset.lengths.sum(), dataset.returns()[:16].mean()) == (200, 9.5)
    for episode in dataset:  # the cart moves by its speed in each 0.02 s
        position, speed = episode.observations.T[:2]
        assert np.allclose(np.diff(position), 0.02 * speed[:-1], atol=1e-6)


def test_spaces_are_guessed_with_a_warning_unless_there_is_an_env(tmp_path):
    source = files.d4rl(tmp_path / "a", observations=np.zeros((5, 3)))
    guessed, told = imported(source), imported(source, "--env", "Pendulum-v1")
    assert (guessed.action_space, "guessed" in guessed.stderr) == (Box(-1, 1, (1,)), True)
    assert (told.action_space, "guessed" in told.stderr) == (Box(-2, 2, (1,)), False)
    assert imported(guessed.path, "--env", "Pendulum-v1").digest == told.digest
    assert "Its actions are Box(-2" in refused(told.path, "--env", "CartPole-v1", status=2)
    assert "Its observations have shape (3,)" in refused(source, "--env=CartPole-v1", status=2)


def test_actions_outside_the_envs_range_are_refused(tmp_path):
    actions = np.array([0, 2, -2, 0, 2.5])
    source = files.d4rl(tmp_path / "a", observations=np.zeros((5, 3)), actions=actions)
    assert "Episode 1, step 1: the action holds 2.5" in refused(source, "--env", "Pendulum-v1")


def test_observations_are_stacked_for_an_env_that_stacks(tmp_path):
    source = files.d4rl(tmp_path / "a", observations=counting([3, 2]).repeat(3, 1) / 128)
    env = EnvConfig(id="Pendulum-v1", frame_stack=2)
    import_data([source], tmp_path / "b", ImportOptions(), env, 0, Monitor())
    assert open_dataset(tmp_path / "b")[1].observations[..., 0].tolist() == [
        [100 / 128, 100 / 128],
        [100 / 128, 101 / 128],
    ]


def test_an_env_that_observes_some_keys_takes_just_those(tmp_path):
    space = make_env(EnvConfig(id="BitFlip")).observation_space
    key = sorted(space)[0]
    parts = {name: np.full((5, *space[name].shape), 1.0) for name in space}
    parts[key][:, 0] = 0
    source = files.diffusion_policy(tmp_path / "a", state=None, action=np.ones(5, int), **parts)
    env = EnvConfig(id="BitFlip", observe=[key])
    import_data([source], tmp_path / "b", ImportOptions(), env, 0, Monitor())
    assert open_dataset(tmp_path / "b")[0].observations.tolist() == parts[key][:3].tolist()


def test_several_sources_make_one_dataset(tmp_path):
    first = files.imitation(tmp_path / "a.npz")
    second = files.imitation(tmp_path / "b.npz", [2], acts=np.array([4, 0]), rews=None)
    assert "b.npz has no rewards" in refused([first, second], status=2)
    dataset = imported([first, second], "--skip-missing")
    assert seen(dataset) == [[0, 1, 2, 3], [100, 101, 102], [0, 1, 2]]
    assert dataset.action_space == Discrete(5)
    assert (dataset.returns(), "b.npz: it has no rewards" in dataset.stderr) == (None, True)
    assert [source["episodes"] for source in dataset.provenance["sources"]] == [2, 1]
    assert imported([first, second], "--skip-missing", "--steps", 3).lengths.tolist() == [3, 2]

    damaged = files.imitation(tmp_path / "c.npz", rews=np.array([0, 0, 0, np.nan, 0]))
    assert "c.npz. Episode 1, step 0" in refused([first, damaged])
    wider = files.imitation(tmp_path / "d.npz", obs=np.zeros((7, 2)))
    assert "is of shape (1,) in the source" in refused([first, wider], status=2)


def test_what_is_no_source_exits_2(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "notes.h5").write_text("not HDF5")
    (tmp_path / "folder").mkdir()
    (tmp_path / "demos.pkl").write_bytes(pickle.dumps([]))
    files.write_hdf5(tmp_path / "other.h5", {"weights": np.zeros(3)})
    for name, message in {
        "nothing": "does not exist",
        "empty": "is empty",
        "notes.h5": "in no known format",
        "folder": "in no known format",
        "demos.pkl": "_demos.hdf5",
        "other.h5": "it holds weights",
    }.items():
        assert message in refused(tmp_path / name, status=2)
    source = files.d4rl(tmp_path / "a")
    assert "action_key does not apply" in refused(source, "--action-key", "a", status=2)
    assert "steps: " in refused(source, "--steps", "0", status=2)
    assert "Did you mean 'CartPole-v1'" in refused(source, "--env", "Cartpole-v1", status=2)


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_pickle_in_an_npz_is_run(tmp_path):
    planted = np.array([Planted(tmp_path / "ran")] * 7)
    assert len(imported(files.imitation(tmp_path / "a.npz", infos=planted))) == 2
    assert "pickled objects" in refused(files.imitation(tmp_path / "b.npz", obs=planted))
    assert not (tmp_path / "ran").exists()


def test_hdf5_data_must_be_in_the_file(tmp_path):
    other = files.d4rl(tmp_path / "other")
    linked = files.d4rl(tmp_path / "a", rewards=h5py.ExternalLink(other, "rewards"))
    assert "rewards is a link" in refused(linked)
    source = files.d4rl(tmp_path / "b", rewards=None)
    with h5py.File(source, "a") as file:
        file.create_dataset("rewards", (5,), float, chunks=(2,))[:2] = 1
    assert "rewards was not written to its end" in refused(source)
    with h5py.File(source, "a") as file:
        del file["rewards"]
        file.create_dataset("rewards", (5,), float, external=[(other, 0, 40)])
    assert "keeps its data in another file" in refused(source)


@pytest.mark.parametrize("shape", [(10**13, 1), (5, 10**12)])
def test_a_vast_array_is_refused_before_it_is_allocated(tmp_path, shape):
    source = files.d4rl(tmp_path / "a", observations=None)
    with h5py.File(source, "a") as file:
        file.create_dataset("observations", shape, np.float32, chunks=(1, 1))
    assert "over the limit" in refused(source, status=2)

    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    source = files.imitation(tmp_path / "b.npz", obs=None)
    with zipfile.ZipFile(source, "a") as archive:
        archive.writestr("obs.npy", header.getvalue())
    assert "over the limit" in refused(source, status=2)


def test_the_destination_is_never_overwritten(tmp_path):
    source, first = files.d4rl(tmp_path / "a"), imported(files.d3rlpy(tmp_path / "b"))
    for destination in (first.path, source):
        outcome = call("data", "import", source, destination)
        assert (outcome.status, "already exists" in outcome.stderr) == (2, True)
    assert open_dataset(first.path).digest == first.digest
    (tmp_path / "empty").mkdir()
    assert call("data", "import", source, tmp_path / "empty").status == 0


def test_ctrl_c_leaves_nothing_behind(tmp_path, monkeypatch):
    source, close = files.d4rl(tmp_path / "a"), DatasetWriter.close

    def interrupted(writer):
        close(writer)
        raise KeyboardInterrupt

    monkeypatch.setattr(DatasetWriter, "close", interrupted)
    assert call("data", "import", source, tmp_path / "b").status == 130
    assert list(tmp_path.iterdir()) == [source]


def test_a_million_steps_are_streamed(tmp_path):
    observations = np.zeros((1_000_000, 32), np.float32)
    source = files.d4rl(tmp_path / "a", [1000] * 1000, observations=observations)
    tracemalloc.start()
    try:
        dataset = imported(source)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        source.unlink()
    assert dataset.lengths.sum() == 1_000_000
    assert peak < observations.nbytes / 4


def test_the_check_before_a_run_imports_nothing_heavy(tmp_path):
    code = (
        "import sys, pathlib; import demoflow.artifacts.interop.sb3.files;"
        "from demoflow.artifacts.interop.source_checks import check_sources, ImportOptions;"
        "check_sources([pathlib.Path(sys.argv[1])], ImportOptions());"
        "print({'torch', 'zarr', 'pyarrow'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, files.d4rl(tmp_path / "a")]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "set()\n"
