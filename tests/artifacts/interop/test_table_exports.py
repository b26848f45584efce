"""Tables as databases and spreadsheets export them."""

import numpy as np
import pandas as pd
import pytest
from foreign_files import imported, refused, seen

XU = ("--observation-keys", "x", "--action-key", "u")
BY_UNIT, BY_TIME = ("--episode-key", "unit"), ("--time-key", "time")
STEP = np.tile(np.arange(6), 3)
LOG = pd.DataFrame({"unit": np.repeat(range(3), 6), "x": range(18), "u": 0.5})
LOG["time"] = pd.Timestamp("2026-03-29") + pd.to_timedelta(STEP, "D")
WHOLE = np.arange(18).reshape(3, 6).tolist()


def saved(folder, **shards):
    (folder := folder / "logs").mkdir(exist_ok=True)
    for name, rows in shards.items():
        rows.to_csv(folder / f"{name}.csv", index=False)
    return folder


OVERLAPS = {
    "windows": (STEP < 4, STEP >= 2),
    "cumulative": (STEP < 5, STEP < 2, STEP < 6),
    "units": (LOG.unit < 2, LOG.unit > 0),
}


@pytest.mark.parametrize("clock", ["dates", "counter", None])
@pytest.mark.parametrize("how", OVERLAPS)
def test_overlapping_exports_are_read_once(tmp_path, how, clock):
    log = LOG.assign(time=STEP) if clock == "counter" else LOG
    logs = saved(tmp_path, **{n: log[rows] for n, rows in zip("abc", OVERLAPS[how], strict=False)})
    dataset = imported(logs, *XU, *BY_UNIT, *BY_TIME * bool(clock))
    assert seen(dataset) == WHOLE and "read once" in dataset.stderr


def test_one_series_may_overlap_by_a_row_and_episodes_may_start_alike(tmp_path):
    assert seen(imported(saved(tmp_path, a=LOG[2:6], b=LOG[:3]), *XU, *BY_TIME)) == WHOLE[:1]
    walks = {"a": [0, 1, 2, 3], "b": [0, 1, 2, 7], "c": [0, 1, 2]}
    shards = {n: LOG[: len(x)].assign(x=x, time=range(len(x))) for n, x in walks.items()}
    assert sorted(seen(imported(saved(tmp_path, **shards), *XU, *BY_TIME))) == sorted(
        walks.values()
    )


def test_a_unit_may_be_in_the_same_state_on_two_days(tmp_path):
    monday = pd.DataFrame({"unit": range(6), "x": 0, "u": 0.5})
    logs = saved(tmp_path, a=monday, b=monday.assign(x=[0, 0, 0, 0, 1, 1]))
    assert seen(imported(logs, *XU, *BY_UNIT)) == [[0, 0]] * 4 + [[0, 1]] * 2


def test_a_corrected_export_is_refused(tmp_path):
    logs = saved(tmp_path, a=LOG, b=LOG.replace({"x": {3: 30}}))
    assert "row 4 below the header of b.csv" in refused(logs, *XU, *BY_UNIT, *BY_TIME)
    assert len(imported(logs, *XU, *BY_TIME, "--episode-key", "file,unit")) == 6


def test_a_flag_that_stays_set_ends_one_episode(tmp_path):
    keys = (*XU, *BY_UNIT, "--terminated-key", "terminated")
    padded = saved(tmp_path, a=LOG.assign(terminated=LOG.unit < STEP, r=1))
    assert seen(imported(padded, *keys)) == [[0, 1], [6, 7, 8], [12, 13, 14, 15]]
    assert "row 3 below" in refused(padded, *keys, "--reward-key", "r", status=2)
    patients = pd.DataFrame({"unit": np.arange(120) // 10, "x": range(120), "u": 0.5})
    logs = saved(tmp_path, a=patients.assign(died=patients.unit % 3 == 0))
    outcome = imported(logs, *keys[:-1], "died")
    assert outcome.lengths.tolist() == [10] * 12
    assert outcome.endings.tolist() == ["terminated", "unknown", "unknown"] * 4
    assert len(imported(saved(tmp_path, a=LOG.assign(terminated=1)), *keys)) == 18
    assert len(imported(saved(tmp_path, a=LOG.assign(terminated=STEP != 2)), *keys)) == 15


@pytest.mark.parametrize("form", ["{}.5%", "<{}", "$1,{:03}", "-{} m/s2"])
def test_numbers_with_units_are_no_categories_unless_asked(tmp_path, form):
    logs = saved(tmp_path, a=LOG.assign(x=LOG.x.map(form.format)))
    assert "with a unit or a limit" in refused(logs, *XU, status=2)
    assert imported(logs, *XU, "--category-keys", "x").observation_space.n == 18


@pytest.mark.parametrize(("form", "step"), [("%Y%m%d", "D"), ("%Y%m", "MS"), ("%Y%m%d%H%M", "h")])
def test_dates_in_digits_run_on(tmp_path, form, step):
    times = pd.date_range("2026-03-25 15:00", periods=18, freq=step).strftime(form)
    assert len(imported(saved(tmp_path, a=LOG.assign(time=times)), *XU, *BY_TIME)) == 1


def test_files_are_not_joined_against_their_dates(tmp_path):
    logs = saved(tmp_path, Mar=LOG[STEP < 3], Apr=LOG[STEP >= 3])
    assert "Mar.csv would follow Apr.csv" in refused(logs, *XU, *BY_UNIT, status=2)
    assert seen(imported(logs, *XU, *BY_UNIT, *BY_TIME)) == WHOLE


def test_na_may_be_a_name(tmp_path):
    regions = np.repeat(["EU", "NA", "US"], 6)
    logs = saved(tmp_path, a=LOG.assign(x=regions, unit=regions))
    assert seen(imported(logs, *XU, *BY_UNIT)) == [[i] * 6 for i in range(3)]
    logs = saved(tmp_path, a=LOG.assign(x=np.repeat(["ON", "NA", "OFF"], 6)))
    assert "--category-keys" in refused(logs, *XU)
    assert imported(logs, *XU, "--category-keys", "x").observation_space.n == 3


def test_a_cut_at_the_envs_step_limit_is_printed(tmp_path):
    logs = saved(tmp_path, a=pd.DataFrame({"x": range(250), "u": 1}))
    dataset = imported(logs, *XU, "--env", "Taxi-v4")
    assert dataset.lengths.tolist() == [200, 50] and "step limit" in dataset.stderr


def test_a_column_that_float32_would_flatten_is_refused(tmp_path):
    walk = np.sin(np.arange(200) / 10)
    far = saved(tmp_path, a=pd.DataFrame({"x": 5_400_000 + walk, "u": walk}))
    assert "'x' varies by" in refused(far, *XU, status=2)
    near = saved(tmp_path, a=pd.DataFrame({"x": 5_400 + walk, "u": walk}))
    np.testing.assert_allclose(seen(imported(near, *XU))[0], 5_400 + walk, atol=1e-3)
