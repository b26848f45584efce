"""The formats that are columns of an HDF5 or .npz file."""

import foreign_files as files
import numpy as np
import pytest
from foreign_files import counting, imported, refused, seen

from demoflow.artifacts.interop.reading import arrays


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that episodes straddle the blocks, as they do in a real file."""
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 16)


def with_value(values, place, value):
    values = np.array(values, np.float32)
    values[place] = value
    return values


def test_d4rl_makes_no_step_from_one_episode_into_the_next(tmp_path):
    dataset = imported(files.d4rl(tmp_path / "a", terminals=np.zeros(5)))
    assert seen(dataset) == [[0, 1, 2], [100, 101]]
    assert [e.rewards.tolist() for e in dataset] == [[1, 2, 3], [4, 5]]
    assert dataset.endings.tolist() == ["truncated", "unknown"]
    assert not any(episode.has_last_observation for episode in dataset)
    assert "middle of an episode" in dataset.stderr


def test_d4rl_takes_columns_floats_extras_and_next_observations(tmp_path):
    source = files.d4rl(
        tmp_path / "a",
        next_observations=counting([3, 2]) + 1,
        rewards=np.ones((5, 1)),
        terminals=np.array([[0], [0], [0], [0], [1.0]]),
        timeouts=np.array([0, 0, 1.0, 0, 1]),
        **{"infos/qpos": np.zeros((5, 2)), "metadata/algorithm": "SAC"},
    )
    dataset = imported(source)
    assert seen(dataset) == [[0, 1, 2, 3], [100, 101, 102]]
    assert dataset.endings.tolist() == ["truncated", "terminated"]


def test_d4rl_infos_need_not_be_a_group(tmp_path):
    assert imported(files.d4rl(tmp_path / "a", infos=np.zeros(5))).successes == [None, None]


def test_d4rl_without_timeouts_is_cut_at_the_step_limit(tmp_path):
    terminals = np.arange(8) == 1
    source = files.d4rl(tmp_path / "a", [2, 4, 2], terminals=terminals, timeouts=None)
    dataset = imported(source, "--max-episode-steps", 4)
    assert seen(dataset) == [[0, 1], [100, 101, 102, 103], [200, 201]]
    assert dataset.endings.tolist() == ["terminated", "truncated", "unknown"]
    assert "no `timeouts`" in refused(source, status=2)

    unmarked = {"terminals": np.zeros(450), "timeouts": None, "observations": np.zeros((450, 3))}
    source = files.d4rl(tmp_path / "b", [450], **unmarked)
    assert imported(source, "--env", "Pendulum-v1").lengths.tolist() == [200, 200, 50]


def test_d4rl_without_timeouts_is_cut_where_the_observations_jump(tmp_path):
    source = files.d4rl(tmp_path / "a", timeouts=None, next_observations=counting([3, 2]) + 1)
    assert seen(imported(source)) == [[0, 1, 2, 3], [100, 101, 102]]


def test_d3rlpy_keeps_its_order_past_ten_episodes(tmp_path):
    dataset = imported(files.d3rlpy(tmp_path / "a", [2] * 12))
    assert seen(dataset) == [[100 * i, 100 * i + 1] for i in range(12)]
    assert dataset.endings.tolist() == ["truncated", "terminated"] * 6
    assert dataset[0].actions.tolist() == [0, 1]


def test_d3rlpy_tuple_observations(tmp_path):
    parts = {"observations_0": None, "observations_0_0": counting([3])}
    source = files.d3rlpy(tmp_path / "a", [3], observations_0_1=np.ones((3, 2)), **parts)
    first, second = imported(source)[0].observations
    assert (first.tolist(), second.shape) == ([[0], [1], [2]], (3, 2))


def test_d3rlpy_before_version_2(tmp_path):
    old = {"timeouts": None, "episode_terminals": np.array([0, 0, 1, 0, 1.0])}
    dataset = imported(files.d4rl(tmp_path / "a", actions=np.array([0, 2, 1, 0, 1.0]), **old))
    assert dataset.endings.tolist() == ["truncated", "terminated"]
    assert str(dataset.action_space) == "Discrete(3)"


def test_imitation_endings_are_unknown_until_the_limit_is_given(tmp_path):
    source = files.imitation(tmp_path / "a.npz", [3, 2, 1], terminal=np.array([True, True, False]))
    dataset = imported(source)
    assert seen(dataset) == [[0, 1, 2, 3], [100, 101, 102], [200, 201]]
    assert dataset.endings.tolist() == ["unknown"] * 3
    told = imported(source, "--max-episode-steps", 3)
    assert told.endings.tolist() == ["truncated", "terminated", "unknown"]
    assert "Episode 0 has 3 steps" in refused(source, "--max-episode-steps", 2, status=2)


def test_imitation_with_one_episode_no_rewards_and_columns_stored_first(tmp_path):
    observations = np.asfortranarray(np.arange(8.0).reshape(4, 2))
    dataset = imported(files.imitation(tmp_path / "a.npz", [3], rews=None, obs=observations))
    assert dataset[0].observations.tolist() == observations.tolist()
    assert dataset[0].rewards is None


def test_stable_baselines(tmp_path):
    dataset = imported(files.stable_baselines(tmp_path / "a.npz"))
    assert seen(dataset) == [[0, 1, 2], [100, 101]]
    assert [e.actions.tolist() for e in dataset] == [[0, 1, 0], [1, 0]]
    assert dataset.endings.tolist() == ["unknown"] * 2


def test_di_engine_envs_that_take_turns_stay_apart_where_their_states_meet(tmp_path):
    # The second env starts again in state 5, just as the first is about to be there.
    first = [(1, 2, 0), (2, 3, 0), (3, 5, 0), (5, 6, 1)]
    second = [(7, 8, 0), (8, 9, 1), (5, 4, 0), (4, 3, 0)]
    rows = [row for pair in zip(first, second, strict=True) for row in pair]
    dataset = imported(files.di_engine(tmp_path / "a", rows), "--max-episode-steps", 4)
    assert seen(dataset) == [[7, 8, 9], [1, 2, 3, 5, 6], [5, 4, 3]]
    assert [e.rewards.tolist() for e in dataset] == [[1, 3], [0, 2, 4, 6], [5, 7]]
    assert dataset.endings.tolist() == ["terminated", "truncated", "unknown"]
    assert "1 of its 3 episodes are unfinished" in dataset.stderr


def test_di_engine_rows_in_no_fixed_order_are_chained(tmp_path):
    rows = [(1, 2, 0), (2, 3, 0), (11, 12, 0), (21, 22, 1), (12, 13, 0), (3, 4, 1), (13, 14, 1)]
    dataset = imported(files.di_engine(tmp_path / "a", rows))
    assert seen(dataset) == [[21, 22], [1, 2, 3, 4], [11, 12, 13, 14]]
    assert dataset.endings.tolist() == ["unknown"] * 3


@pytest.mark.parametrize(
    ("write", "changes", "message"),
    [
        (files.d4rl, {"rewards": [1, 2, 3, 4, np.nan]}, "Episode 1, step 1: rewards holds NaN"),
        (
            files.d4rl,
            {"observations": with_value(counting([3, 2]), 3, np.nan)},
            "Episode 1, step 0: the observation holds NaN",
        ),
        (
            files.d4rl,
            {"actions": with_value(counting([3, 2]) / 7, 2, np.inf)},
            "Episode 0, step 2: the action holds inf",
        ),
        (files.d4rl, {"actions": np.zeros((4, 1))}, "Episode 1, step 1: actions has 4 rows"),
        (files.d4rl, {"terminals": [0, 0, 0, np.nan, 1]}, "Episode 1, step 0: terminals holds nan"),
        (files.d4rl, {"rewards": np.zeros((5, 2))}, "not one number in each row"),
        (files.d4rl, {"rewards": None}, "rewards is missing"),
        (
            files.d4rl,
            {"next_observations": with_value(counting([3, 2]) + 1, 3, 7)},
            "Episode 1, step 0: next_observations is not the next row",
        ),
        (files.d3rlpy, {"observations_1": np.zeros((1, 1))}, "Episode 1, step 1: observations has"),
        (files.d3rlpy, {"observations_1": np.zeros((3, 1))}, "Episode 1, step 2: observations has"),
        (files.d3rlpy, {"observations_1": np.zeros((2, 5))}, "Episode 1: its observations"),
        (files.d3rlpy, {"num_episodes": 10**15}, "actions_2 is missing"),
        (files.d3rlpy, {"num_episodes": 1}, "num_episodes is 1"),
        (files.imitation, {"obs": counting([3, 2])}, "Episode 1, step 1: obs has 5 rows"),
        (files.imitation, {"indices": np.array([7])}, "Episode 1: indices"),
        (files.imitation, {"indices": np.array([3, 3])}, "Episode 1: indices"),
        (files.imitation, {"terminal": np.ones(3, bool)}, "2 episodes but 3 terminal flags"),
        (files.stable_baselines, {"episode_returns": [3, 5.0]}, "Episode 1: its rewards sum to 2"),
        (files.stable_baselines, {"episode_returns": [3, 2, 9.0]}, "Episode 2: episode_starts"),
        (files.stable_baselines, {"obs": np.array(["1.jpg"] * 5)}, "obs holds <U5"),
    ],
)
def test_an_inconsistent_file_is_refused_at_its_fault(tmp_path, write, changes, message):
    assert message in refused(write(tmp_path / "a.npz", **changes))


@pytest.mark.parametrize(
    "write", [files.d4rl, files.d3rlpy, files.imitation, files.stable_baselines]
)
def test_a_file_cut_short_is_refused(tmp_path, write):
    source = write(tmp_path / "a.npz")
    source.write_bytes(source.read_bytes()[:-30])
    assert "cut short" in refused(source)


def test_a_flipped_bit_in_an_npz_is_refused(tmp_path):
    observations, source = np.full((5001, 1), 7.25), tmp_path / "a.npz"
    np.savez(source, obs=observations, acts=np.zeros(5000), indices=[], terminal=[True])
    data = bytearray(source.read_bytes())
    data[data.index(observations[:2].tobytes())] ^= 1
    source.write_bytes(data)
    assert "CRC" in refused(source)
