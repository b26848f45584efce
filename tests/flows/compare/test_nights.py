"""A nightly run on logs that change, with no env. The best action depends on the product."""

import numpy as np
import pandas as pd
import pytest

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

[promotion]
"""
BEST = {"jam": 0, "ketchup": 1, "sauce": 0, "toffee": 1}
ALL = ["jam", "ketchup", "sauce"]
ASSUMPTION = "the logs hold everything that moved both the action and the reward"


def night(project, products, knows, *options):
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
        "heater": np.where(right, best, 1 - best),
        "margin": right.astype(float),
        "done": np.arange(size) % 3 == 2,
    }
    pd.DataFrame(log).to_csv(project.folder / "log.csv", index=False)
    return project.call("run", "nightly.toml", *options)


def aliases(project):
    found = project.mlflow.get_registered_model("nightly-bc").aliases
    return {alias: int(number) for alias, number in found.items()}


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


@pytest.mark.parametrize(
    "crown",
    [
        ("promote", "models:/nightly-bc@challenger"),
        ("run", "nightly.toml", "--set", "promotion.on_estimates=true"),
    ],
    ids=["by hand", "on_estimates"],
)
def test_a_run_only_names_a_challenger_until_it_is_asked_for_more(plant, crown):
    (decision,) = night(plant, ALL, ALL, "--json").json["promotions"]
    assert (decision["promoted"], decision["challenger"]) == (False, True)
    assert ASSUMPTION in decision["reason"]
    assert "is now the challenger" in plant.call("run", "nightly.toml").stdout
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
    theirs = float(decision["reason"].split(" against ")[1].split(":")[0])
    assert theirs == pytest.approx(ours["value"], rel=0.25)  # each is right for one of the two


def test_a_category_that_the_champion_never_saw_is_named_and_nothing_is_decided(plant):
    products = ["jam", "sauce", "toffee"]
    by_run = night(plant, products, ["jam"], "--set", "promotion.on_estimates=true")
    for outcome in (by_run, plant.call("promote", "models:/nightly-bc/2")):
        assert outcome.status != 0 and "'product' holds toffee" in outcome.stderr
    assert aliases(plant) == {"champion": 1}


@pytest.mark.parametrize("backup", [True, False], ids=["backed up", "as a release left it"])
def test_a_worse_night_after_the_database_is_zeroed_keeps_the_champion(plant, backup):
    digest = plant.mlflow.get_model_version("nightly-bc", 1).tags["digest"]
    if not backup:
        (plant.workspace / "registry.json").unlink()
        plant.write(".demoflow/mlflow.aliases", f'[["nightly-bc", "champion", 1, "{digest}"]]')
    data = (database := plant.workspace / "mlflow.db").read_bytes()
    database.write_bytes(bytes(len(data) // 2) + data[len(data) // 2 :])

    outcome = night(plant, ALL, [], "--json", "--set", "promotion.on_estimates=true")
    (decision,) = outcome.json["promotions"]
    assert decision["candidate"] == "models:/nightly-bc/2" and "no gain" in decision["reason"]
    champion = plant.mlflow.get_model_version_by_alias("nightly-bc", "champion")
    assert (int(champion.version), champion.tags["digest"]) == (1, digest)
    (decision,) = night(plant, ALL, ["jam", "sauce"], "--json").json["promotions"]
    assert decision["reason"] == "It is the champion already."
