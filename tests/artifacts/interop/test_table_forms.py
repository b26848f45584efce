"""The same log in another form is the same dataset. The examples are the same in every run."""

import functools
import gzip
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from foreign_files import imported
from hypothesis import given, settings
from hypothesis import strategies as st

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=12)
UNITS, STEPS = ("2", "10", "B"), 12
KEYS = ("--observation-keys", "x*,mode", "--action-key", "u", "--reward-key", "gain")
KEYS += ("--terminated-key", "done")
BY_UNIT, BY_TIME = ("--episode-key", "unit"), ("--time-key", "time")


def make_log():
    """Each unit's episodes end at a flag after 5 steps, and at a gap after 9."""
    generator, size = np.random.default_rng(0), len(UNITS) * STEPS
    step = np.tile(np.arange(STEPS), len(UNITS))
    numbers = {n: generator.normal(size=size).round(2) for n in ("x1", "x2", "x10", "u", "gain")}
    minutes = pd.to_timedelta(step + 600 * (step > 8), "min")
    return pd.DataFrame(
        {"unit": np.repeat(UNITS, STEPS), "time": pd.Timestamp("2024-03-13") + minutes}
        | {"mode": generator.choice(["éco", "sauce™", "5 €"], size), "done": step == 4}
        | numbers
    )


LOG = make_log()
texts = st.fixed_dictionaries(
    {
        "suffix": st.sampled_from(["csv", "CSV", "tsv", "csv.gz"]),
        "marks": st.sampled_from([",.", ";,", "\t.", "|."]),
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"]),
        "line_ends": st.lists(st.sampled_from(["\n", "\r\n", "\r"]), min_size=1, max_size=3),
    }
)
forms = st.tuples(
    st.sampled_from([{"suffix": "parquet"}, {"suffix": "npz"}]) | texts,
    st.permutations(list(LOG.columns)),
)
folders = st.sampled_from(["logs", "gain=0.5", "unit=7/mode=off", "it's [all]*", "données 2"])


def save(rows, stem, form):
    how, columns = form
    rows, path = rows[[c for c in columns if c in rows]], Path(f"{stem}.{how['suffix']}")
    path.parent.mkdir(parents=True, exist_ok=True)
    if how["suffix"] == "parquet":
        rows.to_parquet(path)
    elif how["suffix"] == "npz":
        arrays = {name: rows[name].to_numpy() for name in rows}
        np.savez(path, **{n: v.astype(str) if v.dtype == object else v for n, v in arrays.items()})
    else:
        (delimiter, decimal), ends = how["marks"], how["line_ends"]
        lines = rows.to_csv(sep=delimiter, decimal=decimal, index=False).splitlines()
        text = "".join(line + ends[i % len(ends)] for i, line in enumerate(lines))
        data = text.encode(how["encoding"])
        path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def digest(shards, keys, folder="logs"):
    """Of a folder with these shards, each a name, its rows and its form."""
    with tempfile.TemporaryDirectory() as home:
        for name, rows, form in shards:
            save(rows, Path(home, folder, name), form)
        return imported(Path(home, folder), *KEYS, *keys).digest


@functools.cache
def expected(keys, rows=3 * STEPS):
    with tempfile.TemporaryDirectory() as home:
        LOG[:rows].to_csv(Path(home, "log.csv"), index=False)
        dataset = imported(Path(home, "log.csv"), *KEYS, *keys)
        assert dataset.lengths.tolist() == ([5, 4, 3] if "time" in keys else [5, 7]) * (rows // 12)
        numbers = np.concatenate([episode.observations["numbers"] for episode in dataset])
        np.testing.assert_allclose(numbers, LOG[["x1", "x2", "x10"]][:rows], rtol=1e-6)
        return dataset.digest


def pieces(data, rows):
    cuts = sorted(data.draw(st.sets(st.integers(1, len(rows) - 1), max_size=4)))
    return [rows[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(rows)], strict=True)]


@seeded
@given(st.data(), st.permutations(UNITS * STEPS), folders, st.booleans())
def test_any_shards_of_any_types_and_any_interleaving_of_units(data, turns, folder, timed):
    left = {unit: iter(rows.index) for unit, rows in LOG.groupby("unit")}
    parts = pieces(data, LOG.loc[[next(left[unit]) for unit in turns]])
    shards = [(f"part-{8 + i}", rows, data.draw(forms)) for i, rows in enumerate(parts)]
    keys = BY_UNIT + BY_TIME * timed
    assert digest(shards, keys, folder) == expected(keys)


@seeded
@given(st.data(), st.sampled_from(["in order", "newest first", "shuffled"]), st.integers(0, 99))
def test_timed_rows_in_any_order_and_dealt_out_among_any_files(data, order, seed):
    rows = {"in order": LOG, "newest first": LOG[::-1]}.get(order)
    rows = LOG.sample(frac=1, random_state=seed) if rows is None else rows
    files = data.draw(st.lists(st.integers(0, 2), min_size=len(LOG), max_size=len(LOG)))
    shards = [(str(i), part, data.draw(forms)) for i, part in rows.groupby(np.array(files))]
    assert digest(shards, BY_UNIT + BY_TIME) == expected(BY_UNIT + BY_TIME)


@seeded
@given(st.data(), st.permutations(["a", "b", "2", "10", "z/1"]))
def test_one_clock_through_files_of_any_names(data, names):
    parts = pieces(data, LOG[:STEPS])
    shards = [(name, rows, data.draw(forms)) for name, rows in zip(names, parts, strict=False)]
    assert digest(shards, BY_TIME) == expected(BY_TIME, STEPS)


@seeded
@given(st.data(), st.sampled_from(["unit", "mode", "done"]), folders)
def test_a_column_may_be_in_the_folders_names_or_in_the_files(data, column, folder):
    shards = []
    for value, rows in LOG.groupby(column):
        held = rows if data.draw(st.booleans()) else rows.drop(columns=column)
        shards.append((f"{column}={value}/part-0", held, data.draw(forms)))
    assert digest(shards, BY_UNIT + BY_TIME, folder) == expected(BY_UNIT + BY_TIME)
