"""An exported policy, run by onnxruntime, acts as the original does."""

import json

import gymnasium as gym
import numpy as np
import pytest
import shortcuts
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from projects import call
from registered import small_dt

from demoflow.artifacts.interop.onnx_export import export_onnx
from demoflow.artifacts.policies.storage import save_policy
from demoflow.rl_core import InputError, StageError, fit
from demoflow.rl_core.base.policy import RandomPolicy
from demoflow.rl_core.base.schema import Schema
from demoflow.rl_core.base.spaces import ActionMask, leaf_at, leaves, map_tree, take
from demoflow.rl_core.experts.dqn import QPolicy
from demoflow.rl_core.experts.sac import SquashedGaussian
from demoflow.rl_core.nets.actor_critic import ActorCritic
from demoflow.rl_core.nets.mlp_policy import MLPPolicy
from demoflow.rl_core.nets.moments import Moments

onnxruntime = pytest.importorskip("onnxruntime")

MIXED = Dict(
    arm=Tuple([Box(-5, 50, (2, 2), np.float64), Discrete(3, start=2)]),
    camera=Box(0, 255, (9, 9, 3), np.uint8),
    dials=MultiDiscrete([2, 3]),
    lights=MultiBinary(2),
)


@pytest.fixture(scope="module", autouse=True)
def operators_listed_once():
    shortcuts.for_onnx()


def samples(space, count):
    space.seed(1)
    return map_tree(lambda *rows: np.stack(rows), *(space.sample() for _ in range(count)))


def fitted(policy, observations, gain=3):
    """With a normaliser that is far from the identity, and actions that vary."""
    policy.encoder.fit(Moments().add(policy.packer.pack(observations)))
    with torch.no_grad():
        for name, parameter in policy.named_parameters():
            parameter *= gain if name.endswith("weight") else 0.1
    return policy.eval()


def runner(policy, path):
    session = onnxruntime.InferenceSession(path)

    def run(observations, **more):
        feed = {
            ".".join(["observations", *map(str, place)]): leaf_at(observations, place)
            for place, _ in leaves(policy.observation_space)
        }
        return session.run(["action"], feed | more)[0]

    return run


def test_raw_pendulum_observations_agree_scaling_included(tmp_path):
    torch.manual_seed(0)
    env = gym.make("Pendulum-v1")
    env.reset(seed=0)
    observations = np.stack([env.step(np.float32([1.5]))[0] for _ in range(100)])
    policy = SquashedGaussian(env.observation_space, env.action_space, [16])
    torch.nn.init.normal_(policy.network.linears[-1].weight, std=0.1)
    names = {"observation": ["cos", "sin", "speed"], "action": ["torque"]}
    policy.schema = Schema.of(env.observation_space, env.action_space, names=names, rate=20)
    save_policy(fitted(policy, observations), tmp_path / "swing", None)

    outcome = call("export", tmp_path / "swing", "--format", "onnx", "--output", tmp_path, "--json")
    assert outcome.stderr == "" and outcome.json["path"] == str(tmp_path / "swing.onnx")
    assert outcome.json["outputs"] == [
        {"name": "action", "dtype": "float32", "shape": ["batch", 1]}
    ]
    wanted = policy.act(observations)
    assert 1 < np.abs(wanted).max() < 2  # beyond tanh's own range
    run = runner(policy, tmp_path / "swing.onnx")
    np.testing.assert_allclose(run(observations), wanted, atol=1e-5, rtol=0)
    np.testing.assert_allclose(run(observations[:1]), wanted[:1], atol=1e-5, rtol=0)
    metadata = onnxruntime.InferenceSession(tmp_path / "swing.onnx").get_modelmeta()
    about = json.loads(metadata.custom_metadata_map["demoflow"])
    assert Schema.from_json(about["schema"]) == policy.schema
    assert b"standalone.py" not in (tmp_path / "swing.onnx").read_bytes()


@pytest.mark.parametrize(
    "build",
    [
        lambda: QPolicy(Box(0, 255, (4, 36, 36), np.uint8), Discrete(5, start=-1), [8], [], True),
        lambda: MLPPolicy(MIXED, Box(np.int32([[0, -3]]), np.int32([[9, 3]]), dtype=np.int32), [8]),
    ],
    ids=["q_on_stacked_frames", "mlp_on_nested_parts"],
)
def test_whole_number_actions_are_equal(build, tmp_path):
    torch.manual_seed(0)
    policy = build()
    observations = samples(policy.observation_space, 60)
    export_onnx(fitted(policy, observations), tmp_path / "policy.onnx")
    wanted, given = policy.act(observations), runner(policy, tmp_path / "policy.onnx")(observations)
    assert len(np.unique(wanted)) > 2
    np.testing.assert_array_equal(given, wanted, strict=True)


@pytest.mark.parametrize(
    ("temperature", "chances"), [(1, [0.6, 0.3, 0.1]), (0.5, [36 / 46, 9 / 46, 1 / 46])]
)
def test_a_sampling_policy_draws_with_the_same_chances(temperature, chances, tmp_path):
    policy = ActorCritic(Discrete(2), Discrete(3), [], [], "tanh").eval()
    with torch.no_grad():
        policy.actor.linears[0].weight.zero_()
        policy.actor.linears[0].bias.copy_(torch.tensor([0.6, 0.3, 0.1]).log())
    policy.sample, policy.sampling_temperature = True, temperature
    export_onnx(policy, tmp_path / "policy.onnx")
    actions = runner(policy, tmp_path / "policy.onnx")(np.zeros(40_000, np.int64))
    np.testing.assert_allclose(np.bincount(actions) / 40_000, chances, atol=0.015)


@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [(Box(-3, 3, (3,)), Discrete(4, start=1)), (MIXED, Box(2, 6, (2,)))],
    ids=["discrete", "continuous"],
)
def test_a_dt_acts_alike_from_its_first_step_to_far_past_its_context(
    observation_space, action_space, tmp_path
):
    policy, path = small_dt(observation_space, action_space), tmp_path / "dt.onnx"
    observations, taken = samples(observation_space, 20), samples(action_space, 20)
    rewards = np.linspace(-1, 2, 20, dtype=np.float32)
    save_policy(fitted(policy, observations, gain=1), tmp_path / "dt", None)
    assert call("export", tmp_path / "dt", "--output", path, "--target-return", 9).status == 0

    run, wanted, policy.target_return = runner(policy, path), [], 9
    for t in range(20):
        wanted.append(policy.act(take(observations, slice(t, t + 1))))
        policy.observe(taken[t : t + 1], rewards[t : t + 1])
        for first in (0, max(0, t - 3)):  # all the observations, or only its context's
            seen = take(observations, slice(first, t + 1))
            given = run(seen, actions=taken[:t], rewards=rewards[:t])
            np.testing.assert_allclose(given, wanted[-1], atol=1e-5, rtol=0, strict=True)
    assert len(np.unique(wanted)) > 1
    about = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map["demoflow"]
    assert json.loads(about)["target_return"] == 9


def test_what_would_act_differently_is_not_written(tmp_path):
    class Contrary(MLPPolicy):
        def act(self, observations, envs=None):
            return 1 - super().act(observations, envs)

    spaces = Box(-1, 1, (2,)), Discrete(2)
    with pytest.raises(StageError, match="acts differently"):
        export_onnx(Contrary(*spaces, []), tmp_path / "policy.onnx")
    with pytest.raises(InputError, match="Python code and not a network"):
        export_onnx(RandomPolicy(*spaces), tmp_path / "policy.onnx")
    assert list(tmp_path.iterdir()) == []


def test_a_dt_with_mixed_actions_and_a_mask_has_a_port_for_each_part(tmp_path):
    seen = Dict(observation=Box(-1, 1, (2,)), action_mask=ActionMask(5))
    policy = small_dt(seen, Dict(arm=Box(0, 4, (1,)), gear=MultiDiscrete([3, 2], start=[1, -1])))
    ports = export_onnx(policy, tmp_path / "policy.onnx")
    assert [port["name"] for port in ports["outputs"]] == ["action.arm", "action.gear"]
    observations = samples(seen, 3) | {"action_mask": np.int8([[0, 0, 1, 1, 0]] * 3)}
    actions, rewards = samples(policy.action_space, 2), np.float32([1, 2])
    feed = {f"observations.{key}": part for key, part in observations.items()}
    feed |= {f"actions.{key}": part for key, part in actions.items()} | {"rewards": rewards}
    arm, gear = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, feed)
    np.testing.assert_allclose(arm, policy.act_after(observations, actions, rewards)["arm"], 1e-4)
    assert gear.tolist() == [[3, -1]]


def test_a_flow_policy_takes_its_noise_and_gives_a_chunk(tmp_path):
    observations = samples(MIXED, 30)
    settings = {"history": 2, "horizon": 3, "execute": 2, "flow_steps": 2, "width": 8, "blocks": 1}
    settings |= {"relative_to": "arm.0[0:2]", "angles": "arm.0[3]", "pooling": "spatial-softmax"}
    demos = {"observations": observations, "actions": samples(Box(-1, 1, (2,)), 30)}
    policy = fit("flow-matching", demos, observation_space=MIXED, updates=1, **settings)
    export_onnx(policy, tmp_path / "policy.onnx")
    run, noises = runner(policy, tmp_path / "policy.onnx"), samples(Box(-1, 1, (3, 2)), 2)
    for seen in (1, 5):
        so_far = take(observations, slice(seen))
        given = [run(so_far, noise=noise) for noise in noises]
        wanted = [policy.act_after(so_far, noise=noise) for noise in noises]
        np.testing.assert_allclose(given, wanted, atol=1e-3)
        assert given[0].shape == (2, 2) and abs(given[0] - given[1]).min() > 0.01
