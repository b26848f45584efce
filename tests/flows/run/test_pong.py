"""The Pong recipes, cut down to a few steps."""

import pytest
from foreign_files import dqn_replay
from projects import stage

from demoflow.artifacts import load_policy, open_dataset

BRIEF = [
    *("env.max_episode_steps=40", "evaluation.episodes=1", "jobs=1"),
    *("students.dt.updates=2", "students.dt.validation={episodes=1, max_episode_steps=5}"),
]


def run(project, recipe, *changes):
    options = [part for change in (*BRIEF, *changes) for part in ("--set", change)]
    return project.run(*options, experiment=recipe)


def test_the_expert_sees_ram_the_students_pixels_and_each_score_states_its_protocol(project):
    result = run(
        project,
        "pong",
        *("expert.max_steps=64", "expert.warmup_steps=32", "expert.batch_size=8"),
        *("expert.validation={episodes=1, confirm_episodes=1}", "demos.steps=120"),
        "expert.target_return=null",
        *("students.bc.updates=2", "students.bc.validation.max_episode_steps=5"),
        # Each emulator takes a while to load its ROM.
        *("expert.num_envs=2", "demos.num_envs=2", "students.bc.validation.episodes=1"),
    )
    demos = open_dataset(stage(result, "demos")["path"])
    assert demos[0].observations.shape == (41, 4, 84, 84)
    assert load_policy(stage(result, "expert")["path"]).observation_space.shape == (12,)
    assert load_policy(stage(result, "dt")["path"]).observation_space == demos.observation_space
    recorded = demos.provenance["env_details"]
    assert recorded["repeat_action_probability"] == [0, 0.25, 0.25, 0.25]
    assert len(result["scores"]) == 8
    for score in result["scores"]:
        details = score["env_details"]
        assert details["rom_md5"] == recorded["rom_md5"]
        assert (
            details["repeat_action_probability"]
            == {"default": 0, "sticky": 0.25}[score["protocol"]]
        )


@pytest.mark.slow
def test_the_reference_trains_at_full_size_on_dqn_replay(project):
    dqn_replay(project.folder / "logs", [40, 20, 9], 80, [70], side=84)
    result = run(project, "pong-dt", "demos.source=logs", "demos.options.steps=50")
    assert [score["policy"] for score in result["scores"]] == ["random", "dt"] * 2
    assert stage(result, "dt")["metrics"]["updates"] == 2
    settings = load_policy(stage(result, "dt")["path"]).settings
    assert [settings[name] for name in ("context", "blocks", "heads", "width")] == [30, 6, 8, 128]
