"""A nightly run on logs that change, with no env. The best action depends on the product."""

import re

import numpy as np
import pandas as pd
import pytest
from projects import wait_for

NIGHTLY = """
[demos]
source = "log.csv"

[demos.options]
episode_key = "batch"
observation_keys = ["product", "level", "room"]
action_key = "heater"
reward_key = "margin"
terminated_key = "done"

[students.bc]
updates = 150
lr = 0.02
hidden = [16]

[estimate]
members = 3
hidden = [16]
updates = 2

[promotion]
"""
BEST = {"jam": 0, "ketchup": 1, "sauce": 0, "toffee": 1}
ALL = ["jam", "ketchup", "sauce"]
REPLACE = "--json", "--set", "promotion.on_estimates=true"
ASSUMPTION = "the logs hold everything that moved both the action and the reward"


def night(project, products, knows, *options, settings=("off", "on")):
    """The operators mostly choose well for the products that they know, and badly for the rest."""
    generator, size = np.random.default_rng(0), 1200
    product = generator.choice(products, size)
    right = np.isin(product, knows) ^ (generator.random(size) < 0.25)
    best = np.array([BEST[name] for name in product])
    log = {
        "batch": np.arange(size) // 3,
        "product": product,
        "level": generator.random(size),
        "room": 20 + generator.random(size),
        "heater": np.array(settings)[np.where(right, best, 1 - best)],
        "margin": right.astype(float),
        "done": np.arange(size) % 3 == 2,
    }
    if len(settings) > 2:  # a further one, which is tried now and then and earns nothing
        tried = generator.random(size) < 0.1
        log |= {
            "heater": np.where(tried, settings[2], log["heater"]),
            "margin": 1.0 * (right & ~tried),
        }
    pd.DataFrame(log).to_csv(project.folder / "log.csv", index=False)
    return project.call("run", "nightly.toml", *options)


def aliases(project):
    found = project.mlflow.get_registered_model("nightly-bc").aliases
    return {alias: int(number) for alias, number in found.items()}


def events_of_last_run(project):
    from prefect import get_client
    from prefect.client.schemas.sorting import FlowRunSort
    from prefect.events.filters import EventFilter

    with project.entered(), get_client(sync_client=True) as client:
        (run,) = client.read_flow_runs(sort=FlowRunSort.START_TIME_DESC, limit=1)
        ours = {"event": {"prefix": ["demoflow."]}}
        related = {"related": {"id": [f"prefect.flow-run.{run.id}"]}}
        return client.read_events(EventFilter.model_validate(ours | related), limit=2).events


def values(decision):
    """The candidate's estimate, and the champion's."""
    return [float(v) for v in re.search(r"at (\S+) against (\S+):", decision["reason"]).groups()]


@pytest.fixture(scope="module")
def first_night(new_project):
    """Its champion is right for jam and sauce, and wrong for ketchup."""
    project = new_project()
    project.write("nightly.toml", NIGHTLY)
    project.first = night(project, ALL, ["jam", "sauce"])
    assert ASSUMPTION in project.first.stdout and aliases(project) == {"champion": 1}
    return project


@pytest.fixture
def plant(new_project, first_night):
    return new_project().copy_from(first_night)


@pytest.fixture(scope="module")
def challenged(new_project, first_night):
    """After a better night, whose run was not asked to replace the champion."""
    plant = new_project().copy_from(first_night)
    plant.first = night(plant, ALL, ALL, "--json")
    plant.events = wait_for(lambda: events_of_last_run(plant))
    return plant


def test_a_run_only_names_a_challenger(new_project, challenged):
    (decision,) = challenged.first.json["promotions"]
    assert (decision["promoted"], decision["challenger"]) == (False, True)
    assert ASSUMPTION in decision["reason"]
    (event,) = challenged.events
    assert event.event == "demoflow.challenger.waiting"
    assert event.payload["message"].startswith("models:/nightly-bc/2 is now the challenger.")
    plant = new_project().copy_from(challenged)
    assert "is now the challenger" in plant.call("run", "nightly.toml").stdout
    assert aliases(plant) == {"champion": 1, "challenger": 2}


@pytest.mark.parametrize(
    "crown",
    [
        ("promote", "models:/nightly-bc@challenger"),
        ("run", "nightly.toml", "--set", "promotion.on_estimates=true"),
    ],
    ids=["by hand", "on_estimates"],
)
def test_a_challenger_is_crowned_when_that_is_asked_for(new_project, challenged, crown):
    plant = new_project().copy_from(challenged)
    assert aliases(plant) == {"champion": 1, "challenger": 2}
    assert ASSUMPTION in plant.call(*crown).stdout and aliases(plant) == {"champion": 2}
    note = plant.mlflow.get_model_version("nightly-bc", 2).tags["promotion"]
    assert note.startswith("Promoted over version 1") and ASSUMPTION in note


def test_columns_and_categories_are_matched_by_name(plant):
    """With no jam, the others move up. By their codes, the champion would be right for both."""
    reordered = "--set", "demos.options.observation_keys=['room', 'level', 'product']"
    options = "--json", "--set", "promotion.on_estimates=true", *reordered
    result = night(plant, ["ketchup", "sauce"], ["ketchup"], *options).json
    (decision,), (ours,) = result["promotions"], result["estimates"]
    assert not decision["promoted"] and aliases(plant) == {"champion": 1}
    assert values(decision)[1] == pytest.approx(ours["value"], rel=0.25)  # each is right for one


def test_with_a_new_category_both_are_compared_on_what_both_know(plant):
    """Told that sauce is ketchup, the champion would be wrong for it, and lose."""
    outcome = night(plant, ["jam", "sauce", "toffee"], ["jam", "toffee"], *REPLACE)
    (decision,) = outcome.json["promotions"]
    assert outcome.status == 0 and aliases(plant) == {"champion": 1}
    assert values(decision) == pytest.approx([1.5, 3], abs=0.5)
    assert "Left out: " in decision["reason"] and "'product' is toffee" in decision["reason"]
    assert "'product' is toffee" in plant.call("promote", "models:/nightly-bc/2").stdout

    # Their stored estimates are of different logs.
    groups = plant.call("compare", "models:/nightly-bc/1", "nightly", "--json").json["estimates"]
    assert [[entry["seeds"] for entry in group["entries"]] for group in groups] == [[1, 1], [1, 1]]


def test_actions_are_matched_by_name_and_one_that_the_logs_lack_is_out_of_distribution(plant):
    """`boost` takes the code that `off` had."""
    outcome = night(plant, ALL, ALL, *REPLACE, settings=("off", "on", "boost"))
    (decision,) = outcome.json["promotions"]
    assert decision["promoted"] and values(decision) == pytest.approx([3, 2], abs=0.4)

    outcome = night(plant, ALL, ALL, *REPLACE, settings=("off", "warm"))
    (decision,) = outcome.json["promotions"]
    assert outcome.status == 0 and "out of distribution" in decision["reason"]
    assert aliases(plant) == {"champion": 2}


def test_logs_that_lack_a_column_of_the_champions_decide_nothing(plant):
    fewer = "--set", "demos.options.observation_keys=['product', 'level']"
    by_run = night(plant, ALL, ALL, *REPLACE, *fewer)
    for outcome in (by_run, plant.call("promote", "models:/nightly-bc/2")):
        assert outcome.status != 0 and "The champion has room, but the dataset" in outcome.stderr
    assert aliases(plant) == {"champion": 1}


def test_a_worse_night_after_the_database_is_zeroed_keeps_the_champion(plant):
    digest = plant.mlflow.get_model_version("nightly-bc", 1).tags["digest"]
    data = (database := plant.workspace / "mlflow.db").read_bytes()
    database.write_bytes(bytes(len(data) // 2) + data[len(data) // 2 :])

    outcome = night(plant, ALL, [], "--json", "--set", "promotion.on_estimates=true")
    (decision,) = outcome.json["promotions"]
    assert decision["candidate"] == "models:/nightly-bc/2" and "no gain" in decision["reason"]
    champion = plant.mlflow.get_model_version_by_alias("nightly-bc", "champion")
    assert (int(champion.version), champion.tags["digest"]) == (1, digest)
    (decision,) = night(plant, ALL, ["jam", "sauce"], "--json").json["promotions"]
    assert decision["reason"] == "It is the champion already."
