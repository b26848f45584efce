"""Experiments with several datasets, and students that start from others, through the command."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box
from projects import TINY, call, computed, digests, stage

from demoflow.artifacts import DatasetWriter, load_policy, open_dataset
from demoflow.flows.plan import facts
from demoflow.flows.plan.graph import load_graph
from demoflow.flows.run.execution import Execution
from demoflow.rl_core import Episode
from demoflow.rl_core.base.schema import Schema

# `tuned` comes before the stages that it needs.
GRAPH = (
    TINY.partition("[students.bc]")[0]
    + """
[students.tuned]
init = "base"
datasets = { demos = 0.7, own = 0.3 }
updates = 10

[students.base]
updates = 20
hidden = [8]

[datasets.own]
policy = "base"
steps = 60

[evaluation]
episodes = 2
"""
)
LOGS = """
estimate.enabled = false
datasets.old.source = "old.zarr"
datasets.new.source = "new.zarr"
students.base = { datasets = "old", updates = 5, hidden = [8] }
"""


def overrides(*changes):
    return [f"--set={change}" for change in changes]


@pytest.fixture(scope="module")
def graph_run(new_project):
    project = new_project()
    project.write("tiny.toml", GRAPH)
    project.first = project.run()
    return project


@pytest.fixture
def rerun(project, graph_run):
    return project.copy_from(graph_run)


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """`demoflow plan` of this text, in a folder with no workspace."""
    monkeypatch.chdir(tmp_path)

    def plan(text, *options):
        Path("x.toml").write_text(text)
        return call("plan", "x.toml", *options)

    return plan


def reasons(project, *options):
    outcome = project.call("plan", "tiny.toml", "--json", *options)
    assert outcome.status == 0, outcome.stderr
    return {s["name"]: s["reasons"] for s in outcome.json["stages"] if not s["cached"]}


def write_logs(path, joints, rewards=False):
    space, rows = Box(-1, 1, (2,)), np.random.default_rng(len(joints[0])).uniform(-1, 1, (9, 11, 2))
    schema = Schema.of(space, space, names={"observation": joints, "action": joints})
    with DatasetWriter(path, space, space, schema=schema) as writer:
        for seen in rows:
            writer.add(Episode(seen, seen[1:], seen[1:, 0] if rewards else None, "truncated"))


def test_each_stage_comes_after_its_inputs(plan):
    stages = {s["name"]: s["inputs"] for s in plan(GRAPH, "--json").json["stages"]}
    assert list(stages.items())[:5] == [
        ("expert", []),
        ("demos", ["expert"]),
        ("base", ["demos"]),
        ("own", ["base"]),
        ("tuned", ["demos", "own", "base"]),
    ]
    assert plan(GRAPH, "--graph").stdout.splitlines()[2:5] == [
        "│   └─▶ base",
        "│       ├─▶ own",
        "│       │   └─▶ tuned               from demos 70%, own 30%, init base",
    ]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("", "expert demos"),
        ("datasets.a = {}", "expert a"),
        ("datasets.demos.steps = 5", "expert demos"),
        ("datasets.a.source = 'a.zarr'\nstudents.bc.datasets = 'a'", "a bc"),
        ("datasets.a.source = 'a.zarr'\nstudents.bc = {}", "expert a demos bc"),
        ("demos.source = 'a.zarr'\ndatasets.b.policy = 'bc'\nstudents.bc = {}", "demos bc b"),
    ],
)
def test_the_expert_and_its_demos_are_added_only_where_they_are_needed(plan, text, names):
    write_logs("a.zarr", ["pan", "lift"])
    stages = plan(f"env.id = 'Pendulum-v1'\n{text}", "--json").json["stages"]
    assert [s["name"] for s in stages if s["kind"] != "evaluation"] == names.split()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("students.base.datasets=own", "cycle, so none can start: own → base → own."),
        ("students.base.init=base", "cycle, so none can start: base → base."),
        ("students.base.datasets=onw", "datasets: there is no dataset 'onw'. Did you mean 'own'?"),
        ("students.tuned.init=bsae", "init: there is no policy 'bsae'. Did you mean 'base'?"),
        ("students.tuned.init=own", "init: there is no policy 'own'."),
        ("students.tuned.init=gone/policy", "gone/policy does not exist"),
        ("datasets.own.policy=bse", "policy: there is no policy 'bse'. Did you mean 'base'?"),
        ("promotion.policies=tune", "there is no policy 'tune'. Did you mean 'tuned'?"),
        ("datasets.onw.steps=5", "there is no dataset 'onw'. Did you mean 'own'?"),
        ("datasets.own.stpes=5", "datasets.own.stpes: unknown key. Did you mean 'steps'?"),
        ("datasets.base={}", "datasets.base: a student has this name too"),
        ("datasets.random={}", "is not random, expert or demos"),
        ("datasets.own.replay=true", "a student has no training episodes"),
        ("students.base.datasets={demos=0.3}", "datasets.demos: this has no effect"),
        ("students.tuned.trust=true", "students.tuned.trust: this has no effect"),
        ("students.tuned.hidden=[16]", "students.tuned.hidden: "),
    ],
)
def test_a_wrong_graph_is_refused_before_any_work(plan, change, message):
    assert plan(GRAPH).status == 0
    outcome = call("run", "x.toml", *overrides(change))
    assert outcome.status == 2 and message in outcome.stderr, outcome.stderr
    assert outcome.stderr.count("\n") == 1 and not Path(".demoflow").exists()


def test_a_dataset_is_recorded_from_its_student(graph_run):
    policy = load_policy(stage(graph_run.first, "base")["path"])
    for episode in open_dataset(stage(graph_run.first, "own")["path"]):
        assert np.array_equal(policy.act(episode.observations[:-1]), episode.actions)


def test_a_run_makes_its_env_once_before_its_stages(rerun, monkeypatch):
    made, make_env = [], facts.make_env
    monkeypatch.setattr(facts, "make_env", lambda config: made.append(config) or make_env(config))
    assert computed(rerun.run("--refresh=own")) == {"own"} and len(made) == 1


def test_a_change_reruns_what_depends_on_it_and_plan_says_why(rerun):
    shares = overrides("students.tuned.datasets.own=0.7")
    assert reasons(rerun, *shares)["tuned"] == [
        "students.tuned.datasets.demos: 0.7 → 0.5",
        "students.tuned.datasets.own: 0.3 → 0.5",
    ]
    steps = overrides("datasets.own.steps=900")
    assert reasons(rerun, *steps) == {
        "own": ["datasets.own.steps: 60 → 900"],
        "tuned": ["waits for own"],
        "evaluate:tuned": ["waits for tuned"],
    }
    assert computed(rerun.run(*steps)) == {"own", "tuned", "evaluate:tuned"}


def test_renaming_reruns_nothing(rerun):
    rerun.write("tiny.toml", GRAPH.replace("own", "a-first").replace("base", "parent"))
    assert computed(rerun.run()) == set()


def test_restating_the_inits_architecture_reruns_nothing(rerun):
    assert reasons(rerun, *overrides("students.tuned.hidden=[8]")) == {}


def test_a_model_and_its_folder_are_one_init(rerun):
    base = stage(rerun.first, "base")
    why = reasons(rerun, *overrides(f"students.tuned.init={base['path']}"))["tuned"]
    assert why and all(reason.startswith("students.tuned.init") for reason in why)
    by_uri = rerun.run(*overrides(f"students.tuned.init={base['model_uri']}"))
    assert digests(by_uri) == digests(rerun.first)
    assert reasons(rerun, *overrides(f"students.tuned.init={base['path']}")) == {}


ENCODER = """
import torch

def Encoder(space):
    return torch.nn.Linear(4, 3)
"""


def test_an_init_that_bundles_code_needs_trust_and_is_keyed_by_content(rerun, new_project):
    rerun.write("tiny.toml", TINY.partition("[students.bc]")[0] + "[evaluation]\nepisodes = 2")
    other = new_project().copy_from(rerun)
    rerun.write("encoder.py", ENCODER)
    own_code = overrides("students.bc={encoder='encoder.py:Encoder', updates=20, hidden=[8]}")
    shutil.copytree(stage(rerun.run(*own_code), "bc")["path"], other.folder / "theirs")
    init = overrides("students.bc={init='theirs', updates=2}")
    refused = other.call("run", "tiny.toml", *init)
    assert refused.status == 2 and "set students.bc.trust = true" in refused.stderr
    other.run(*init, *overrides("students.bc.trust=true"))
    (other.folder / "theirs").rename(other.folder / "moved")
    assert reasons(other, *overrides("students.bc={init='moved', updates=2, trust=true}")) == {}


def test_a_sweep_shares_the_stages_that_its_setting_does_not_reach(rerun):
    outcome = rerun.call("sweep", "tiny.toml", "--json", "--grid=datasets.own.steps=60,900")
    assert [computed(run) for run in outcome.json["runs"]] == [
        set(),
        {"own", "tuned", "evaluate:tuned"},
    ]


def test_a_student_is_tuned_through_the_stages_before_it(rerun):
    tune = ("tune", "tiny.toml", "--json", "--trials=2", "--param=datasets.own.steps=60,900")
    result = rerun.call(*tune).json
    assert result["policy"] == "tuned" and all(trial["score"] for trial in result["trials"])
    refused = rerun.call(*tune, "--policy=base")
    assert refused.status == 2 and "not among the settings that train base" in refused.stderr


def test_a_stage_is_labelled_with_the_overrides_that_reach_it(plan):
    plan(GRAPH)
    changes = ["students.base.lr=0.01", "datasets.own.steps=5", "evaluation.episodes=3"]
    labels = {
        node.stage.name: node.label for node in Execution(load_graph("x.toml", changes)).nodes
    }
    assert (labels["demos"], labels["base"]) == ("seed 0", "seed 0; lr=0.01")
    assert labels["tuned"] == "seed 0; students.base.lr=0.01, datasets.own.steps=5"
    assert labels["evaluate:random"] == "evaluation.episodes=3"


@pytest.mark.parametrize(
    "student", [{"datasets": ["old", "new"]}, {"datasets": "new", "init": "base"}]
)
def test_schemas_that_cannot_be_aligned_are_refused_before_any_student_trains(project, student):
    write_logs(project.folder / "old.zarr", ["pan", "lift"])
    write_logs(project.folder / "new.zarr", ["roll", "lift"])
    settings = "".join(f"students.late.{k} = {json.dumps(v)}\n" for k, v in student.items())
    project.write("tiny.toml", LOGS + settings)
    for command in ("run", "plan"):
        outcome = project.call(command, "tiny.toml")
        assert outcome.status == 2 and "students.late." in outcome.stderr
        assert "pan" in outcome.stderr and "dataset 'new'" in outcome.stderr
    assert not (project.workspace / "stages" / "student").exists()


def test_an_init_of_another_env_is_refused_at_once(plan, graph_run):
    init = stage(graph_run.first, "base")["path"]
    outcome = plan(f"env.id = 'Acrobot-v1'\nstudents.bc.init = '{init}'")
    assert outcome.status == 2 and "students.bc.init: " in outcome.stderr


def test_an_estimate_is_made_on_the_last_dataset_unless_one_is_named(plan):
    write_logs("old.zarr", ["pan", "lift"], rewards=True)
    write_logs("new.zarr", ["lift", "pan"], rewards=True)
    text = LOGS.replace("estimate.enabled = false", "students.both.datasets = ['old', 'new']")

    def logs(*changes):
        stages = plan(text, "--json", *overrides(*changes)).json["stages"]
        return {s["inputs"][0]: s["inputs"][1] for s in stages if s["kind"] == "estimate"}

    assert logs() == {"base": "old", "both": "new"}
    assert logs("estimate.dataset=new") == {"base": "new", "both": "new"}
