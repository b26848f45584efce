"""Simulators are found by their envs' ids, or named with their extra."""

import importlib.util
import sys

import gymnasium as gym
import pytest

from demoflow.rl_core import InputError
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.goals import Goals
from demoflow.rl_core.envs.making import make_env, simulator_references
from demoflow.rl_core.envs.simulators import SIMULATORS, _by_id, simulator_of

IDS = [
    ("LunarLander-v3", "box2d", ["Box2D:"]),
    ("Hopper-v5", "mujoco", ["mujoco:"]),
    ("FetchReach-v4", "robotics", ["gymnasium_robotics:", "mujoco:"]),
    ("MiniGrid-Empty-5x5-v0", "minigrid", ["minigrid:"]),
    ("Meta-World/MT1", "metaworld", ["metaworld:", "mujoco:"]),
    ("parking-v0", "highway", ["highway_env:"]),
    ("gym_pusht/PushT-v0", "pusht", ["gym_pusht:", "pymunk:"]),
]


def need(*libraries):
    for library in libraries:
        if not importlib.util.find_spec(library.rstrip(":")):
            pytest.skip(f"{library} is not installed")


@pytest.mark.parametrize(("name", "extra", "references"), IDS)
def test_a_missing_simulator_is_named_with_its_extra(monkeypatch, name, extra, references):
    monkeypatch.setitem(sys.modules, references[-1][:-1], None)
    with pytest.raises(InputError, match=rf"'{name}' needs .* pip install '\.\[{extra}\]'"):
        make_env(EnvConfig(id=name))


@pytest.mark.parametrize(("name", "extra", "references"), IDS)
def test_an_id_is_found_with_the_libraries_behind_it(name, extra, references):
    need(*references)
    assert simulator_references(EnvConfig(id=name)) == references


@pytest.mark.parametrize("simulator", [s for s in SIMULATORS if s.ids], ids=lambda s: s.home)
def test_every_id_of_a_simulator_leads_to_it(simulator):
    pytest.importorskip(simulator.home)
    ids = {name for name, spec in gym.registry.items() if simulator_of(spec) == simulator}
    retired = {name for name in ids if ".envs.mujoco." in str(gym.spec(name).entry_point)}
    assert {_by_id(name) for name in ids - retired} == {simulator}


def test_a_simulators_module_before_its_id_changes_nothing():
    assert EnvConfig(id="ale_py:ALE/Pong-v5") == EnvConfig(id="ALE/Pong-v5")
    assert EnvConfig(id="mine:ALE/Pong-v5").id == "mine:ALE/Pong-v5"


def test_another_packages_id_gets_the_form_that_finds_it():
    with pytest.raises(InputError, match="write 'gym_aloha:gym_aloha/AlohaInsertion-v0'"):
        make_env(EnvConfig(id="gym_aloha/AlohaInsertion-v0"))


def test_fetch_runs_and_has_goals():
    need("gymnasium_robotics")
    env = make_env(EnvConfig(id="FetchReach-v4"))
    Goals(env)
    env.reset(seed=0)
    assert env.step(env.action_space.sample())[1] in (-1, 0)
