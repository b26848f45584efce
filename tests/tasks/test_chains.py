"""Whole chains of real stages: on each kind of action, with masks, and in each simulator."""

import importlib.util
import json

import numpy as np
import pytest
from switchboard import ACTIONS

from demoflow.artifacts import load_policy, open_dataset
from demoflow.artifacts.interop.exports.minari import export_minari
from demoflow.artifacts.interop.onnx_export import export_onnx
from demoflow.artifacts.pyfunc import PyfuncPolicy
from demoflow.rl_core import InputError, StageError
from demoflow.rl_core.base.monitor import Monitor
from demoflow.rl_core.base.packing import Packer
from demoflow.rl_core.base.spaces import is_masked, stack

VALIDATION = {"episodes": 1, "confirm_episodes": 1, "every": 10**6}
PPO = {"algo": "ppo", "num_envs": 2, "max_steps": 32, "steps_per_round": 16, "batch_size": 16}
REPLAY = {"num_envs": 1, "max_steps": 24, "warmup_steps": 12, "batch_size": 8, "replay_size": 99}
HER = REPLAY | {"algo": "sac", "her": True, "steps_per_round": 6, "updates_per_round": 1}
BC = {"algo": "bc", "updates": 60, "lr": 2e-2, "batch_size": 16, "hidden": [16]}
DAGGER = BC | {"algo": "dagger", "rounds": 1, "labels_per_round": 8, "num_envs": 2}
DT = {"algo": "dt", "updates": 60, "lr": 1e-2, "batch_size": 16, "warmup_updates": 0}
DT |= {"context": 2, "width": 16, "blocks": 1, "heads": 1, "dropout": 0}
DQN = REPLAY | {"algo": "dqn", "steps_per_round": 6}
SLOW = pytest.mark.slow
# The Dict holds a Tuple, and every kind of part but a MultiDiscrete.
KINDS = [pytest.param(kind, marks=[] if kind == "dict" else SLOW) for kind in ACTIONS]


@pytest.fixture
def run(runner, tmp_path):
    def run(**settings):
        if "expert" in settings:
            settings["expert"] = {"validation": VALIDATION} | settings["expert"]
        (file := tmp_path / "trial.json").write_text(json.dumps(settings))
        return runner.run(file)

    return run


def scores(outputs, name="mean_return"):
    evaluations = {k: v for k, v in outputs.items() if k.startswith("evaluate:")}
    return {k.removeprefix("evaluate:"): v.metrics[name] for k, v in evaluations.items()}


def switchboard(actions):
    env = {"id": "switchboard:Switchboard", "kwargs": {"actions": actions}}
    return {"env": env, "demos": {"steps": 80}, "evaluation": {"episodes": 10}}


@pytest.mark.parametrize("actions", KINDS)
def test_a_functions_actions_are_learned_served_and_sent_through_minari(run, tmp_path, actions):
    (space, *right), settings = ACTIONS[actions], switchboard(actions)
    students = {"bc": BC, "dt": DT, "dagger": DAGGER}
    outputs = run(**settings, expert={"source": "switchboard:expert"}, students=students)
    assert scores(outputs) == dict.fromkeys(["expert", *students], 4) | {
        "random": pytest.approx(1.7, abs=1)
    }

    cues = [[cue, list(ACTIONS).index(actions) / 4] for cue in (-1, 1)]
    served = PyfuncPolicy(load_policy(outputs["bc"].path)).predict(cues)
    for part in Packer(space).parts:
        given, wanted = served, stack(right)
        for key in part.path:
            given, wanted = given[str(key)], wanted[key]
        assert given.dtype == part.space.dtype
        np.testing.assert_allclose(given, wanted, atol=0.6)

    demos = open_dataset(outputs["demos"].path)
    export_minari(demos, tmp_path / "board-v0", False, Monitor())
    again = run(**settings | {"demos": {"source": "board-v0"}}, students={"bc": BC})
    assert again["demos"].ref.digest == demos.digest and scores(again)["bc"] == 4


@pytest.mark.parametrize("actions", KINDS)
def test_ppo_learns_them_and_its_replay_becomes_demos(run, actions):
    expert = PPO | {"num_envs": 16, "max_steps": 2560, "steps_per_round": 128, "batch_size": 64}
    expert |= {"lr": 1e-2, "gamma": 0.1, "epochs": 4, "hidden": [16]}
    outputs = run(**switchboard(actions) | {"demos": {"replay": True}}, expert=expert)
    assert scores(outputs)["expert"] == 4
    returns = [episode.total_reward for episode in open_dataset(outputs["demos"].path)]
    assert len(returns) == 2560 / 4 and np.mean(returns[:32]) + 1 < np.mean(returns[-32:])
    assert outputs["expert"].metrics["validation_episodes"] == 1


@SLOW
@pytest.mark.parametrize("actions", ACTIONS)
def test_their_policies_go_to_onnx_with_a_port_for_each_part(run, tmp_path, actions):
    pytest.importorskip("onnxruntime")
    outputs = run(**switchboard(actions), expert=PPO, students={"bc": BC, "dt": DT})
    parts = Packer(ACTIONS[actions][0]).parts
    for name in ("expert", "bc", "dt"):
        # It compares the file's actions with the policy's.
        ports = export_onnx(load_policy(outputs[name].path), tmp_path / f"{name}.onnx")["outputs"]
        assert [port["dtype"] for port in ports] == [part.space.dtype.name for part in parts]


@pytest.mark.parametrize("expert", [DQN, pytest.param(PPO, marks=SLOW)], ids=["dqn", "ppo"])
def test_no_policy_plays_what_the_mask_forbids_though_it_pays_more(run, tmp_path, expert):
    """A forbidden action would stop its stage. These policies have hardly been trained."""
    students = {
        "bc": BC,
        "dt": DT | {"sample": True},
        "dagger": DAGGER,
        "iql": BC | {"algo": "iql"},
    }
    students |= {"soft": BC | {"labels": "probabilities"}, "distill": BC | {"algo": "distill"}}
    students |= {"chunks": BC | {"history": 2, "horizon": 2, "execute": 1}}
    settings = {
        "env": {"id": "probe_envs:Doors-v0", "action_mask": True},
        "demos": {"steps": 30, "mix": [{"sample": True}, {"noise": 0.5}]},
        "evaluation": {"episodes": 10},
    }
    students = {name: student | {"updates": 2} for name, student in students.items()}
    outputs = run(**settings, expert=expert, students=students)
    assert len(scores(outputs)) == 9 and max(scores(outputs).values()) <= 3

    demos = open_dataset(outputs["demos"].path)
    for episode in demos:
        assert episode.observations["action_mask"][range(3), episode.actions - 1].all()
    request = {"observation": [0] * 4, "action_mask": np.eye(4, dtype=int).tolist()}
    for name in ("expert", "bc", "iql", "distill"):
        served = PyfuncPolicy(load_policy(outputs[name].path))
        assert served.predict(request).tolist() == [1, 2, 3, 4]

    export_minari(demos, tmp_path / "doors-v0", False, Monitor())
    again = open_dataset(run(**settings | {"demos": {"source": "doors-v0"}})["demos"].path)
    assert is_masked(again.observation_space)
    np.testing.assert_equal(*([(e.observations, e.actions) for e in d] for d in (again, demos)))


@pytest.mark.parametrize(
    ("library", "env", "expert", "score"),
    [
        ("Box2D", {"id": "LunarLander-v3"}, PPO, "max_reward"),
        ("mujoco", {"id": "Hopper-v5"}, PPO, "info.x_position"),
        ("gymnasium", {"id": "Taxi-v4", "action_mask": True}, PPO, "return"),
        ("minigrid", {"id": "MiniGrid-Empty-5x5-v0", "observe": "image"}, PPO, "return"),
        ("gymnasium_robotics", {"id": "FetchReach-v4"}, HER, "success"),
        ("highway_env", {"id": "parking-v0"}, HER, "success"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tiny_chain_runs_in_each_simulator(run, library, env, expert, score):
    if not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")
    outputs = run(
        env=env | {"max_episode_steps": 4},
        expert=expert | {"hidden": [8]},
        demos={"steps": 8},
        students={"bc": BC | {"updates": 2}},
        evaluation={"episodes": 1, "score": score},
    )
    assert scores(outputs, "score_name") == dict.fromkeys(["random", "expert", "bc"], score)
    assert scores(outputs, "mean_length") == dict.fromkeys(["random", "expert", "bc"], 4)
    assert np.isfinite(list(scores(outputs, "mean_score").values())).all()
    assert [len(episode) for episode in open_dataset(outputs["demos"].path)] == [4, 4]
    assert outputs["expert"].metrics["env_steps"] == expert["max_steps"]


@SLOW
def test_the_number_of_recording_processes_is_in_no_key_and_no_result(run, runner, tmp_path):
    demos = {"steps": 200, "num_envs": 4, "mix": [{"sample": True}, {"checkpoint": 0}]}
    first = run(**switchboard("dict") | {"demos": demos}, expert=PPO)["demos"]
    again = runner.run(tmp_path / "trial.json", "demos.processes=2", refresh=["demos"])["demos"]
    assert again.ref == first.ref and not again.cautions
    assert "failed" not in (again.folder / "history.jsonl").read_text()


def test_a_level_with_a_temperature_draws_from_the_softmax_of_the_experts_logits(run):
    settings = {"env": {"id": "CartPole-v1"}, "evaluation": {"episodes": 1}}
    demos = {"steps": 3000, "mix": [{"temperature": 0.05}]}
    episodes = open_dataset(run(**settings, expert=DQN, demos=demos)["demos"].path)
    logits = np.concatenate([episode.extras["logits"] for episode in episodes])
    best = np.concatenate([episode.actions for episode in episodes]) == logits.argmax(1)
    expected = np.mean(1 / (1 + np.exp(-np.ptp(logits, axis=1) / 0.05)))
    assert 0.6 < expected < 0.95  # so neither the best action nor a temperature of 1 would pass
    assert best.mean() == pytest.approx(expected, abs=0.03)


def test_an_env_that_carries_state_is_refused_before_its_expert_trains(run):
    env = {"id": "Pendulum-v1", "wrappers": ["NormalizeObservation"]}
    with pytest.raises(InputError, match=r"^env: NormalizeObservation keeps statistics"):
        run(env=env, expert=PPO)


def test_an_expert_that_finished_no_episode_has_no_replay(run):
    with pytest.raises(StageError, match=r"demos\.replay: the expert finished no episode"):
        run(env={"id": "Pendulum-v1"}, expert=PPO, demos={"replay": True})
