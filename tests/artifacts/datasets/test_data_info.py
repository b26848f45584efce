"""`demoflow data info` and `data verify`."""

from dataclasses import replace

import numpy as np
import pytest
from foreign_files import d4rl
from gymnasium.spaces import Box, Dict
from projects import call

from demoflow.artifacts import DatasetWriter
from demoflow.rl_core.base.episode import Episode
from demoflow.rl_core.base.policy import RandomPolicy
from demoflow.rl_core.base.schema import Schema
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.rollout.demos import record

SPACES = Dict(state=Box(-9, 9, (3,)), frame=Box(0, 255, (8, 8), np.uint8)), Box(-2, 2, (2,))


def write(path, spaces, episodes, **provenance):
    with DatasetWriter(path, *spaces, provenance=provenance) as writer:
        for episode in episodes:
            writer.add(episode)
    return path


def healthy(returns=(0, 1, 1, 10)):
    generator = np.random.default_rng(0)
    episodes = []
    for total in returns:
        frames = np.zeros((5, 8, 8), np.uint8)
        frames[:, 4, 4] = range(5)
        observations = {"state": generator.normal(size=(5, 3)), "frame": frames}
        rewards = np.array([0, 0, 0, total])
        episodes.append(Episode(observations, generator.uniform(-2, 2, (4, 2)), rewards))
    return episodes


def test_info_shows_a_histogram_and_finds_no_fault_in_healthy_data(tmp_path):
    path = write(tmp_path / "a", SPACES, healthy(), note="[red]as typed\x1b[2J")
    about = call("data", "info", path, "--json").json
    assert about["return_histogram"] == {
        "edges": list(range(11)),
        "counts": [1, 2, 0, 0, 0, 0, 0, 0, 0, 1],
    }
    assert about["warnings"] == []
    text = call("data", "info", path).stdout
    assert [line.count("█") for line in text.splitlines() if "█" in line] == [20, 40, 20]
    assert "[red]as typed [2J" in text

    alike = write(tmp_path / "b", SPACES, healthy([500, 500]))
    assert call("data", "info", alike, "--json").json["return_histogram"]["counts"] == [2]
    assert "500.00" in call("data", "info", alike).stdout


def test_info_shows_the_schema_tasks_and_success(tmp_path):
    schema = Schema.of(*SPACES, names={"action": ["pan", "lift"]}, rate=30, robot="so100")
    with DatasetWriter(tmp_path / "a", schema=schema) as writer:
        for episode, success in zip(healthy(), (True, False, False, None), strict=True):
            writer.add(replace(episode, task="wave", success=success))
    about = call("data", "info", tmp_path / "a", "--json").json
    assert Schema.from_json(about["schema"]) == schema
    assert (about["tasks"], about["success_rate"]) == ({"wave": 4}, 1 / 3)
    text = call("data", "info", tmp_path / "a").stdout
    for line in ("33.3% of 3 episodes; unknown for 1", "30 Hz", "[2]: pan, lift", "4  wave"):
        assert line in text


def test_info_warns_of_constant_columns_duplicates_and_saturation(tmp_path):
    episodes = healthy()
    for episode in episodes:
        episode.observations["state"][:, 1] = 7
        episode.observations["frame"][:] = 3
        episode.actions[:3, 1] = [2, -2, 2]
    state = episodes[0].observations["state"].copy()
    state[2, 0] += 1  # the same actions and last observation, yet no copy
    near = replace(episodes[0], observations=episodes[0].observations | {"state": state})
    path = write(tmp_path / "a", SPACES, [*episodes, near, episodes[1]])
    frame, column, duplicate, saturated = call("data", "info", path, "--json").json["warnings"]
    assert "observations['frame'] never changes" in frame
    assert column == "Constant columns in observations['state']: [1]."
    assert "1 of 6 (5 repeats 1)" in duplicate
    assert "Saturated actions: 75% of column 1 lie" in saturated
    assert call("data", "info", path).stdout.count("Warning: ") == 4


def test_info_on_another_tools_file_points_to_import(tmp_path):
    outcome = call("data", "info", d4rl(tmp_path / "a"))
    assert (outcome.status, "data import" in outcome.stderr) == (2, True)


@pytest.fixture(scope="module")
def cartpole():
    with EnvPool(EnvConfig(id="CartPole-v1")) as pool:
        spaces = pool.observation_space, pool.action_space
        return spaces, record(pool, RandomPolicy(*spaces), [1, 2, 3])


def changed(values, step, value):
    values = values.copy()
    values[step] = value
    return values


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda e: {"seed": 9}, "Episode 1, step 0 does not replay"),
        (lambda e: {"actions": changed(e.actions, 4, 1 - e.actions[4])}, "Episode 1, step 5 does"),
        (lambda e: {"rewards": changed(e.rewards, 3, 0)}, "step 3 does not replay"),
        (lambda e: {"observations": changed(e.observations, -1, 0)}, "the observation holds 0"),
        (lambda e: {"ending": "truncated"}, "stored as truncated, but the env terminates"),
    ],
)
def test_verify_names_the_step_that_does_not_replay(tmp_path, cartpole, change, message):
    spaces, (first, second, third) = cartpole
    path = write(tmp_path / "a", spaces, [first, replace(second, **change(second)), third])
    assert call("data", "verify", path).status == 0
    outcome = call("data", "verify", path, "--env", "CartPole-v1")
    assert (outcome.status, outcome.stdout) == (1, "")
    assert message in outcome.stderr


def test_verify_replays_the_seeded_episodes_with_the_recorded_settings(tmp_path):
    env = {"id": "Pendulum-v1", "kwargs": {"g": 3.0}, "max_episode_steps": 5}
    with EnvPool(EnvConfig(**env)) as pool:
        spaces = pool.observation_space, pool.action_space
        first, second = record(pool, RandomPolicy(*spaces), [1, 2])
    path = write(tmp_path / "a", spaces, [first, replace(second, seed=None)], env=env)
    assert "1 of 2 episodes replay" in call("data", "verify", path, "--env", env["id"]).stdout
    assert call("data", "verify", path, "--env", "CartPole-v1").status == 2
    unrecorded = write(tmp_path / "b", spaces, [first])
    assert call("data", "verify", unrecorded, "--env", env["id"]).status == 1
    assert call("data", "verify", unrecorded, "--env", env["id"], "--env-kwarg=g=3").status == 0


def test_verify_runs_no_code_that_the_data_names_unless_trusted(tmp_path, cartpole, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data_wrapper.py").write_text("open('ran', 'w').close()\nsame = lambda env: env")
    env = {"id": "CartPole-v1", "wrappers": [{"id": "data_wrapper.py:same"}]}
    command = "data", "verify", write(tmp_path / "a", *cartpole, env=env), "--env", env["id"]
    assert (call(*command).status, (tmp_path / "ran").exists()) == (2, False)
    assert (call(*command, "--trust").status, (tmp_path / "ran").exists()) == (0, True)
