"""From a plant's log to a chosen policy, with no env: the example in examples/plant, made small."""

import json
import runpy
import shutil
from pathlib import Path

import mlflow
import numpy as np
import onnx
import pandas as pd
import pytest
from projects import computed, stage

from demoflow.artifacts.store.workspace import Workspace
from demoflow.artifacts.tracking.registry import model_folder

EXAMPLE = Path(__file__).parents[3] / "examples" / "plant"
SMALL = """
[students.untrained]
updates = 1

[estimate]
horizon = 10
members = 3
hidden = [32]
updates = 2
"""
LOG = """
demos.source = "log.csv"
demos.options.episode_key = "episode"
demos.options.observation_keys = ["x"]
demos.options.action_key = "u"
demos.options.reward_key = "r"
students.bc.updates = 20
estimate = { members = 3, updates = 1 }
"""
FEWER = "--set", "students.bc.updates=300", "--set", "students.iql.updates=600"
FEWER += "--set", "students.iql.hidden=[32, 32]", "--set", "students.iql.lr=3e-3"


@pytest.fixture(scope="module")
def plant(new_project):
    project = new_project()
    runpy.run_path(shutil.copy(EXAMPLE / "make_log.py", project.folder))
    project.write("plant.toml", (EXAMPLE / "plant.toml").read_text() + SMALL)
    project.first = project.run(*FEWER, experiment="plant.toml")
    return project


@pytest.fixture
def copy(new_project, plant):
    return new_project().copy_from(plant)


@pytest.fixture(scope="module")
def two_versions(new_project, plant):
    """The second version of iql has had one update."""
    project = new_project().copy_from(plant)
    project.run(*FEWER, "--set", "students.iql.updates=1", experiment="plant.toml")
    return project


def values(result):
    return {estimate["policy"]: estimate["value"] for estimate in result["estimates"]}


def test_the_learner_that_beats_the_logs_is_ranked_first(plant):
    assert stage(plant.first, "demos")["metrics"]["episodes"] == 150
    assert plant.first["scores"] == []
    found = values(plant.first)
    assert found["iql"] > found["bc"] > found["untrained"]
    assert all(e["low"] < e["value"] < e["high"] for e in plant.first["estimates"])


def test_every_table_says_that_it_is_an_estimate(copy):
    run = copy.call("run", "plant.toml", *FEWER)
    assert "estimated return" in run.stdout and "held-out loss" not in run.stdout
    comparison = copy.call("compare", "plant")
    assert "No env was run" in comparison.stdout and "the logs" in comparison.stdout
    assert copy.call("report", "plant").status == 0
    assert "No env was run" in (copy.folder / "plant-report.html").read_text()


def test_a_change_to_the_estimator_trains_nothing_and_gc_frees_the_old_ones(copy):
    result = copy.run(*FEWER, "--set", "estimate.horizon=3", experiment="plant.toml")
    assert computed(result) == {f"estimate:{name}" for name in values(result)}
    assert copy.call("gc", "--yes").status == 0
    assert len(list((copy.workspace / "stages" / "estimate").iterdir())) == 3


@pytest.mark.parametrize(("first", "second", "promoted"), [(1, 600, True), (600, 1, False)])
def test_promotion_goes_by_the_estimate(new_project, two_versions, first, second, promoted):
    copy = new_project().copy_from(two_versions)
    uris = {600: "models:/plant-iql/1", 1: "models:/plant-iql/2"}
    assert copy.call("promote", uris[first], "--json").json["promoted"]
    decision = copy.call("promote", uris[second], "--json").json
    assert decision["promoted"] == promoted
    assert "estimated from the logs" in decision["reason"]


def test_tuning_goes_by_the_estimate(copy):
    search = "--param", "students.iql.updates=1,600", "--trials", "4"
    result = copy.call("tune", "plant.toml", *FEWER, *search, "--json").json
    assert (result["judged_by"], result["best"]["score"]) == (
        "estimated",
        values(copy.first)["iql"],
    )


def test_the_model_takes_and_gives_the_tables_own_columns(plant):
    with model_folder("models:/plant-iql/1", Workspace(plant.workspace)) as folder:
        model = mlflow.pyfunc.load_model(str(folder))
    rows = pd.DataFrame({"Temperature": [65, 65], "Product": ["syrup", "sauce"], "Tank": "T0"})
    too_hot, too_cold = model.predict(rows)["Heater"]
    assert 0 <= too_hot < too_cold <= 100
    with pytest.raises(mlflow.MlflowException, match="The logs had only: sauce, syrup"):
        model.predict(rows.assign(Product="soup"))


@pytest.mark.slow
def test_the_export_names_the_columns(copy):
    path = copy.call("export", "models:/plant-iql/1", "--format", "onnx", "--json").json["path"]
    about = {entry.key: entry.value for entry in onnx.load(copy.folder / path).metadata_props}
    assert json.loads(about["demoflow"])["schema"]["actions"][0]["names"] == ["Heater"]


def run_on_a_log(project, lengths, each, last):
    rows = (
        f"{i},{np.cos(i * 7 + step**2):.3f},{(i + step) % 2},{each if step < n - 1 else last}\n"
        for i, n in enumerate(lengths)
        for step in range(n)
    )
    project.write("log.csv", "episode,x,u,r\n" + "".join(rows))
    project.write("log.toml", LOG)
    return project.call("run", "log.toml", "--json")


@pytest.mark.parametrize("length", [1, 5])
def test_a_reward_on_the_last_row_of_a_table_with_no_flag_counts(project, length):
    (estimate,) = run_on_a_log(project, [length] * 300, 0, 10).json["estimates"]
    assert (estimate["value"], estimate["logged"]) == pytest.approx((10, 10))


def test_a_student_of_two_datasets_is_estimated_by_name_on_the_one_in_another_order(project):
    """The action that matches the sign of `x` earns 1. By position, `x` would be read as noise."""
    x, noise, chance = np.random.default_rng(0).uniform(-1, 1, (3, 600))
    right = chance > -0.5
    log = {"episode": np.arange(600) // 3, "x": x, "noise": noise, "r": 1.0 * right}
    log["u"] = np.where(right == (x > 0), "up", "down")
    settings = "estimate = { members = 3, updates = 3, hidden = [16] }\n"
    settings += 'students.bc = { datasets = ["a", "b"], updates = 150, lr = 0.02, hidden = [16] }\n'
    for name, columns in {"a": ["x", "noise"], "b": ["noise", "x"]}.items():
        pd.DataFrame(log).to_csv(project.folder / f"{name}.csv", index=False)
        keys = f'episode_key = "episode", observation_keys = {columns}, action_key = "u"'
        options = f'{{ {keys}, reward_key = "r" }}'
        settings += f'datasets.{name} = {{ source = "{name}.csv", options = {options} }}\n'
    project.write("two.toml", settings)
    for name in "ab":
        result = project.run("--set", f"estimate.dataset={name}", experiment="two.toml")
        (estimate,) = result["estimates"]
        assert (estimate["dataset"], estimate["value"]) == (name, pytest.approx(3, abs=0.4))


def test_every_run_asks_for_the_kind_of_ending_where_it_decides(project):
    for _ in range(2):
        outcome = run_on_a_log(project, [2, 3, 5, 8, 13] * 20, 1, 1)
        assert not outcome.json.get("estimates") and "estimate.unknown_endings" in outcome.stderr


def test_an_out_of_distribution_policy_has_no_interval_anywhere(project):
    """The logs' action follows from what was observed, and this student has not learned how."""
    seen = np.random.default_rng(0).normal(size=600)
    log = {"episode": np.arange(600) // 5, "x": seen, "u": seen**2, "r": seen}
    pd.DataFrame(log).to_csv(project.folder / "log.csv", index=False)
    project.write("log.toml", LOG)
    (estimate,) = project.run(experiment="log.toml")["estimates"]
    assert estimate["straying"] > 0.25 and estimate["low"] is estimate["high"] is None
    assert "cannot tell" in project.call("run", "log.toml").stdout
    (group,) = project.call("compare", "log", "--json").json["estimates"]
    assert [(pair["interval"], pair["verdict"]) for pair in group["pairs"]] == [
        (None, "cannot tell")
    ]
    assert project.call("report", "log", "--episodes", "0").status == 0
    assert "too many OOD steps" in (project.folder / "log-report.html").read_text()
