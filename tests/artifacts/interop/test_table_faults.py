"""Tables that could be read wrongly: each gives the right steps, or is refused with its cause."""

import shlex

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from foreign_files import imported, refused, seen
from gymnasium.spaces import Discrete
from projects import call

from demoflow.artifacts import open_dataset, pyfunc, save_policy
from demoflow.artifacts.interop.tables import series
from demoflow.rl_core import InputError, fit

XU = ("--observation-keys", "x", "--action-key", "u")
TIMED = (*XU, "--time-key", "t")


def write(path, **columns):
    """Unless they are given, x counts the rows and u is constant."""
    size = max(len(values) for values in columns.values() if not np.isscalar(values))
    frame = pd.DataFrame({"x": range(size), "u": 0.5} | columns)
    path.parent.mkdir(parents=True, exist_ok=True)
    frame.to_parquet(path) if path.suffix == ".parquet" else frame.to_csv(path, index=False)
    return path


def runs(*lengths):
    return [part.tolist() for part in np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])]


def test_only_folders_below_the_source_are_columns_and_none_overwrites_one(tmp_path):
    source = write(tmp_path / "unit=7/gain=0.5/log.parquet", unit=[1, 2, 3], gain=[4, 5, 6])
    keys = (*XU, "--episode-key", "unit", "--reward-key", "gain")
    assert imported(tmp_path / "unit=7", *keys).returns().tolist() == [4, 5, 6]
    assert imported(source, *keys).returns().tolist() == [4, 5, 6]
    lone = write(tmp_path / "gain=0.5/log.parquet", x=[1, 2])
    assert "no key 'gain'" in refused(lone, *XU, "--reward-key", "gain", status=2)


def test_every_shard_is_read_once_or_named(tmp_path):
    logs = tmp_path / "logs"
    for i, name in enumerate(["day1.csv", "day2.parquet", "day3.txt"]):
        write(logs / name, x=[2 * i, 2 * i + 1])
    for copy in ("day1.parquet", "day1 (1).csv"):
        write(logs / copy, x=[0, 1])
    (logs / "README.txt").write_text("Logs of\nthe rig")
    (logs / "day4.csv").touch()
    assert seen(imported(logs, *XU)) == runs(2, 2, 2)
    for name, data, status in [
        ("day5.xlsx", b"PK\x03\x04", 2),
        ("day5.parquet", b"PAR1 so far", 1),
        ("summary.csv", b"a,b\n1,2\n", 2),
    ]:
        (logs / name).write_bytes(data)
        assert name in refused(logs, *XU, status=status)
        (logs / name).unlink()


@pytest.mark.parametrize("word", ["sauce™", "ΔT", "≥5%", "A→B", "é", "Ω", "№1", "€"])
def test_valid_utf8_is_utf8(tmp_path, word):
    source = write(tmp_path / "log.csv", x=[word, "0 plain"])
    assert imported(source, *XU).schema.observations[0].categories == ("0 plain", word)


def test_an_accent_is_the_same_as_a_character_of_its_own(tmp_path):
    source = write(tmp_path / "log.csv", x=["café", "cafe\u0301", "tea"])
    assert seen(imported(source, *XU)) == [[0, 0, 1]]


def test_an_encoding_may_show_only_late_in_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr("demoflow.artifacts.interop.tables.csv_file.BLOCK", 64)
    (tmp_path / "log.csv").write_bytes(("x,u\n" + "a,1\n" * 300 + "café,0\n").encode("cp1252"))
    dataset = imported(tmp_path / "log.csv", *XU)
    assert dataset.schema.observations[0].categories == ("a", "café")


@pytest.mark.parametrize("alone", [True, False])
@pytest.mark.parametrize("line", ["{0},{1},{2}", "{0},{2},{1}"])
def test_no_value_comes_from_an_unfinished_row(tmp_path, alone, line):
    rows = [("u", "x", "mode"), *(("0.5", f"{i}.25", "jam") for i in range(12))]
    whole = "".join(line.format(*row) + "\n" for row in rows).encode()
    stump = line.format("0.5", "12.25", "crème").encode()
    (logs := tmp_path / "logs").mkdir()
    if not alone:
        (logs / "1.csv").write_bytes(whole.replace(b".25", b".75"))
    for size in (2, 7, len(stump) - 3, len(stump) - 1):
        (logs / "2.csv").write_bytes(whole + stump[:size])
        dataset = imported(logs, "--action-key", "u")
        assert dataset.lengths.tolist() == [12] * (2 - alone)
        assert dataset.observation_space["mode"] == Discrete(1)
        assert "2.csv is unfinished" in dataset.stderr


def test_thousands_of_columns_import_and_the_limit_is_named(tmp_path):
    values = np.random.default_rng(0).integers(0, 99, (3, 5001)) / 4
    frame = pd.DataFrame(values).add_prefix("s")
    frame.iloc[:, :2000].to_csv(tmp_path / "wide.csv", index=False)
    dataset = imported(tmp_path / "wide.csv", "--action-key", "s0")
    assert dataset[0].observations.tolist() == values[:, 1:2000].tolist()
    frame.to_csv(tmp_path / "wider.csv", index=False)
    assert "limit of 5,000" in refused(tmp_path / "wider.csv", "--action-key", "s0", status=2)


def test_structs_and_nested_lists(tmp_path):
    states = [{"arm": {"angle": i}, "grid": [[i, 1], [2, 3]]} for i in (0.0, 1.0, 2.0)]
    table = pa.table({"obs": states[:2], "new_obs": states[1:], "u": [0.5, 1], "T": [7, 8]})
    pq.write_table(table.append_column("t", [[1, 0]]), source := tmp_path / "log.parquet")
    keys = ("--observation-keys", "obs", "--next-observation-keys", "new_obs", "--action-key", "u")
    (episode,) = imported(source, *keys)
    assert episode.observations["arm.angle"].tolist() == [[0], [1], [2]]
    assert episode.observations["grid"][2].tolist() == [2, 1, 2, 3]
    flat = imported(source, "--observation-keys", "obs.arm.*,T,t", "--action-key", "u")
    assert seen(flat) == [[0, 7, 1, 1, 8, 0]]


STATES, REWARDS = np.random.default_rng(0).normal(size=(2, 21)).round(3)
LEAKS = {
    **dict.fromkeys(["next_obs", "new_obs", "obs_next", "obs_tp1", "nextObs", "obs'"], STATES[1:]),
    "measured": STATES[1:],
    "G": [REWARDS[t:20] @ 0.9 ** np.arange(20 - t) for t in range(20)],
    "returns_to_go": np.ones(20),
    "is_success": np.ones(20),
}


@pytest.mark.parametrize("name", LEAKS)
def test_the_future_is_refused_with_a_command_that_leaves_it_out(tmp_path, name):
    columns = {"obs": STATES[:20], name: LEAKS[name], "done": np.arange(20) == 19}
    pd.DataFrame(columns | {"u": 0.5, "r": REWARDS[:20]}).to_csv(tmp_path / "a.csv", index=False)
    keys = ("--action-key", "u", "--reward-key", "r")
    outcome = call("data", "import", tmp_path / "a.csv", tmp_path / "a", *keys)
    assert outcome.status == 2 and f"'{name}'" in outcome.stderr
    command = outcome.stderr.splitlines()[-1].replace("DEST", str(tmp_path / "a"))
    assert call(*shlex.split(command)[1:]).status == 0
    (episode,) = open_dataset(tmp_path / "a")
    np.testing.assert_allclose(episode.observations[:20], STATES[:20, None], rtol=1e-6)
    assert episode.terminated and episode.has_last_observation == ("obs" in name.lower())


def test_the_past_is_no_leak_and_a_pattern_may_be_one(tmp_path):
    past = write(tmp_path / "a.csv", x=STATES[1:], prev_x=STATES[:-1], return_temp=REWARDS[1:])
    assert imported(past, "--action-key", "u").observation_space.shape == (3,)
    source = write(tmp_path / "b.csv", x=STATES[:-1], x_next=STATES[1:])
    outcome = call("data", "import", source, tmp_path / "b", "--observation-keys", "x*", *XU[2:])
    assert outcome.status == 2 and "--next-observation-keys x_next" in outcome.stderr
    assert imported(source, "--observation-keys", "x,x_next", *XU[2:]).lengths.tolist() == [20]


@pytest.mark.parametrize(
    ("starts", "lengths"),
    [
        (None, [3, 3, 3]),
        ((0, 3, 6), [9]),
        ((0, 0, 0), [3, 3, 3]),
        ((0, 0.3, 0.6), [3, 3, 3]),
        ((0, 3, 50), [6, 3]),
        ((0, 0, 3), [3, 3, 3]),  # the third could go on from either
    ],
)
def test_files_are_cut_apart_unless_the_clock_runs_on(tmp_path, starts, lengths):
    for i, start in enumerate(starts or (0, 0, 0)):
        write(tmp_path / f"logs/{i}.csv", x=np.arange(3) + 3 * i, t=np.arange(3) + start)
    assert seen(imported(tmp_path / "logs", *(TIMED if starts else XU))) == runs(*lengths)


def test_episode_ids_are_found_and_may_start_again_in_each_file(tmp_path):
    for i in range(2):
        write(tmp_path / f"logs/{i}.csv", x=np.arange(6) + 6 * i, episode=[0, 0, 0, 1, 1, 1])
    dataset = imported(tmp_path / "logs", *XU)
    assert seen(dataset) == runs(3, 3, 3, 3) and "taken to be episode" in dataset.stderr


AUTUMN = pd.date_range("2024-10-27 01:00", periods=30, freq="7min", tz="Europe/Berlin")
CLOCKS = {
    "a reset": ([*range(6), *range(4)], [6, 4]),
    "a reset between the old times": ([*range(6), *np.arange(6) + 0.5], [6, 6]),
    "a reset that runs up to the start": ([*range(5, 10), *range(5)], [5, 5]),
    "daylight saving": (AUTUMN.tz_localize(None), [18, 12]),
    "daylight saving, with offsets": (AUTUMN, [30]),
    "midnight": ([f"{hour % 24:02}:00" for hour in range(20, 30)], [4, 6]),
    "a stamp too early": ([*range(8), 2.5, *range(9, 14)], [8, 1, 5]),
    "a stamp just past the end": ([*range(8), 14, *range(9, 14)], [8, 1, 5]),
    "an uneven clock's reset": ([5, 6, 9, 9.5, 14, 16, 1, 5.5, 7, 8, 12], [6, 5]),
    "a counter in short episodes": ([0, 1, 2] * 10, [3] * 10),
}


@pytest.mark.parametrize("how", CLOCKS)
def test_rows_in_order_stay_so_whatever_the_clock_does(tmp_path, how):
    times, lengths = CLOCKS[how]
    assert sorted(seen(imported(write(tmp_path / "log.csv", t=times), *TIMED))) == runs(*lengths)


@pytest.mark.parametrize("order", [[0, 1, 2, 4, 3, 5, 6, 7], [0, 2, 3, 4, 5, 6, 1, 7]])
def test_rows_that_were_written_late_are_put_in_place(tmp_path, order):
    assert seen(imported(write(tmp_path / "log.csv", t=order, x=order), *TIMED)) == runs(8)


@pytest.mark.parametrize("key", ["--time-key", "--episode-key"])
def test_a_dropped_row_cuts_its_episode_though_its_time_or_unit_is_what_it_lacks(tmp_path, key):
    values = [0, 1, None, 5, 5.5] if key == "--time-key" else [1, 1, None, 1, 1]
    dataset = imported(write(tmp_path / "log.csv", k=values), *XU, key, "k", "--missing", "drop")
    assert seen(dataset) == [[0, 1], [3, 4]]


def test_episodes_are_cut_at_flags_and_at_gaps(tmp_path):
    source = write(tmp_path / "log.csv", t=[0, 1, 2, 3, 4, 900, 901], end=[0, 1, 0, 0, 0, 0, 1])
    dataset = imported(source, *TIMED, "--terminated-key", "end")
    assert seen(dataset) == runs(2, 3, 2)
    assert dataset.endings.tolist() == ["terminated", "truncated", "terminated"]


def test_time_outs_in_one_flag_are_told_apart_through_gaps_too(tmp_path):
    done = np.concatenate([np.arange(n) == n - 1 for n in (20, 7, 20, 20, 20, 20, 20)])
    time = np.arange(len(done)) + 100 * (np.arange(len(done)) > 30)
    dataset = imported(write(tmp_path / "a.csv", t=time, d=done), *TIMED, "--terminated-key", "d")
    assert dataset.lengths[:4].tolist() == [20, 7, 4, 16]
    assert dataset.endings.tolist() == ["truncated", "terminated", *["truncated"] * 6]
    named = write(tmp_path / "c.csv", terminated=done)
    assert set(imported(named, *XU).endings) == {"terminated"}
    both = write(tmp_path / "b.csv", done=[0, 1, 0, 1], timeout=[0, 0, 0, 1])
    assert imported(both, *XU).endings.tolist() == ["terminated", "truncated"]


def test_time_outs_that_no_flag_marks_are_found_where_the_observations_jump(tmp_path):
    walks = np.random.default_rng(0).normal(size=(8, 30, 3))
    walks[:, 0] *= 50
    arrays = {"observations": walks.cumsum(axis=1).reshape(-1, 3), "actions": np.full(240, 0.5)}
    np.savez(tmp_path / "a.npz", **arrays, terminals=np.zeros(240))
    dataset = imported(tmp_path / "a.npz")
    assert (dataset.lengths.tolist(), set(dataset.endings)) == ([30] * 8, {"truncated"})


def test_a_long_series_is_read_in_whole_episodes(tmp_path, monkeypatch):
    monkeypatch.setattr(series, "BATCH_ROWS", 2048)
    monkeypatch.setattr(series, "MAX_BYTES", 1)
    source = write(tmp_path / "log.csv", done=np.arange(6000) % 300 == 299)
    assert seen(imported(source, *XU, "--terminated-key", "done")) == runs(*[300] * 20)


def test_a_reward_in_a_closing_row_is_kept_unless_all_are_a_row_late(tmp_path):
    keys = (*XU, "--reward-key", "r")
    bonus = write(tmp_path / "a.csv", u=[0.5, 0.5, None], r=[1, 2, 10])
    assert imported(bonus, *keys)[0].rewards.tolist() == [1, 12]
    late = write(tmp_path / "b.csv", u=[0.5, 0.5, None], r=[0, 1, 2])
    assert "a row late" in refused(late, *keys, status=2)


ALLOWED = np.array([[1, 0, 1, 0], [0, 1, 1, 1], [1, 1, 0, 0]])
MASKS = {
    "a list": ({"action_mask": [str(row) for row in ALLOWED]}, ()),
    "numbered": ({f"mask_{i}": ALLOWED[:, i] == 1 for i in (2, 0, 1, 3)}, ()),
    "legal actions": ({"legal_actions": ALLOWED.tolist()}, ()),
    "named": ({"ok": ALLOWED.tolist()}, ("--observation-keys", "x,action_mask=ok")),
    "a slice": (
        {"o": np.c_[:3, ALLOWED].tolist()},
        ("--observation-keys", "o[0],action_mask=o[1:]"),
    ),
    "not listed": ({"action_mask": ALLOWED.tolist()}, ("--observation-keys", "x")),
}


@pytest.mark.parametrize("how", MASKS)
def test_a_mask_is_a_part_of_the_observation(tmp_path, how):
    columns, keys = MASKS[how]
    dataset = imported(write(tmp_path / "a.csv", u=[2, 1, 0], **columns), *XU[2:], *keys)
    assert dataset.action_space == Discrete(4)
    assert type(dataset.observation_space["action_mask"]).__name__ == "ActionMask"
    assert dataset[0].observations["action_mask"].tolist() == ALLOWED.tolist()
    assert dataset[0].observations["observation"].tolist() == [[0], [1], [2]]


def test_masks_of_text_actions_match_by_name_and_other_flags_are_no_masks(tmp_path):
    named = write(tmp_path / "a.csv", u=["up", "down", None], can_up=[1, 0, 0], can_down=[0, 1, 0])
    masks = imported(named, *XU)[0].observations["action_mask"]
    assert masks.tolist() == [[0, 1], [1, 0], [1, 1]]
    sensors = write(tmp_path / "b.csv", u=[0, 1], valid_0=[0, 1], valid_1=[1, 0])
    assert imported(sensors, *XU[2:]).observation_space.shape == (3,)
    wrong = write(tmp_path / "c.csv", u=[0, 1], action_mask=[[1, 0], [0, 0]])
    assert "mask forbids" in refused(wrong, *XU)
    indices = write(tmp_path / "d.csv", u=[0, 1], legal_actions=[[0, 2], [1, 2]])
    assert "0 or 1 for each action" in refused(indices, *XU, status=2)


def test_an_env_decides_whether_a_mask_is_used(tmp_path):
    source = write(tmp_path / "a.csv", u=[0, 1], action_mask=[[1, 1, 0, 0, 0, 0]] * 2)
    assert imported(source, *XU, "--env", "Taxi-v4").observation_space == Discrete(500)


def served(source, *keys):
    """A model trained on the table, as MLflow loads it."""
    policy = fit("bc", imported(source, *keys), updates=60, lr=0.01)
    save_policy(policy, source.with_suffix(""))
    return pyfunc._load_pyfunc(str(source.with_suffix("")))


def test_a_model_takes_categories_that_pandas_reads_as_numbers_unless_two_are_equal(tmp_path):
    source = write(tmp_path / "a.csv", x=["007", "012", "1.50"] * 20, u=["go", "stop", "wait"] * 20)
    model, frame = served(source, *XU, "--category-keys", "x"), pd.read_csv(source)
    assert model.predict(frame)["u"].tolist() == frame["u"].tolist()
    with pytest.raises(InputError, match=r"'x' holds '8'\. The logs had only: 1\.50, 007, 012"):
        model.predict(pd.DataFrame({"x": [8]}))
    source = write(tmp_path / "b.csv", x=["007", "7"] * 30, u=["go", "stop"] * 30)
    model = served(source, *XU, "--category-keys", "x")
    assert model.predict(pd.read_csv(source, dtype=str))["u"].tolist() == ["go", "stop"] * 30
    with pytest.raises(InputError, match="may be 007 or 7"):
        model.predict(pd.read_csv(source))


def test_a_model_of_categories_alone_takes_their_names_or_their_codes(tmp_path):
    source = write(tmp_path / "a.csv", x=["a", "b"] * 30, y="c", u=["go", "stop"] * 30)
    model = served(source, *XU[2:])
    assert model.predict([{"y": "c", "x": "B"}])["u"].tolist() == ["stop"]
    assert model.predict({"x": [1, 0], "y": [0, 0]}).tolist() == [1, 0]


def test_a_model_takes_lists_structs_and_names_that_differ_in_case_in_any_order(tmp_path):
    values = np.random.default_rng(0).normal(size=(20, 6)).astype(np.float32)
    frame = pd.DataFrame({"T": values[:, 0], "t": values[:, 1], "o": list(values[:, 1:5])})
    frame = frame.assign(s=[{"angle": angle} for angle in values[:, 5]], u=list(values[:, :2]))
    frame.to_parquet(source := tmp_path / "a.parquet")
    model = served(source, "--observation-keys", "T,t,o[1:],s.*", "--action-key", "u")
    assert model.policy.schema.observations[0].names == (
        "T",
        "t",
        "o[1]",
        "o[2]",
        "o[3]",
        "s.angle",
    )
    assert model.predict(frame.iloc[:, ::-1])["u"].tolist() == model.predict(values).tolist()
    with pytest.raises(InputError, match="'t' is missing"):
        model.predict(frame.drop(columns="t"))


def test_a_policy_from_a_masked_table_is_served_no_forbidden_action(tmp_path):
    logged = np.tile(np.arange(3), 20)
    source = write(tmp_path / "a.csv", x=logged, u=logged, action_mask=[[1, 1, 1]] * 60)
    model = served(source, *XU[2:])
    frame = pd.read_csv(source)
    assert model.predict(frame)["u"].tolist() == logged.tolist()
    frame["action_mask"] = [(np.arange(3) != action).tolist() for action in logged]
    assert (model.predict(frame)["u"] != logged).all()
