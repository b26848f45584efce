"""Each task has its own stages, and one student learns them all."""

import json
from collections import Counter

import pytest
from bare_runs import forecast, unchecked_stages
from table_tasks import SMALL, SPOON, copy_example

from demoflow.artifacts import load_policy, open_dataset
from demoflow.artifacts.store.workspace import Workspace
from demoflow.flows.terminal.scored_tasks import scored_tasks
from demoflow.rl_core import InputError
from demoflow.rl_core.base.monitor import Monitor
from demoflow.rl_core.rollout.evaluation_config import EvaluationConfig
from demoflow.rl_core.rollout.task_scoring import choose_tasks, score_tasks

LEARNED = ("evaluation.episodes=20", "students.bc.updates=400", "students.bc.lr=5e-3")


@pytest.fixture
def file(tmp_path):
    return copy_example(tmp_path)


@pytest.fixture(scope="module")
def learned(runner, tmp_path_factory):
    file = copy_example(tmp_path_factory.mktemp("learned"))
    return runner.run(file, *LEARNED), Workspace(file.parent / ".demoflow")


def score_of(output):
    return json.loads((output.path / "score.json").read_text())


def score_again(learned, names=(), instructions=(), episodes=20, **hooks):
    outputs, home = learned
    policy = load_policy(outputs["bc"].path, workspace=home.root)
    config = EvaluationConfig(episodes=episodes, score="success")
    with scored_tasks(outputs["bc"].path, home, trust=False) as tasks:
        chosen = choose_tasks(tasks, names, instructions)
        return score_tasks(chosen, policy, config, Monitor(), **hooks)


def test_one_student_does_each_task_and_fails_on_the_others_instruction(learned):
    score = score_of(learned[0]["evaluate:bc"])
    assert score["tasks"].keys() == {"cup", "plate"} and min(score["tasks"].values()) >= 0.8
    assert score["episode_tasks"] == ["cup"] * 20 + ["plate"] * 20
    assert score_again(learned) == score
    assert score_again(learned, ["cup"], ["go to the plate"])["mean_score"] <= 0.3
    with pytest.raises(InputError, match="no demo had the word 'fork'"):
        score_again(learned, ["cup"], ["Go to the fork"])
    with pytest.raises(InputError, match=r"no task 'plat'.*plate"):
        score_again(learned, ["plat"])


def test_demos_take_each_wording_in_turn(learned):
    assert Counter(open_dataset(learned[0]["demos"].path).tasks) == {
        "Go to the cup": 50,
        "Reach for the mug": 50,
        "Go to the plate": 100,
    }


def test_a_caller_is_given_each_state_and_each_episode(learned):
    states, episodes = Counter(), []
    score = score_again(
        learned,
        episodes=2,
        on_state=lambda task, pool, seeds: states.update((task.name, s) for s in seeds.values()),
        on_episode=lambda task, episode: episodes.append((task.name, episode)),
    )
    assert states == {(name, episode.seed): len(episode) + 1 for name, episode in episodes}
    assert [episode.total_reward for _, episode in episodes] == score["returns"]
    assert [episode.task for _, episode in episodes] == [
        *("Go to the cup", "Reach for the mug"),
        *("Go to the plate", "Go to the plate"),
    ]


def test_only_what_a_change_of_the_tasks_reaches_is_computed(runner, file):
    runner.run(file, *SMALL)
    student = {"demos", "bc", "evaluate:bc", "evaluate:bc/cup", "evaluate:bc/plate"}
    baselines = {"evaluate:random", "evaluate:expert"}

    reworded = (*SMALL, "tasks.cup.instruction=Find the cup")
    assert forecast(file, *reworded)["demos"] == [
        'tasks.cup.instruction: ["Go to the cup", "Reach for the mug"] → ["Find the cup"]'
    ]
    runner.run(file, *reworded)
    assert runner.computed == student

    assert "the task 'spoon' was added" in forecast(file, *reworded, SPOON)["bc"]
    runner.run(file, *reworded, SPOON)
    names = ("expert", "demos", "evaluate:random", "evaluate:expert", "evaluate:bc")
    assert runner.computed == student | baselines | {f"{name}/spoon" for name in names}

    runner.run(file, *SMALL, "tasks.plate=null")
    assert runner.computed == (student | baselines) - {"evaluate:bc/plate"}


def test_the_order_of_tasks_changes_no_key():
    def identities(names):
        settings = {"env": {"id": "CartPole-v1"}, "students": {"bc": {}}}
        settings["tasks"] = {name: {"env": {"max_episode_steps": len(name)}} for name in names}
        return json.dumps([stage.identity({}) for stage in unchecked_stages(settings).values()])

    assert identities(["long", "longer"]) == identities(["longer", "long"])


def test_a_student_is_validated_recorded_and_continued_on_every_task(runner, file):
    outputs = runner.run(
        file,
        *SMALL,
        "students.bc.validation={episodes=2, every=2}",
        "datasets.rollouts={policy='bc', episodes=2}",
        "datasets.cups={from='rollouts', keep_tasks='Reach for the mug'}",
        "students.next={init='bc', datasets=['demos', 'cups'], updates=2}",
        "evaluation.protocols.spoons.env_kwargs.target=spoon",
    )
    assert "validation_score" in outputs["bc"].metrics
    assert open_dataset(outputs["rollouts"].path).tasks == [
        *("Go to the cup", "Reach for the mug"),
        *("Go to the plate", "Go to the plate"),
    ]
    assert len(open_dataset(outputs["cups"].path)) == 1
    assert score_of(outputs["evaluate:next"])["tasks"].keys() == {"cup", "plate"}
    assert score_of(outputs["evaluate:expert:spoons"])["mean_score"] < 1


def test_dagger_asks_each_tasks_own_expert(runner, file):
    """Two demos of a task are far too few to clone, so the rest is learned from the labels."""
    budget = "updates=800, lr=1e-2, hidden=[64]"
    students = f"students={{bc={{{budget}}}, dagger={{{budget}, rounds=4, labels_per_round=900}}}}"
    outputs = runner.run(file, "demos.episodes=2", "evaluation.episodes=20", students)
    assert score_of(outputs["evaluate:bc"])["mean_score"] <= 0.4
    assert min(score_of(outputs["evaluate:dagger"])["tasks"].values()) >= 0.7


def test_tasks_may_have_experts_of_different_kinds(runner, file):
    trained = "{max_steps=32, num_envs=2, steps_per_round=16, batch_size=16, validation.episodes=1}"
    outputs = runner.run(file, *SMALL, f"tasks.plate.expert={trained}")
    assert outputs["expert/plate"].metrics["env_steps"] == 32
    assert open_dataset(outputs["demos/plate"].path).extras == ["values"]
    assert open_dataset(outputs["demos"].path).extras == []


def test_a_model_of_many_tasks_is_told_them_as_an_expert(runner, file, learned):
    source = learned[0]["bc"].path
    experts = [f"tasks.{name}.expert.source={source}" for name in ("cup", "plate")]
    outputs = runner.run(file, *LEARNED, *experts, "students={}", "demos.episodes=2")
    assert score_of(outputs["evaluate:expert"]) == score_of(learned[0]["evaluate:bc"])


def test_imported_sentences_are_scored_in_tasks(runner, file, learned):
    imported = f"demos={{source='{learned[0]['demos'].path}'}}"
    no_experts = ("tasks.cup.expert=null", "tasks.plate.expert=null")
    outputs = runner.run(file, *SMALL, imported, *no_experts)
    assert load_policy(outputs["bc"].path).needs_tasks and "evaluate:expert" not in outputs
    assert score_of(outputs["evaluate:bc"])["tasks"].keys() == {"cup", "plate"}


def test_imported_sentences_need_no_env(runner, file, learned):
    imported = f"demos={{source='{learned[0]['demos'].path}'}}"
    no_env = ("tasks=null", "env=null", "evaluation=null", "estimate={members=3, updates=2}")
    outputs = runner.run(file, "students.bc.updates=2", imported, *no_env)
    assert load_policy(outputs["bc"].path).needs_tasks and "estimate:bc" in outputs


def test_a_sentence_models_content_is_in_the_key_and_its_place_is_not(file):
    def key_with(name, weights):
        (folder := file.parent / name).mkdir()
        (folder / "modules.json").write_text("[]")
        (folder / "model.safetensors").write_text(weights)
        return unchecked_stages(file, [f"students.bc.text_encoder={name}"])["bc"].key({})

    assert key_with("one", "weights") == key_with("copy", "weights") != key_with("new", "others")
