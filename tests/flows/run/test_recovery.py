"""Whatever MLflow misses or loses is put back, with no training."""

import contextlib
import os
import shutil
import socket

import numpy as np
import pytest
from projects import computed, digests, score, stage
from registered import files_of, flip_a_bit

from demoflow.artifacts import load_policy
from demoflow.rl_core import DamagedError

MODELS = ["tiny-bc", "tiny-dt", "tiny-expert"]
OBSERVATIONS = np.random.default_rng(0).normal(size=(40, 4)) * [0.1, 1, 0.1, 1]


def assert_whole(project, result):
    """Nothing was computed, and MLflow has every stage, curve, score and model, once each."""
    client = project.mlflow
    assert computed(result) == set()
    for entry in result["stages"]:
        run = client.get_run(entry["mlflow_run_id"])
        assert (run.info.lifecycle_stage, run.info.status) == ("active", "FINISHED")
        assert run.data.tags["demoflow.digest"] == entry["digest"]
    run_id, scored = stage(result, "bc")["mlflow_run_id"], score(result, "bc")
    assert [point.step for point in client.get_metric_history(run_id, "loss")] == [*range(1, 21)]
    history = client.get_metric_history(run_id, "mean_return")
    assert [point.value for point in history] == [scored["mean_return"]]
    assert client.get_model_version(*scored["model_uri"].split("/")[1:]).run_id == run_id
    assert actions(project, scored["model_uri"]) == actions(project, stage(result, "bc")["path"])


def actions(project, model):
    return load_policy(model, workspace=project.workspace).act(OBSERVATIONS).tolist()


@contextlib.contextmanager
def pyfunc(project):
    """`mlflow.pyfunc`, pointed at the project as a user's script would point it."""
    import mlflow.pyfunc

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{project.workspace}/mlflow.db")
        yield lambda uri: mlflow.pyfunc.load_model(uri, suppress_warnings=True)


def test_an_outage_loses_no_training_and_its_records_arrive_with_the_next_run(warm):
    change = ("--set", "students.bc.lr=3e-3")
    with socket.socket() as closed, pytest.MonkeyPatch.context() as patch:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        patch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{closed.getsockname()[1]}")
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        patch.setattr("demoflow.artifacts.tracking.session.PATIENCE_SECONDS", (0, 0))
        patch.setenv("no_proxy", "127.0.0.1")
        outcome = warm.call("run", "tiny.toml", "--json", *change)
        refusal = warm.call("promote", "models:/tiny-bc/1")
        assert warm.call("compare", "tiny").status == 0
    assert outcome.status == 0 and computed(outcome.json) == {"bc", "evaluate:bc"}
    assert score(outcome.json, "bc")["model_uri"] is None and refusal.status == 1
    for printed in (outcome.stderr, refusal.stderr):
        assert printed.count("cannot be reached") == 1 and "secret" not in printed

    result = warm.run(*change)
    assert_whole(warm, result)
    assert digests(result) == digests(outcome.json) and ("tiny-bc", 2) in warm.versions()


def test_deleted_runs_versions_models_and_experiments_are_put_back(warm):
    client = warm.mlflow
    client.delete_run(stage(warm.first, "bc")["mlflow_run_id"])
    client.delete_model_version("tiny-dt", 1)
    client.delete_registered_model("tiny-expert")
    assert_whole(warm, warm.run())
    versions = [("tiny-bc", 1), ("tiny-dt", 2), ("tiny-expert", 1)]
    assert warm.versions() == versions

    client.delete_experiment(client.get_experiment_by_name("tiny").experiment_id)
    assert_whole(warm, warm.run())
    assert warm.versions() == versions and len(warm.runs("tags.`demoflow.stage` = 'bc'")) == 1


def test_a_cut_database_is_put_back_with_its_champion(warm):
    assert warm.call("promote", "models:/tiny-bc/1").status == 0
    os.truncate(warm.workspace / "mlflow.db", 100_000)
    outcome = warm.call("run", "tiny.toml", "--json")
    assert outcome.status == 0 and "restored, with tiny-bc@champion" in outcome.stderr
    assert_whole(warm, outcome.json)
    assert warm.versions() == [(name, 1) for name in MODELS]
    assert actions(warm, "models:/tiny-bc@champion") == actions(warm, "models:/tiny-bc/1")


def test_a_copied_then_renamed_workspace_hits_its_cache_and_loads_its_models(warm, finished):
    wanted = actions(finished, "models:/tiny-bc/1")
    assert files_of(warm, "models:/tiny-bc/1").is_relative_to(warm.workspace)  # not the original's

    warm.folder = warm.folder.rename(warm.folder.with_name(f"{warm.folder.name} d'été #2 à moi"))
    warm.workspace = warm.folder / ".demoflow"
    with pyfunc(warm) as load:
        # Any command that opens the registry mends its paths, however it is pointed there.
        assert load_policy("models:/tiny-bc/1").act(OBSERVATIONS).tolist() == wanted
        assert load("models:/tiny-bc/1").predict(OBSERVATIONS).tolist() == wanted
    result = warm.run("--set", "name=moved")
    assert computed(result) == set() and digests(result) == digests(warm.first)
    with pyfunc(warm) as load:
        assert load("models:/moved-bc/1").predict(OBSERVATIONS).tolist() == wanted
    assert files_of(warm, "models:/moved-bc/1").is_relative_to(warm.workspace)


def test_a_damaged_model_is_never_served_and_the_next_run_mends_it(warm):
    bc, dt, expert = (files_of(warm, f"models:/{name}/1") for name in MODELS)
    flip_a_bit(bc / "data/policy/weights.safetensors")
    (dt / "MLmodel").write_text("")
    shutil.rmtree(expert)
    with pyfunc(warm) as load, pytest.raises(DamagedError, match="safetensors is damaged"):
        load("models:/tiny-bc/1")
    for command in ("evaluate", "export", "promote", "compare"):
        for name in ("tiny-bc", "tiny-expert"):
            outcome = warm.call(command, f"models:/{name}/1")
            assert (outcome.status, outcome.stdout) == (1, "")
            assert "run its experiment again" in outcome.stderr

    assert_whole(warm, warm.run())
    assert warm.versions() == [(name, 1) for name in MODELS]
    assert warm.call("compare", *(f"models:/{name}/1" for name in MODELS)).status == 0
    with pyfunc(warm) as load:
        assert len(load("models:/tiny-dt/1").predict({"observations": OBSERVATIONS[:1]})) == 1

    shutil.copytree(expert / "data", bc / "data", dirs_exist_ok=True)  # whole, but not its own
    with pytest.raises(DamagedError, match="another policy than the one registered"):
        actions(warm, "models:/tiny-bc/1")
