"""A run that would compute nothing is answered without Prefect or MLflow, but never wrongly."""

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from projects import call, computed, stage

from demoflow.artifacts.tracking.mlflow_adapter import drop_connections
from demoflow.flows.plan.graph import load_graph
from demoflow.flows.run.receipts import result_from_receipt

AND_ITS_IMPORTS = (
    "import sys; from demoflow.flows.cli import main; status = main(sys.argv[1:]); "
    "sys.exit(status or ' '.join({'prefect', 'mlflow', 'torch'} & set(sys.modules)) or 0)"
)


@pytest.fixture(scope="module")
def shared(new_project, finished, tmp_path_factory):
    """A project that has a receipt, with that run's result as `last`; and a copy of its files."""
    project = new_project().copy_from(finished)
    project.last = project.run()
    return project, shutil.copytree(project.folder, tmp_path_factory.mktemp("saved") / "project")


@pytest.fixture
def rerun(shared):
    """Its files are put back afterwards, in place, as a receipt is for one folder."""
    project, saved = shared
    yield project
    drop_connections()
    shutil.rmtree(project.folder)
    shutil.copytree(saved, project.folder)


def answer(project, *overrides):
    with contextlib.chdir(project.folder):
        return result_from_receipt(load_graph("tiny.toml", overrides))


def test_it_gives_the_flows_json_and_imports_nothing_slow(rerun):
    command = [sys.executable, "-c", AND_ITS_IMPORTS, "run", "tiny.toml", "--json"]
    done = subprocess.run(command, cwd=rerun.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    untimed = [each | {"seconds": 0.0} for each in rerun.last["stages"]]
    assert json.loads(done.stdout) == rerun.last | {"stages": untimed}
    assert done.stderr.splitlines() == [f"{each['name']}: cached" for each in untimed]


def test_from_python_it_starts_no_server(rerun, monkeypatch):
    from demoflow.flows import run_experiment

    monkeypatch.delattr("demoflow.flows.servers.prefect_api.TemporaryServer")
    with contextlib.chdir(rerun.folder):
        result = run_experiment("tiny.toml")
        assert json.loads(json.dumps(result)) == call("run", "tiny.toml", "--json").json == result
    table = result.to_dataframe()
    assert list(table["policy"]) == ["random", "expert", "bc", "dt"]
    assert list(table["mean_return"]) == [score["mean_return"] for score in result["scores"]]
    assert ">models:/tiny-bc/1</td>" in result._repr_html_()


def test_it_is_the_latest_run_for_compare_plan_and_gc(rerun):
    before = rerun.call("compare", "tiny", "--json").json
    other = rerun.run("--set", "students.bc.lr=3e-4")
    assert rerun.call("compare", "tiny", "--json").json != before
    assert answer(rerun) and rerun.call("compare", "tiny", "--json").json == before
    assert "0.001 → 0.01" in rerun.call("plan", "tiny.toml", "--set", "students.bc.lr=0.01").stdout
    assert rerun.call("gc", "--yes").status == 0
    assert answer(rerun) and not Path(stage(other, "bc")["path"]).exists()


def test_a_server_that_is_up_gets_the_run_after_the_table(rerun):
    runs = len(rerun.runs())
    outcome = rerun.call("run", "tiny.toml")
    assert outcome.stdout.count("models:/tiny-bc/1") == outcome.stderr.count("dt: cached") - 1 == 1
    (parent, *_) = rerun.runs("tags.`demoflow.kind` = 'experiment'")
    assert len(rerun.runs()) == runs + 1 and parent.info.run_id != rerun.last["mlflow_run_id"]


def flip(file):
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def first(project, pattern):
    return next(project.workspace.glob(pattern))


LOSSES = {
    "an output": lambda p: flip(Path(stage(p.last, "bc")["path"]) / "weights.safetensors"),
    "a run": lambda p: p.mlflow.delete_run(stage(p.last, "demos")["mlflow_run_id"]),
    "the parent run": lambda p: p.mlflow.delete_run(p.last["mlflow_run_id"]),
    "a version": lambda p: p.mlflow.delete_model_version("tiny-dt", 1),
    "a model's file": lambda p: flip(first(p, "mlartifacts/**/weights.safetensors")),
    "the database": lambda p: (p.workspace / "mlflow.db").unlink(),
    "a seed's record": lambda p: first(p, "results/*/*/0.json").unlink(),
    "the receipt": lambda p: [flip(file) for file in p.workspace.glob("receipts/*")],
    "a killed command's runs": lambda p: p.write(".demoflow/running/dead_0", ""),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_what_is_lost_is_left_to_the_flow(rerun, loss):
    assert answer(rerun)
    LOSSES[loss](rerun)
    assert answer(rerun) is None


def test_another_mlflow_has_not_seen_the_run(rerun, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{rerun.folder}/other.db")
    assert answer(rerun) is None


def test_a_promotion_is_not_announced_twice_or_once_its_alias_has_moved(rerun):
    promotion = 'promotion.policies=["bc"]'
    assert rerun.run("--set", promotion)["promotions"][0]["promoted"]
    assert answer(rerun, promotion) is None
    settled = rerun.run("--set", promotion)
    assert computed(settled) == set() and not settled["promotions"][0]["promoted"]
    assert answer(rerun, promotion)["promotions"] == settled["promotions"]
    rerun.mlflow.delete_registered_model_alias("tiny-bc", "champion")
    assert answer(rerun, promotion) is None
