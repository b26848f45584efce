"""Datasets that are recorded from the expert or a student, through the real stages."""

import json

import pytest
from bare_runs import Killed

from demoflow.artifacts import load_policy, open_dataset

EXPERT = """
def act(observation):
    return int(observation["joints"][0] > 0)
"""
TRAINING = {"updates": 80, "lr": 2e-2, "batch_size": 16, "warmup_updates": 0}
STUDENTS = {
    "bc": TRAINING | {"hidden": [16], "history": 2},
    "chunked": TRAINING | {"algo": "bc", "hidden": [16], "horizon": 2, "execute": 2},
    "dt": TRAINING | {"context": 2, "width": 16, "blocks": 1, "heads": 1, "target_return": 3},
}


@pytest.fixture
def experiment(tmp_path):
    def write(students=(), **datasets):
        (tmp_path / "turn.py").write_text(EXPERT)
        env = {"id": "probe_envs:Arm-v0", "observe": "joints", "expert_observe": ["joints", "load"]}
        settings = {
            "env": env,
            "expert": {"source": "turn.py:act", "validation": {"episodes": 1}},
            "demos": {"episodes": 30},
            "datasets": datasets,
            "students": {name: STUDENTS[name] for name in students},
            "evaluation": {"episodes": 2},
        }
        (file := tmp_path / "arm.json").write_text(json.dumps(settings))
        return file

    return write


def test_students_are_recorded_with_the_envs_schema_and_episodes_of_their_own(runner, experiment):
    datasets = {
        "more": {"episodes": 5},
        "from_bc": {"policy": "bc", "episodes": 6},
        "noisy": {"policy": "bc", "episodes": 20, "mix": [{"noise": 0.5}]},
        "from_dt": {"policy": "dt", "episodes": 7, "sample": True, "successful": True},
    }
    outputs = runner.run(experiment(["bc", "dt"], **datasets))
    opened = {name: open_dataset(outputs[name].path) for name in ("demos", *datasets)}
    for dataset in opened.values():
        assert (dataset.schema.observations[0].names, dataset.schema.rate) == (("pan", "lift"), 10)
        assert dataset.successes == [episode.total_reward == 3 for episode in dataset]
    assert load_policy(outputs["bc"].path).schema == opened["demos"].schema
    assert opened["from_bc"].successes == [True] * 6 and opened["from_dt"].successes == [True] * 7
    assert set(opened["noisy"].successes) == {True, False}
    assert opened["noisy"][0].source == f"policy {outputs['bc'].ref.digest[:12]}, noise = 0.5"
    seeds = [episode.seed for dataset in opened.values() for episode in dataset]
    assert len(set(seeds)) == len(seeds) == 68


def test_a_recording_of_a_student_resumes_exactly(runner, experiment):
    kept = {"policy": "dt", "episodes": 12, "num_envs": 4, "successful": True}
    file = experiment(["dt"], kept=kept | {"mix": [{"noise": 0.3}]})
    unbroken = runner.run(file)["kept"].ref
    with pytest.raises(Killed):
        runner.run(file, "checkpoint_seconds=0", refresh=["kept"], at_checkpoint=lambda _: True)
    resumed = runner.run(file, refresh=["kept"])["kept"]
    assert resumed.ref == unbroken and resumed.metrics["resumed_from"] > 0


def test_a_student_that_predicts_chunks_is_recorded_one_action_a_step(runner, experiment):
    """Episodes have 3 steps, so each ends within a chunk, whose rest must not reach the next."""
    recording = {"policy": "chunked", "episodes": 12, "num_envs": 4, "mix": [{"noise": 0.3}]}
    outputs = runner.run(experiment(["chunked"], own=recording))
    policy, episodes = load_policy(outputs["chunked"].path), list(open_dataset(outputs["own"].path))
    assert len(episodes) == 12
    for episode in episodes:
        policy.reset()
        alone = [policy.act(observation[None])[0] for observation in episode.observations[:-1]]
        assert episode.extras["intended_actions"].tolist() == alone
        # A chunk's first action follows the observation that it was predicted from.
        assert alone[::2] == (episode.observations[:-1:2, 0] > 0).tolist()
    # Its second does not: the arm moves at random.
    assert any(e.extras["intended_actions"][1] != (e.observations[1, 0] > 0) for e in episodes)
