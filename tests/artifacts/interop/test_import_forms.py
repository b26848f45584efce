"""The same data, listed or given in another way, and an import that is killed."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from random import Random

import foreign_files as files
import numpy as np
import pytest
from foreign_files import imported, refused
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from hypothesis import example, given, settings
from hypothesis import strategies as st
from projects import DEMOFLOW, call

from demoflow.artifacts import open_dataset
from demoflow.rl_core import InputError, fit

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=12)
COLUMNS = "--episode-key=unit", "--observation-keys=x", "--action-key=u"


def aloha(folder, *numbers):
    folder.mkdir()
    for number in numbers:
        rows = files.counting([3]) + 100 * number
        arrays = {"observations/qpos": rows, "action": rows + 0.5}
        files.write_hdf5(folder / f"episode_{number}.hdf5", arrays)
    return folder


def shards(folder, *numbers):
    folder.mkdir()
    for number in numbers:
        rows = "".join(f"{number},{100 * number + t},{t}.5\n" for t in range(3))
        (folder / f"{number}.csv").write_text("unit,x,u\n" + rows)
    return folder


def repeat(source, way, place):
    """The source, or a part of it, under another name."""
    copy = shutil.copytree if source.is_dir() else shutil.copy
    if way == "part" and source.name in ("aloha", "shards"):
        return min(source.iterdir())
    if way == "copy":
        return Path(copy(source, place))
    if way == "link":
        place.symlink_to(source)
        return place
    return source.parent / ".." / source.parent.name / source.name if way == "dots" else source


@seeded
@given(
    st.sampled_from([files.d4rl, files.imitation, files.diffusion_policy, aloha, shards]),
    st.lists(st.sampled_from(["same", "dots", "link", "copy", "part"]), min_size=1, max_size=3),
    st.randoms(),
)
@example(files.d4rl, ["link"], Random(0))
@example(shards, ["link"], Random(0))
def test_a_source_that_is_listed_again_is_read_once(write, ways, random):
    with tempfile.TemporaryDirectory() as name:
        folder, sharded = Path(name), write in (aloha, shards)
        source = write(folder / write.__name__, 0, 1) if sharded else write(folder / "a.npz")
        options = COLUMNS * (write is shards)
        listed = [source, *(repeat(source, way, folder / f"r{i}") for i, way in enumerate(ways))]
        random.shuffle(listed)
        outcome = call("data", "import", *listed, folder / "twice", *options, "--json")
        assert outcome.json["digest"] == imported(source, *options).digest


@pytest.mark.parametrize("write", [aloha, shards])
def test_folders_that_overlap_give_each_file_once(tmp_path, write):
    options = COLUMNS * (write is shards)
    both = imported([write(tmp_path / "a", 0, 1), write(tmp_path / "b", 1, 2)], *options)
    assert both.digest == imported(write(tmp_path / "all", 0, 1, 2), *options).digest


@seeded
@given(st.permutations(range(3)), st.lists(st.sampled_from(["u1", "f4", "f8"]), min_size=3))
def test_sources_in_another_order_give_the_same_spaces_and_episodes(order, dtypes):
    def content(dataset):
        episodes = [(e.observations.tolist(), e.actions.tolist(), e.ending) for e in dataset]
        return dataset.observation_space, dataset.action_space, sorted(episodes)

    with tempfile.TemporaryDirectory() as name:
        paths = [
            files.d4rl(
                Path(name, str(i)),
                observations=(files.counting([3, 2]) + i / 3).astype(dtypes[i]),
                actions=np.arange(5) % (i + 2),
            )
            for i in range(3)
        ]
        assert content(imported([paths[i] for i in order])) == content(imported(paths))


def test_a_column_that_one_source_lacks_is_not_dropped_unasked(tmp_path):
    plain = files.diffusion_policy(tmp_path / "a")
    judged = files.diffusion_policy(tmp_path / "b", [2], success=np.array([0, 1]))
    assert imported(judged)[0].extras["success"].tolist() == [0, 1]
    assert f"{plain} has no success" in refused([judged, plain], status=2)
    assert imported([judged, plain], "--skip-missing").lengths.tolist() == [2, 3, 2]


STEP = np.arange(240)
TICKS = np.stack([1000 + 8 * STEP, 2909 - STEP], axis=1)


@pytest.mark.filterwarnings("ignore:The action space")
@pytest.mark.parametrize(
    ("actions", "space"),
    [
        (TICKS, Box(-np.inf, np.inf, (2,))),
        (TICKS[:, 1:], Box(-np.inf, np.inf, (1,))),
        (STEP[:, None] % 2, Discrete(2)),
        (STEP[:, None] % 2.0, Discrete(2)),
        (STEP % 3 - 1, Discrete(3, start=-1)),
        (STEP % 100, Discrete(100)),
        (np.stack([STEP % 2, STEP % 3], axis=1), MultiDiscrete([2, 3])),
        (TICKS > 2800, MultiBinary(2)),
        (np.float32(STEP[:, None] / 239), Box(-np.inf, np.inf, (1,))),
    ],
)
def test_fit_and_an_import_guess_the_same_spaces(tmp_path, actions, space):
    arrays = {"observations": np.float32(TICKS), "actions": actions}
    policy = fit("bc", arrays, updates=1, progress=False)
    dataset = imported(files.d4rl(tmp_path / "a", [120, 120], **arrays))
    stored = dataset.action_space
    if isinstance(stored, Box):  # a dataset keeps the range of its actions
        assert np.array_equal([stored.low, stored.high], [actions.min(0), actions.max(0)])
        stored = Box(-np.inf, np.inf, stored.shape)
    assert (policy.action_space, policy.observation_space) == (space, dataset.observation_space)
    assert stored == space


def test_a_tables_switches_are_discrete_actions(tmp_path):
    rows = (f"{step / 7},{step % 2},{step % 3}\n" for step in STEP)
    (table := tmp_path / "log.csv").write_text("level,pump,fan\n" + "".join(rows))
    dataset = imported(table, "--observation-keys", "level", "--action-key", "pump,fan")
    assert dataset.action_space == MultiDiscrete([2, 3])
    assert dataset[0].actions[:3].tolist() == [[0, 0], [1, 1], [0, 2]]


def test_cql_learns_a_column_of_zeros_and_ones():
    generator = np.random.default_rng(0)
    seen, actions = generator.choice([-1.0, 1.0], (200, 1)), generator.integers(2, size=(200, 1))
    rewards, terminals = 1.0 * (actions == (seen > 0)), np.ones(200)
    arrays = {"observations": seen, "actions": actions, "rewards": rewards, "terminals": terminals}
    policy = fit("cql", arrays, updates=200, lr=1e-2, hidden=[16], progress=False)
    assert policy.act([[-1], [1]]).tolist() == [0, 1]


def test_a_code_for_no_reading_among_discrete_actions_is_refused(tmp_path):
    arrays = {"observations": TICKS, "actions": np.where(STEP == 7, 65535, STEP % 4)}
    assert "such as 65535" in refused(files.d4rl(tmp_path / "a", [240], **arrays), status=2)
    with pytest.raises(InputError, match="such as 65535"):
        fit("bc", arrays)


@pytest.mark.parametrize("command", ["import", "export"])
def test_a_rerun_clears_up_after_a_kill_and_leaves_a_live_one_alone(tmp_path, command):
    episodes = {"import": 1500, "export": 400}[command]  # enough to be caught at its work
    lengths, out = [4] * episodes, tmp_path / "out"
    source = files.imitation(tmp_path / "a.npz", lengths)
    if command == "export":
        source = imported(source).path
    arguments = ["data", command, source, *["--format=minari"] * (command == "export")]

    def stopped_in_its_work(name):
        before = set(out.iterdir())
        process = subprocess.Popen([DEMOFLOW, *arguments, out / name], stderr=subprocess.DEVNULL)
        while not any(next(new.glob("*/*"), None) for new in set(out.iterdir()) - before):
            assert process.poll() is None
            time.sleep(0.002)
        os.kill(process.pid, signal.SIGSTOP)
        return process

    out.mkdir()
    live, killed = stopped_in_its_work("live"), stopped_in_its_work("killed")
    try:
        killed.kill()
        killed.wait()
        assert [path.name[0] for path in out.iterdir()] == [".", "."]
        assert call(*arguments, out / "killed").status == 0
    finally:
        os.kill(live.pid, signal.SIGCONT)
    assert live.wait() == 0
    assert sorted(path.name for path in out.iterdir()) == ["killed", "live"]
    if command == "import":
        assert open_dataset(out / "live").digest == open_dataset(out / "killed").digest


def test_a_rerun_removes_the_database_of_a_killed_import(tmp_path, monkeypatch):
    source, scratch = shards(tmp_path / "logs", *range(40)), tmp_path / "tmp"
    scratch.mkdir()
    command = [DEMOFLOW, "data", "import", source, tmp_path / "a", *COLUMNS]
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as process:
        while not any(scratch.glob("*/*/db")):
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    assert any(scratch.iterdir())
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    assert call(*command[1:]).status == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "logs", "tmp"]
    assert not any(scratch.iterdir())
