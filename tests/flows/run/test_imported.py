"""Experiments on other tools' data and agents."""

import shutil

import numpy as np
import pytest
from foreign_files import diffusion_policy, imitation, stable_baselines
from projects import call, computed, score, stage

STUDENT = "[students.bc]\nupdates = 10\nhidden = [8]\n"
IN_CARTPOLE = '[env]\nid = "CartPole-v1"\nmax_episode_steps = 30\n[evaluation]\nepisodes = 2\n'


def test_a_list_of_sources_is_one_stage_keyed_by_content(project):
    imitation(project.folder / "a.npz", obs=np.zeros((7, 4)))
    stable_baselines(project.folder / "b.npz", obs=np.full((5, 4), 0.1))
    project.write("tiny.toml", f'{IN_CARTPOLE}[demos]\nsource = ["a.npz", "b.npz"]\n')
    first = project.run()
    assert [s["name"] for s in first["stages"] if s["kind"] != "evaluation"] == ["demos"]
    assert stage(first, "demos")["metrics"]["episodes"] == 4

    shutil.move(project.folder / "b.npz", project.folder / "moved")
    moved = "--set", 'demos.source=["a.npz", "moved"]'
    assert computed(project.run(*moved)) == set()

    imitation(project.folder / "a.npz", obs=np.zeros((7, 4)), acts=np.array([0, 1, 0, 0, 2]))
    outcome = project.call("run", "tiny.toml", *moved)
    assert outcome.status == 1
    assert "a.npz. Episode 1, step 1: the action holds 2" in outcome.stderr
    assert "Traceback" not in outcome.stderr


def test_with_no_env_students_are_judged_on_held_out_episodes(project):
    diffusion_policy(project.folder / "push.zarr", [4] * 5, unused=np.full(20, np.nan))
    demos = '[demos]\nsource = "push.zarr"\noptions.observation_keys = ["state"]\n'
    project.write("tiny.toml", demos + STUDENT)
    outcome = project.call("run", "tiny.toml", "--json")
    assert (outcome.status, outcome.json["scores"]) == (0, [])
    assert "guessed from the data" in outcome.stderr
    assert stage(outcome.json, "bc")["metrics"]["held_out_loss"] > 0

    changes = "--set", "students.bc.updates=11", "--set", "students.dt.updates=10"
    outcome = project.call("run", "tiny.toml", *changes)
    assert outcome.status == 2
    assert "'dt' needs rewards" in outcome.stderr and "bc: started" not in outcome.stderr


def test_an_sb3_zip_is_an_expert(project, shared_data):
    source = shared_data / "sb3/ppo-MountainCar-v0/model.zip"
    expert = f'[expert]\nalgo = "load"\nsource = "{source}"\n[demos]\nsteps = 100\n'
    env = '[env]\nid = "MountainCar-v0"\n[evaluation]\nepisodes = 20\nseed = 0\n'
    project.write("tiny.toml", env + expert)
    result = project.run()
    assert score(result, "expert")["mean_return"] == pytest.approx(-102.9)
    replay = call("data", "verify", stage(result, "demos")["path"], "--env", "MountainCar-v0")
    assert "episodes replay in MountainCar-v0." in replay.stdout


def test_evaluate_takes_an_sb3_zip(shared_data):
    source = shared_data / "sb3/sac-Pendulum-v1/model.zip"
    outcome = call("evaluate", source, "--episodes", 20, "--seed", 0, "--json")
    assert outcome.json["mean_return"] == pytest.approx(-142.65, abs=0.01)
    outcome = call("evaluate", source, "--env", "CartPole-v1")
    assert (outcome.status, "does not fit the env" in outcome.stderr) == (2, True)
