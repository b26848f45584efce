"""CSV, Parquet and plain .npz, as people save them."""

import gzip
import shlex

import numpy as np
import pandas as pd
import pytest
from foreign_files import imported, refused, seen
from gymnasium.spaces import Dict, Discrete
from projects import call

from demoflow.artifacts import open_dataset
from demoflow.artifacts.interop.tables import series

CLEAN = """\
Unit,Time,Temp (°C),Mode,Valve,Gain
A,2024-03-13 10:00:00,20.5,eco,0.25,1.5
A,2024-03-13 10:01:00,1021.25,boost,0.5,-2
A,2024-03-13 10:02:00,22,eco,,
B,2024-03-13 10:00:00,30.5,eco,0.75,4
B,2024-03-13 10:01:00,31,eco,1,8
"""
KEYS = (
    *("--episode-key", "unit", "--time-key", "time", "--observation-keys", "temp*,mode"),
    *("--action-key", "valve", "--reward-key", "gain"),
)
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "semicolons and decimal commas": GERMAN.encode(),
    "thousands": GERMAN.replace("1021,25", "1.021,25").encode(),
    "quoted thousands": CLEAN.replace("1021.25", '"1,021.25"').encode(),
    "no-break spaces": GERMAN.replace("1021,25", "1\xa0021,25").encode(),
    "padded with zeros": CLEAN.replace("eco", "eco\0\0").encode(),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 3).encode(),
    "a repeated header": "".join([HEADER, *ROWS[:3], HEADER, *ROWS[3:]]).encode(),
    "tabs": GERMAN.replace(";", "\t").encode(),
    "a title": f"Boilers, March\nExported; by a logger\n\n{GERMAN}".encode(),
    "a padded title": f"Boilers;;;;;\n;;;;;\n{GERMAN};;;;;\n".encode(),
    "a hint of the delimiter": f"sep=;\n{GERMAN}".encode(),
    "empty rows": CLEAN.replace("\n", "\n\n").encode(),
    "a row of words for nothing": "".join(
        [HEADER, ROWS[0], "NA," * 5 + "NA\n", *ROWS[1:]]
    ).encode(),
    "a byte order mark": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows-1252": GERMAN.encode("cp1252"),
    "spaces": CLEAN.replace(",", " , ").encode(),
    "an index": "".join(f"{i or ''},{r}" for i, r in enumerate([HEADER, *ROWS])).encode(),
    "delimiters at the end": CLEAN.replace("\n", ",\n").encode(),
    "a short last row": CLEAN.replace("eco,,", "eco").encode(),
    "words for nothing": CLEAN.replace("eco,,", "eco,NA,NaN").encode(),
    "shuffled": "".join([HEADER, *(ROWS[i] for i in (4, 2, 0, 3, 1))]).encode(),
    "day first": CLEAN.replace("2024-03-13", "13/03/2024").encode(),
    "month first": CLEAN.replace("2024-03-13", "3/13/24").replace(":00,", " AM,").encode(),
    "several spellings": CLEAN.replace("2024-03-13 10:01:00", "13.03.2024 10:01")
    .replace("2024-03-13 10:02:00", "2024-03-13T11:02:00+01:00")
    .encode(),
    "months by name": CLEAN.replace("2024-03-13", "13 Mar 2024").encode(),
}


def csv(folder, text, name="log.csv"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


def plain(folder, rows, header="t,x,u"):
    return csv(folder, "\n".join([header, *rows.split()]))


XU = ("--observation-keys", "x", "--action-key", "u")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return imported(csv(tmp_path_factory.mktemp("clean"), CLEAN), *KEYS)


def test_units_become_episodes_and_text_becomes_categories(clean):
    first, second = clean
    assert first.observations["numbers"].tolist() == [[20.5], [1021.25], [22]]
    assert first.observations["Mode"].tolist() == [1, 0, 1]
    assert (first.actions.tolist(), first.rewards.tolist()) == ([[0.25], [0.5]], [1.5, -2])
    assert (len(second), second.has_last_observation, second.ending) == (2, False, "unknown")
    mode, numbers = clean.schema.observations
    assert (mode.names, mode.categories) == (("Mode",), ("boost", "eco"))
    assert (numbers.names, clean.schema.actions[0].names) == (("Temp (°C)",), ("Valve",))
    assert clean.schema.rate is None
    assert "boost | eco" in call("data", "info", clean.path).stdout


@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, clean, how):
    assert imported(csv(tmp_path, SAVED[how]), *KEYS).digest == clean.digest


def test_shards_archives_and_odd_paths(tmp_path, clean):
    assert (
        imported(csv(tmp_path, gzip.compress(CLEAN.encode()), "a.csv.gz"), *KEYS).digest
        == clean.digest
    )
    frame = pd.read_csv(csv(tmp_path, CLEAN), parse_dates=["Time"])
    for suffix in ("csv", "parquet"):
        (folder := tmp_path / f"it's [{suffix}]*").mkdir()
        for name, rows in (("part-10", frame[3:]), ("part-9", frame[:3][frame.columns[::-1]])):
            getattr(rows, f"to_{suffix}")(folder / f"{name}.{suffix}", index=False)
        (folder / "_SUCCESS").touch()
        assert imported(folder, *KEYS).digest == clean.digest
        by_file = imported(folder, "--episode-key", "file", *KEYS[2:])
        assert by_file.returns().tolist() == [-0.5, 12]


def test_other_names_give_another_digest(tmp_path, clean):
    assert imported(csv(tmp_path, CLEAN.replace("eco", "low")), *KEYS).digest != clean.digest


def test_with_no_columns_named_it_prints_a_command_that_works(tmp_path):
    source = csv(tmp_path, "episode,pos x,action,reward\n0,1.5,0,1\n0,2.5,1,2\n1,3.5,1,4\n")
    outcome = call("data", "import", source, tmp_path / "a")
    assert outcome.status == 2 and "pos x (numbers)" in outcome.stderr
    command = shlex.split(outcome.stderr.splitlines()[-1].replace("DEST", str(tmp_path / "a")))
    assert call(*command[1:]).status == 0
    assert open_dataset(tmp_path / "a").returns().tolist() == [3, 4]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ('0,"1,250",1 1,"2,500",0', "--decimal"),
        ('0,"1,5",1 1,2.5,0', "--decimal"),
        ("01/02/2024,1,1 02/02/2024,2,0", "--date-format"),
        ("0,1,1 1,,0 2,3,1", "'x' has no value in row 2 below the header"),
        ("0,1,1 1,2, 2,3,1", "'u' has no value in row 2"),
        ("0,1,1 1,Bad,0 2,3,1", "'x' holds 'Bad', which cannot be read, in row 2"),
        ("0,1,1 1,inf,0 2,3,1", "'x' holds 'inf'"),
        ("0,1,1 0,2,0", "--episode-key"),
        ("0,1,1 1,2,5,0 2,3,1", "more cells than names in row 2"),
        ("", "no whole episode"),
    ],
)
def test_what_is_ambiguous_or_missing_is_named(tmp_path, rows, words):
    outcome = call("data", "import", plain(tmp_path, rows), tmp_path / "a", *XU, "--time-key", "t")
    assert outcome.status and words in outcome.stderr
    assert not (tmp_path / "a").exists()


def test_options_settle_what_is_ambiguous(tmp_path):
    source = plain(tmp_path, '02/01/2024,"1,250",1 01/02/2024,"2,500",0')
    timed = (*XU, "--time-key", "t", "--date-format")
    assert seen(imported(source, *timed, "%d/%m/%Y", "--decimal", ",")) == [[1.25, 2.5]]
    assert seen(imported(source, *timed, "%m/%d/%Y", "--decimal", ".")) == [[2500, 1250]]


def test_missing_values_are_dropped_or_held(tmp_path):
    source = plain(tmp_path, "0,,1 1,1,1 2,2,0 3,Bad,1 4,4,0 5,5,")
    dropped = imported(source, *XU, "--missing", "drop")
    assert seen(dropped) == [[1, 2], [4, 5]] and dropped.lengths.tolist() == [2, 1]
    assert "2 rows with missing values" in dropped.stderr
    held = imported(source, *XU, "--missing", "previous")
    assert seen(held) == [[1, 2, 2, 4, 5]] and held.lengths.tolist() == [4]


def test_a_series_is_cut_at_gaps_and_at_a_length(tmp_path):
    source = plain(tmp_path, " ".join(f"{t},{t},0.5" for t in [*range(7), *range(8, 13)]))
    cut = imported(source, *XU, "--time-key", "t")
    assert seen(cut) == [[*range(7)], [*range(8, 13)]] and "1 gaps" in cut.stderr
    assert len(imported(source, *XU, "--time-key", "t", "--max-gap", 2)) == 1
    short = imported(source, *XU, "--time-key", "t", "--max-episode-steps", 4)
    assert seen(short) == [[0, 1, 2, 3, 4], [4, 5, 6], [8, 9, 10, 11, 12], [12]]
    assert short.endings.tolist() == ["truncated"] * 3 + ["unknown"]


def test_a_long_series_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(series, "BATCH_ROWS", 2048)
    monkeypatch.setattr(series, "MAX_BYTES", 1)
    dataset = imported(plain(tmp_path, " ".join(f"{t},{t},0.5" for t in range(9000))), *XU)
    assert dataset.lengths.max() <= 2048
    assert np.concatenate(seen(dataset)).tolist() == list(range(9000))


def test_flags_end_episodes_with_or_without_a_closing_row(tmp_path):
    rows = "0,1,no 1,0,yes 2,, 10,1,0 11,,1 20,1,0 21,1,0 22,0,TRUE 30,1,0"
    dataset = imported(plain(tmp_path, rows, "x,u,done"), *XU, "--terminated-key", "done")
    assert seen(dataset) == [[0, 1, 2], [10, 11], [20, 21, 22], [30]]
    assert dataset.lengths.tolist() == [2, 1, 3, 1]
    assert dataset.endings.tolist() == ["terminated"] * 3 + ["unknown"]


def test_next_observations_close_episodes_and_show_where_they_end(tmp_path):
    source = plain(tmp_path, "0,1,1 1,0,2 10,1,11", "x,u,y")
    dataset = imported(source, *XU, "--next-observation-keys", "y")
    assert seen(dataset) == [[0, 1, 2], [10, 11]]


def test_the_observation_may_not_hold_the_action(tmp_path):
    source = plain(tmp_path, "0,1,1")
    keys = ("--observation-keys", "*", "--action-key", "u")
    assert "'u' is not known before the action" in refused(source, *keys, status=2)


def test_actions_may_be_categories_beside_numbers(tmp_path):
    source = plain(tmp_path, "1,on,0.5 2,Off,1.5 3,ON,1", "x,pump,speed")
    dataset = imported(source, "--action-key", "pump,speed")
    assert isinstance(dataset.action_space, Dict) and dataset.action_space["pump"] == Discrete(2)
    assert dataset[0].actions["pump"].tolist() == [1, 0, 1]
    assert dataset.action_space["numbers"].high.tolist() == [1.5]


def test_tables_with_other_categories_and_column_orders_are_joined_by_name(tmp_path):
    first = csv(tmp_path, "x,y,mode,u\n1,2,jam,0.5\n3,4,sauce,1\n")
    second = csv(tmp_path, "u,mode,y,x\n0.5,sauce,6,5\n1,toffee,8,7\n", "b.csv")
    dataset = imported([first, second], "--action-key", "u")
    assert dataset.schema.observations[0].categories == ("jam", "sauce", "toffee")
    assert [episode.observations["mode"].tolist() for episode in dataset] == [[0, 1], [1, 2]]
    assert dataset[1].observations["numbers"].tolist() == [[5, 6], [7, 8]]


def test_plain_npz(tmp_path):
    arrays = {"observations": np.arange(12.0).reshape(6, 2), "actions": np.arange(5) % 2}
    np.savez(tmp_path / "a.npz", **arrays, rewards=np.ones(5), terminals=np.arange(5) == 1, fps=3)
    dataset = imported(tmp_path / "a.npz")
    assert seen(dataset) == [[0, 1, 2, 3], [4, 5, 6, 7, 8, 9, 10, 11]]
    assert dataset.action_space == Discrete(2)
    np.savez(tmp_path / "b.npz", s=arrays["observations"], a=np.array(list("xyxyxy")), o=[None])
    named = imported(tmp_path / "b.npz", "--observation-keys", "s[1]", "--action-key", "a")
    assert seen(named) == [[1, 3, 5, 7, 9, 11]] and named[0].actions.tolist() == [0, 1] * 3


def test_real_tables(shared_data, tmp_path):
    def load(name, *flags):
        destination = tmp_path / str(len(list(tmp_path.iterdir())))
        outcome = call("data", "import", shared_data / "tables" / name, destination, *flags)
        assert outcome.status == 0, outcome.stderr
        return open_dataset(destination), outcome.stderr

    coach, _ = load(
        *("coach/acrobot_dataset.csv", "--observation-keys", "state_feature_*"),
        *("--action-key", "action", "--reward-key", "reward", "--episode-key", "episode_id"),
        *("--time-key", "transition_number", "--env", "Acrobot-v1"),
    )
    assert (len(coach), coach.lengths.sum()) == (30, 9804)
    assert coach.returns().mean() == pytest.approx(-326.2333, abs=1e-3)
    flags = ("--observation-keys", "obs", "--next-observation-keys", "new_obs")
    flags += ("--action-key", "actions", "--reward-key", "rewards", "--terminated-key", "dones")
    assert "--max-episode-steps" in load("rllib/pendulum-v1_large", *flags)[1]
    rllib, _ = load("rllib/pendulum-v1_large", *flags, "--env", "Pendulum-v1", "--clip-actions")
    assert (rllib.lengths.tolist(), set(rllib.endings)) == ([200] * 30, {"truncated"})
    assert rllib.returns().mean() == pytest.approx(-209.7295, abs=1e-3)
    rig, _ = load("tclab/data.txt", "--action-key", "Heater*", "--time-key", "Time (sec)")
    assert (rig.lengths.tolist(), rig.observation_space.shape) == ([599], (4,))
