"""A whole project folder, as a release left it, opens and goes on working."""

import json
import tarfile
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import torch
from projects import call
from stored import replayed

from demoflow.artifacts import load_policy, open_dataset
from demoflow.artifacts.store.checkpoints import Checkpoint
from demoflow.artifacts.store.outputs import Slot
from demoflow.artifacts.store.workspace import Workspace
from demoflow.artifacts.tracking.registry import model_folder

ARCHIVES = sorted((Path(__file__).parents[1] / "fixtures").glob("v*/project.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.parent.name)
def expected(request, tmp_path, monkeypatch):
    """Unpacks the project, and works in it."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(request.param.with_name("expected.json").read_text())


def test_datasets_hold_what_they_did(expected):
    assert len(expected["datasets"]) >= 5
    for about in expected["datasets"].values():
        dataset = open_dataset(about["place"])
        dataset.verify()
        assert dataset.digest == about["digest"]
        assert [len(episode) for episode in dataset] == about["lengths"]
        assert [episode.total_reward for episode in dataset] == about["returns"]


def test_policies_act_as_they_did(expected):
    assert {"policies/chunked", "policies/flow"} < set(expected["policies"])
    for place, about in expected["policies"].items():
        episode = open_dataset(expected["datasets"][about["dataset"]]["place"])[0]
        actions = replayed(load_policy(place, trust=True), episode)
        np.testing.assert_allclose(actions, about["actions"], atol=1e-4, err_msg=place)


def test_a_checkpoint_keeps_its_type(expected):
    weights = Checkpoint(Path("checkpoint")).load()["weights"]
    assert (weights.dtype, weights.tolist()) == (torch.bfloat16, [1.5, -3])


def test_stages_are_whole_and_their_scores_and_estimates_can_be_compared(expected):
    workspace = Workspace.find()
    folders = list(workspace.stages.glob("*/*"))
    assert len(folders) >= 15
    assert all(Slot(workspace, f.parent.name, f.name).verified() for f in folders)
    (group,) = call("compare", "pole", "--json").json["groups"]
    means = {entry["name"]: entry["mean_return"] for entry in group["entries"]}
    assert means == {name: np.mean(returns) for name, returns in expected["returns"].items()}
    for subject in ("tank", "models:/tank-bc@champion"):
        (group,) = call("compare", subject, "--json").json["estimates"]
        (entry,) = (entry for entry in group["entries"] if entry["model_uri"])
        assert {name: entry[name] for name in expected["estimate"]} == pytest.approx(
            expected["estimate"]
        )
    assert call("report", "tank", "--episodes", "0").status == 0


def test_a_tables_champion_takes_its_columns(expected):
    with model_folder("models:/tank-bc@champion", Workspace.find()) as folder:
        served = mlflow.pyfunc.load_model(str(folder)).predict(pd.read_csv("log.csv"))
    np.testing.assert_allclose(served["valve"], expected["valve"], atol=1e-4)


def test_a_promotion_can_be_rolled_back(expected):
    undone = call("promote", "pole-bc", "--rollback", "--json").json
    assert (undone["previous"], undone["champion"]) == ("models:/pole-bc/2", "models:/pole-bc/1")


def test_a_download_is_used_with_no_server(expected):
    (kept,) = Path(".demoflow/downloads").glob("*/steps.npz")
    url = f"https://example.invalid/steps.npz#sha256={kept.parent.name}"
    assert call("data", "import", url, "again.zarr").status == 0
    assert open_dataset("again.zarr")[0].actions.tolist() == [0, 1, 0]


def test_its_experiments_run_again_beside_their_old_models(expected, project):
    """Its receipts, results, pins and records are all met on the way."""
    workspace = "--workspace", Path(".demoflow").resolve()
    project.run(*workspace, experiment=Path("pole.toml").resolve())
    result = project.run(*workspace, experiment=Path("tank.toml").resolve())
    assert result["promotions"][0]["champion"] == "models:/tank-bc/1"
    assert call("gc", "--yes").status == 0
    score = call("evaluate", "models:/pole-bc@champion", "--episodes", "3", "--json").json
    assert score["returns"] == expected["returns"]["bc"]
