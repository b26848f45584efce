"""What `[tasks.NAME]` means, and what is refused before any work."""

import numpy as np
import pytest
from gymnasium.spaces import Box
from projects import call
from table_tasks import SPOON, copy_example

from demoflow.artifacts import DatasetWriter
from demoflow.flows.plan.graph import load_graph
from demoflow.flows.plan.grid import load_variants
from demoflow.flows.settings.experiment import load_experiment
from demoflow.rl_core import Episode, InputError

RESCALED = "[{id='RescaleAction', kwargs={min_action=-2.0, max_action=2.0}}]"
NO_EXPERTS = ("tasks.cup.expert=null", "tasks.plate.expert=null")


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return copy_example(tmp_path)


def test_a_task_changes_the_shared_tables_key_by_key():
    experiment = load_experiment(
        {
            "env": {"id": "Some-v0", "kwargs": {"size": 3, "goal": {"x": 0, "y": 0}}},
            "expert": {"algo": "ppo", "clip": 0.1, "max_steps": 9999},
            "tasks": {
                "go up": {"env": {"kwargs": {"goal": {"y": 1}}}},
                "by values": {"expert": {"algo": "dqn"}, "instruction": [" Go ", "Go", "Run"]},
            },
        }
    )
    up, values = experiment.tasks["go up"], experiment.tasks["by values"]
    assert up.env.kwargs == {"size": 3, "goal": {"x": 0, "y": 1}}
    assert (up.instruction, up.expert.clip) == (("go up",), 0.1)
    assert (values.expert.algo, values.expert.max_steps) == ("dqn", 9999)
    assert values.instruction == ("Go", "Run")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["tasks.cup.env.frame_stack=2"], r"cannot do them all.*shape.*the task 'cup'"),
        ([f"tasks.cup.env.wrappers={RESCALED}"], r"cannot do them all.*'action' is Box"),
        (["tasks.plate.instruction=go to the CUP!"], "'cup' and 'plate' share the instruction"),
        (["tasks.cup.env.kwargs.target=fork"], r"tasks\.cup: env: cannot make"),
        (["tasks.cup.env.kwarg.x=1"], r"tasks\.cup: env\.kwarg: unknown key.*kwargs"),
        (["tasks.cup.instructions=Go"], r"tasks\.cup\.instructions: unknown key.*instruction"),
        (["tasks.cup.instruction=[]"], r"tasks\.cup\.instruction: should be a sentence"),
        (["tasks.cup.instruction=?"], r"tasks\.cup\.instruction: should be a sentence"),
        (["tasks.Cup={}"], "'cup' and 'Cup' are too alike"),
        (["tasks.plates.instruction=Go"], "there is no task 'plates'"),
        (["tasks.cup.expert.max_steps=9"], r"tasks\.cup\.expert\.max_steps: this has no effect"),
        (["env.kwargs.target=spoon"], "each task has its own"),
        (["tasks.cup.env.max_episode_steps=null"], r"has this from \[env\]"),
        (["demos.episodes=1"], "cannot use all 2 instructions of the task 'cup'"),
        (["students.bc.init=expert"], "each task has its own expert"),
        (["promotion.policies=expert"], "each task has its own expert"),
        (["datasets.few={from='demos', steps=5}"], r"few\.steps: this has no effect"),
        (["datasets.few={from='demo'}"], r"few\.from: there is no dataset 'demo'"),
        (["datasets.few={from='few'}"], "cycle"),
        (["datasets.few={from='demos', source='x.zarr'}"], "and not both"),
        (["demos.drop=3"], r"demos\.drop: this has no effect.*no demos\.from"),
    ],
)
def test_it_is_refused_before_any_work(file, overrides, message):
    with pytest.raises(InputError, match=message):
        load_graph(file, overrides)


def test_tasks_that_look_different_may_share_a_sentence():
    tasks = {f"g{g}": {"env": {"kwargs": {"g": g}}, "instruction": "Swing up"} for g in (5, 10)}
    settings = {"env": {"id": "Pendulum-v1"}, "tasks": tasks, "students": {"bc": {}}}
    assert {stage.task for stage in load_graph(settings).stages} == {None, "g5", "g10"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (NO_EXPERTS, r"tasks\.cup\.instruction.*no demo had the word 'reach'"),
        (("tasks=null", "env.kwargs.target=cup"), r"has? ?\w* 2 sentences.*Add a \[tasks\.NAME\]"),
    ],
)
def test_imported_sentences_that_the_evaluation_would_not_say_are_refused(file, overrides, message):
    path = file.parent / "told.zarr"
    with DatasetWriter(path, Box(-np.inf, np.inf, (6,)), Box(-1, 1, (2,))) as writer:
        for sentence in ("Go to the cup", "Go to the plate"):
            writer.add(Episode(np.zeros((3, 6)), np.zeros((2, 2)), None, task=sentence))
    graph = load_graph(file, ["demos.source=told.zarr", *overrides])
    with pytest.raises(InputError, match=message):
        graph.check_datasets({"demos": path})


def test_refresh_takes_one_tasks_stage_or_all_of_them(file):
    assert load_graph(file, refresh=["demos/cup"]).refreshed == {"demos/cup"}
    assert load_graph(file, refresh=["demos"]).refreshed == {"demos", "demos/cup", "demos/plate"}


def test_a_sweep_varies_one_task(file):
    variants = load_variants(file, ["tasks.cup.env.max_episode_steps=5,9"])
    one, other = ({stage.name: stage.key({}) for stage in v.graph.stages} for v in variants)
    assert one["demos/plate"] == other["demos/plate"] and one["demos/cup"] != other["demos/cup"]


def test_many_tasks_are_planned_and_drawn_in_a_few_lines(file):
    more = [f"--set={SPOON.replace('tasks.spoon', f'tasks.{name}')}" for name in "abcdef"]
    table, drawing = (call("plan", file, *more, *flag).stdout for flag in ((), ["--graph"]))
    assert "demos/* (8)" in table and len(table.splitlines()) < 15
    assert "└─▶ evaluate:bc/*" in drawing and "each of: a, b, c, cup, d, e, f, plate" in drawing
