"""The whole flow, on real Prefect, MLflow and Zarr."""

import json
import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from projects import TINY, computed, digests, finish, score, stage, wait_for

from demoflow.artifacts import open_dataset
from demoflow.artifacts.tracking.version_tags import set_tags, tags_of

POLICIES = ["random", "expert", "bc", "dt"]
STAGES = ["expert", "demos", "bc", "dt", *(f"evaluate:{policy}" for policy in POLICIES)]


def test_the_json_keeps_the_contract(finished):
    result = finished.first
    assert result["name"] == "tiny"
    assert [s["name"] for s in result["stages"]] == STAGES
    kinds = ["expert", "demos", "student", "student", *["evaluation"] * 4]
    assert [s["kind"] for s in result["stages"]] == kinds
    assert computed(result) == set(STAGES)
    assert all(Path(s["path"]).is_absolute() and Path(s["path"]).exists() for s in result["stages"])
    assert stage(result, "expert")["metrics"]["env_steps"] == 512
    bc = stage(result, "bc")["metrics"]
    assert (bc["updates"], bc["stop_reason"]) == (20, "budget")
    assert 0 <= bc["held_out_accuracy"] <= 1 and bc["train_seconds"] > 0

    demos = stage(result, "demos")
    episodes = open_dataset(demos["path"])
    assert demos["metrics"]["episodes"] == len(episodes)
    assert demos["metrics"]["steps"] == sum(map(len, episodes)) >= 200

    uris = [None, "models:/tiny-expert/1", "models:/tiny-bc/1", "models:/tiny-dt/1"]
    assert [(s["policy"], s["model_uri"]) for s in result["scores"]] == list(
        zip(POLICIES, uris, strict=True)
    )
    for entry in result["scores"]:
        assert len(entry["returns"]) == 4 and entry["mean_return"] == np.mean(entry["returns"])
        assert (entry["success_rate"], entry["protocol"]) == (None, "default")


def test_mlflow_holds_a_parent_with_a_child_for_each_stage(finished):
    result, client = finished.first, finished.mlflow
    children = finished.runs(f"tags.mlflow.parentRunId = '{result['mlflow_run_id']}'")
    assert {run.info.run_id for run in children} == {s["mlflow_run_id"] for s in result["stages"]}
    assert {run.info.status for run in finished.runs()} == {"FINISHED"}

    bc, demos = client.get_run(stage(result, "bc")["mlflow_run_id"]), stage(result, "demos")
    assert (bc.data.params["lr"], bc.data.params["env.id"]) == ("0.001", "CartPole-v1")
    assert [m.step for m in client.get_metric_history(bc.info.run_id, "loss")] == [*range(1, 21)]
    assert [i.dataset.digest for i in bc.inputs.dataset_inputs] == [demos["digest"][:32]]

    version = client.get_model_version("tiny-bc", 1)
    assert version.tags.keys() == {"score", "algo", "seed", "datasets", "digest", "demoflow"}
    tags = tags_of(version)
    assert tags["dataset_digest"] == demos["digest"]
    assert tags["expert_digest"] == stage(result, "expert")["digest"]
    assert float(tags["mean_return"]) == score(result, "bc")["mean_return"]


def test_a_rerun_with_its_keys_reordered_is_all_cached_in_prefect(warm):
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter

    settings = {k: dict(reversed(v.items())) for k, v in reversed(tomllib.loads(TINY).items())}
    warm.write("tiny.json", json.dumps(settings))
    runs, versions = len(warm.runs()), warm.versions()
    outcome = finish(warm.start("run", "tiny.json", "--json"))
    assert computed(outcome.json) == set() and digests(outcome.json) == digests(warm.first)
    assert (len(warm.runs()), warm.versions()) == (runs + 1, versions)  # a new parent alone

    flow_run = warm.mlflow.get_run(outcome.json["mlflow_run_id"]).data.tags["prefect.flow_run_id"]
    with warm.entered(), get_client(sync_client=True) as client:

        def states():
            tasks = client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [flow_run]}))
            return {task.name: task.state_name for task in tasks}

        wait_for(lambda: states() == dict.fromkeys(STAGES, "Cached"), seconds=30)


def test_a_students_rate_reruns_only_it_and_plan_says_why(warm):
    change = ("--set", "students.bc.lr=3e-4")
    plan = warm.call("plan", "tiny.toml", *change)
    assert "students.bc.lr: 0.001 → 0.0003" in plan.stdout
    assert computed(warm.call("plan", "tiny.toml", *change, "--json").json) == {"bc", "evaluate:bc"}
    result = warm.run(*change)
    assert computed(result) == {"bc", "evaluate:bc"}
    assert score(result, "bc")["model_uri"] == "models:/tiny-bc/2"


def test_a_dts_target_reruns_only_its_evaluation(warm):
    versions = warm.versions()
    result = warm.run("--set", "students.dt.target_return=7")
    assert computed(result) == {"evaluate:dt"} and score(result, "dt")["target_return"] == 7
    assert (
        "dt (for 7)" in warm.call("run", "tiny.toml", "--set", "students.dt.target_return=7").stdout
    )
    assert "(for" not in warm.call("run", "tiny.toml").stdout  # it asks for each state's best
    assert sorted(warm.versions()) == sorted([*versions, ("tiny-dt", 2)])
    for run, number in ((warm.first, 1), (result, 2)):
        dt = score(run, "dt")
        again = warm.call("evaluate", dt["model_uri"], "--episodes", 4, "--json").json
        assert dt["model_uri"] == f"models:/tiny-dt/{number}"
        assert (again["target_return"], again["returns"]) == (dt["target_return"], dt["returns"])


def test_policies_whose_names_join_alike_get_a_model_each(warm):
    def model(experiment, student):
        warm.write("one.toml", TINY.replace("students.bc", f"students.{student}"))
        options = f"--set=name={experiment}", "--set=students.dt=null"
        result = warm.run(*options, experiment="one.toml")
        return score(result, student)["model_uri"]

    assert model("pole", "bc-small") == "models:/pole-bc-small/1"
    version = warm.mlflow.get_model_version("pole-bc-small", 1)
    set_tags(warm.mlflow, version, {"owner": None})  # as earlier releases left it
    other = model("pole-bc", "small")
    assert re.fullmatch(r"models:/pole-bc-small-\w{6}/1", other)
    assert (model("pole", "bc-small"), model("pole-bc", "small")) == (
        "models:/pole-bc-small/1",
        other,
    )


def test_a_run_names_the_standing_champion_though_it_is_cached(warm):
    warm.write("tiny.toml", re.sub(r"\[students.dt][^[]*", "", TINY))
    assert "champion" not in warm.call("run", "tiny.toml").stdout
    assert warm.call("promote", "models:/tiny-bc/1").status == 0
    printed = warm.call("run", "tiny.toml").stdout
    assert (
        "models:/tiny-bc/1 is the champion.\nDecided earlier: Promoted. There was no champion."
        in printed
    )
    assert warm.call("promote", "tiny-bc", "--rollback").status == 0
    assert "champion" not in warm.call("run", "tiny.toml").stdout


def test_another_name_shares_the_cache_and_gets_its_own_models(warm):
    result = warm.run("--set", "name=it's mine")
    assert computed(result) == set()
    assert score(result, "bc")["model_uri"] == "models:/it-s-mine-bc/1"


def test_a_deleted_dataset_is_recorded_again_from_the_cached_expert(warm):
    shutil.rmtree(next(warm.workspace.glob("stages/demos/*/demos.zarr")))
    result = warm.run("--refresh", "bc")
    assert computed(result) == {"demos", "bc"} and digests(result) == digests(warm.first)


def test_an_expert_that_misses_its_target_fails_before_collection(project):
    outcome = project.call("run", "tiny.toml", "--json", "--set", "expert.target_return=400")
    assert outcome.status == 1 and "Traceback" not in outcome.stderr
    assert "missed its target of 400: its best score in 512 steps was" in outcome.stderr
    assert [s["name"] for s in outcome.json["stages"]] == ["evaluate:random"]
    assert project.versions() == []


def test_seeds_at_once_are_not_mixed_and_match_another_workspace(project, finished):
    result = project.run("--seeds", "0,1,2,3", "--jobs", "2")
    assert digests(finished.first).items() <= digests(result).items()
    experts = [stage(result, "expert", seed) for seed in range(4)]
    assert len({expert["digest"] for expert in experts}) == 4
    for seed, expert in enumerate(experts):
        run = project.mlflow.get_run(expert["mlflow_run_id"]).data
        assert (run.params["seed"], run.tags["demoflow.digest"]) == (str(seed), expert["digest"])


def test_with_no_server_it_prints_one_table_and_no_noise(warm):
    outcome = finish(warm.start("run", "tiny.toml", own_server=True))
    assert outcome.status == 0
    assert outcome.stderr.splitlines() == [f"{name}: cached" for name in STAGES]
    table, notes = outcome.stdout.split("\n\n")
    heading, _, *rows = table.splitlines()
    assert notes == f"Stages: 0 ran, {len(STAGES)} cached\n"
    assert heading.split() == ["policy", "return", "95%", "interval", "time", "cached", "model"]
    assert [row.split()[0] for row in rows] == POLICIES and "models:/tiny-dt/1" in rows[-1]
    assert {path.name for path in warm.folder.iterdir()} == {"tiny.toml", ".demoflow"}


def test_the_flow_is_a_python_function_too(warm):
    from demoflow.flows import run_experiment
    from demoflow.rl_core import InputError

    with warm.entered():
        assert digests(run_experiment(tomllib.loads(TINY))) == digests(warm.first)
        with pytest.raises(InputError, match="Did you mean 'cartpole'"):
            run_experiment("cartpol")
