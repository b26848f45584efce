"""What cannot work in its env or on its demos is refused before anything trains."""

import re

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from switchboard import ACTIONS

from demoflow.artifacts import DatasetWriter
from demoflow.flows.plan.graph import load_graph
from demoflow.rl_core import Episode, InputError


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(**settings):
    return load_graph(settings)


def write_demos(path, actions=None, rewards=None, ending="terminated"):
    actions = Discrete(2) if actions is None else actions
    with DatasetWriter(path, Box(-9, 9, (4,)), actions) as writer:
        writer.add(Episode(np.zeros((3, 4)), np.zeros((2, *actions.shape), int), rewards, ending))


@pytest.mark.parametrize("actions", ACTIONS)
@pytest.mark.parametrize("algo", ["dqn", "sac", "distill", "flow-matching"])
def test_an_algorithm_that_cannot_take_the_actions_names_those_that_can(actions, algo):
    def check_with(chosen):
        tables = {"expert": {"algo": chosen}}
        tables = tables if algo in ("dqn", "sac") else {"students": {"mine": {"algo": chosen}}}
        check(env={"id": "switchboard:Switchboard", "kwargs": {"actions": actions}}, **tables)

    kind = type(ACTIONS[actions][0]).__name__
    with pytest.raises(InputError, match=f"'{algo}' does not suit the {kind} actions") as refusal:
        check_with(algo)
    suited = re.findall(r"[\w-]+", str(refusal.value).partition("These do: ")[2])
    assert {"ppo"} <= set(suited) or {"bc", "dt", "dagger"} <= set(suited)
    for other in suited:
        check_with(other)


@pytest.mark.parametrize("name", ["diffusion", "gail", "ACT", "bc-rnn", "my_dt", "iql2", "td3"])
def test_a_methods_name_never_means_another_method(name):
    with pytest.raises(InputError, match=f"students.{name}: this reads like the method"):
        check(env={"id": "CartPole-v1"}, students={name: {}})


def test_a_student_is_what_its_name_or_its_algo_says():
    students = {"DT": {}, "small": {}, "bc_2": {}, "gail": {"algo": "iql"}}
    parsed = check(env={"id": "CartPole-v1"}, students=students).experiment.students
    assert [student.algo for student in parsed.values()] == ["dt", "bc", "bc", "iql"]


def test_a_temperature_without_sampling_is_refused():
    with pytest.raises(InputError, match="leave out sample = false"):
        check(env={"id": "CartPole-v1"}, demos={"mix": [{"temperature": 0.1, "sample": False}]})
    with pytest.raises(InputError, match="does nothing without sample = true"):
        check(env={"id": "CartPole-v1"}, students={"bc": {"sampling_temperature": 0.1}})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"expert": {"source": "switchboard:expert"}}, "a loaded expert has no training episodes"),
        ({"demos": {"replay": True, "mix": [{"noise": 0.1}]}}, "demos.mix: .*demos.replay"),
        ({"students": {"distill": {}}}, "logits, and demos.replay records none"),
    ],
)
def test_what_a_replay_cannot_give_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        check(**{"env": {"id": "CartPole-v1"}, "demos": {"replay": True}} | settings)


@pytest.mark.parametrize(
    ("demos", "student", "message"),
    [
        ({}, {"algo": "dt"}, "'dt' needs rewards"),
        ({}, {"algo": "iql"}, "'iql' needs rewards"),
        ({}, {"top_fraction": 0.5}, "top_fraction needs rewards"),
        ({}, {"labels": "probabilities"}, "'bc' needs logits"),
        ({"rewards": np.ones(2), "ending": "unknown"}, {"algo": "iql"}, "unknown_endings"),
        ({"actions": MultiDiscrete([2, 2])}, {"algo": "flow-matching"}, "These do: bc, dt"),
    ],
)
def test_demos_that_lack_what_a_later_student_needs_are_refused(tmp_path, demos, student, message):
    write_demos(tmp_path / "demos", **demos)
    plain = check(demos={"source": "demos"}, students={"bc": {}})
    plain.check_datasets({"demos": tmp_path / "demos"})
    both = check(demos={"source": "demos"}, students={"bc": {}, "last": student})
    with pytest.raises(InputError, match=f"students.last.*{message}"):
        both.check_datasets({"demos": tmp_path / "demos"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"evaluation": {"score": "success"}}, "gives neither"),
        ({"evaluation": {"score": "info.height"}}, r"no info\['height'\]"),
        ({"env": {"id": "CartPole-v1", "wrappers": "NormalizeReward"}}, "keeps statistics"),
    ],
)
def test_with_no_expert_to_find_it_a_wrong_env_is_found_at_once(tmp_path, settings, message):
    write_demos(tmp_path / "demos")
    with pytest.raises(InputError, match=message):
        check(**{"env": {"id": "CartPole-v1"}, "demos": {"source": "demos"}} | settings)
