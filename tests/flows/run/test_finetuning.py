"""Fine-tuning as a stage. Its learning is tested in rl_core/finetuning."""

import shutil
from pathlib import Path

import pytest
import table_tasks
from projects import computed, score, stage

EXPERIMENT = """
env.id = "slider.py:Slider"
expert.source = "slider.py:poor"
demos.episodes = 30
evaluation = { score = "success", episodes = 50 }
students.bc = { updates = 100, lr = 0.01, hidden = [32], horizon = 2, execute = 2 }

[students.finetune]
init = "bc"
max_steps = 3000
updates = 800
batch_size = 64
lr = 3e-3
actor_lr = 1e-3
critic_hidden = [32, 32]
gamma = 0.9
"""
FROM_A_MODEL = """
env.id = "slider.py:Slider"
evaluation = { score = "success", episodes = 50 }
students.more = { algo = "finetune", init = "%s", datasets = [], max_steps = 50, updates = 2 }
"""


@pytest.fixture(scope="module")
def tuned(new_project):
    project = new_project()
    shutil.copy(Path(__file__).parents[2] / "slider.py", project.folder)
    project.write("slide.toml", EXPERIMENT)
    project.first = project.run(experiment="slide.toml")
    return project


def test_it_beats_its_start_and_is_a_model_with_its_lineage_and_its_curve(tuned):
    made = stage(tuned.first, "finetune")
    assert score(tuned.first, "bc")["mean_score"] < 0.7
    assert score(tuned.first, "finetune")["mean_score"] > 0.9
    assert made["model_uri"] == "models:/slide-finetune/1"
    assert {edge["name"] for edge in made["made_from"]} == {"bc", "demos"}
    curve = tuned.mlflow.get_metric_history(made["mlflow_run_id"], "training_success")
    assert (curve[0].step, curve[-1].step) == (0, 3000) and curve[0].value < curve[-1].value
    assert not computed(tuned.run(experiment="slide.toml"))

    assert tuned.call("report", "slide", "--episodes=0", "--output=slide.html").status == 0
    page = (tuned.folder / "slide.html").read_text()
    assert "finetune: training success" in page


def test_a_registered_model_needs_no_demos_and_stays_if_nothing_beats_it(tuned):
    tuned.write("more.toml", FROM_A_MODEL % "models:/slide-finetune/1")
    outcome = tuned.call("run", "more.toml", "--json")
    result = outcome.json
    assert {made["kind"] for made in result["stages"]} == {"student", "evaluation"}
    assert stage(result, "more")["digest"] == stage(tuned.first, "finetune")["digest"]
    assert "so the start is kept" in " ".join(outcome.stderr.split())


def test_it_samples_as_its_init_does(tuned):
    changes = "env.kwargs.discrete=true", "expert.source=slider.py:poor_discrete"
    changes += "students.bc.sample=true", "students.finetune.max_steps=50", "name=sampled"
    changes += ("students.finetune.updates=1",)
    result = tuned.run(*(f"--set={change}" for change in changes), experiment="slide.toml")
    assert stage(result, "finetune")["acting"]["sample"]
    assert score(result, "finetune")["scores"] == score(result, "bc")["scores"]


def test_it_shares_its_budget_between_tasks(project):
    small = "students.finetune={init='bc', max_steps=300, updates=4, validation.episodes=10}"
    options = (f"--set={change}" for change in (*table_tasks.SMALL, small))
    result = project.run(*options, experiment=table_tasks.copy_example(project.folder))
    assert stage(result, "finetune")["metrics"]["env_steps"] == 300
    assert len(score(result, "finetune")["tasks"]) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["students.f.init=dt"], "students.f.init: a Decision Transformer cannot be fine-tuned"),
        (["students.f.init=null"], "needs a policy to improve"),
        (["students.f.reward=success"], "'CartPole-v1' gives neither"),
        (["students.f.validation.stop_return=5"], "has no effect"),
        (["students.again={init='f'}"], "'bc' cannot train a fine-tuned policy"),
        (["students.g={algo='finetune', init='f', actor_hidden=[8]}"], "comes with the init"),
        (["students.bc.datasets=[]"], "should name each dataset once"),
    ],
)
def test_what_cannot_be_fine_tuned_is_refused_before_any_work(project, changes, message):
    options = [f"--set={c}" for c in ("students.f={algo='finetune', init='bc'}", *changes)]
    outcome = project.call("run", "tiny.toml", *options)
    assert outcome.status == 2 and message in " ".join(outcome.stderr.split())
    assert "started" not in outcome.stderr
