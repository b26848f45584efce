"""An env's schema, and how a policy is aligned to it."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from demoflow.rl_core import InputError, fit
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.nets.actor_critic import ActorCritic
from demoflow.rl_core.rollout.adapter import adapt, schema_of_view
from demoflow.rl_core.rollout.rollouts import evaluate

ARM = "probe_envs:Arm-v0"


def schema(**settings):
    with EnvPool(EnvConfig(**{"id": ARM} | settings)) as pool:
        return pool.schema


def names(schema):
    return {part.name: part.names for part in (*schema.observations, *schema.actions)}


def test_names_follow_views_stacks_and_masks():
    joints, actions = ("pan", "lift"), ("left", "right", "rest")
    assert (schema().rate, schema().robot, schema().actions[0].categories) == (10, "arm", actions)
    assert names(schema()) == {"joints": joints, "load": None, "action": None}
    assert names(schema(observe="joints", frame_stack=2, action_mask=True)) == {
        "action_mask": actions,
        "observation": ("pan[t-1]", "lift[t-1]", "pan", "lift"),
        "action": None,
    }
    with EnvPool(EnvConfig(id=ARM, observe="joints", expert_observe="load")) as pool:
        assert schema_of_view(pool, pool.config.student_keys) == schema(observe="joints")


class Repeat(gym.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


def test_a_wrapper_loses_what_it_may_have_changed():
    flat = schema(wrappers="FlattenObservation")
    assert (flat.observations[0].names, flat.rate) == (None, 10)
    assert flat.actions[0].categories
    repeated = schema(wrappers=f"{__file__}:Repeat")
    assert (repeated.observations[0].names, repeated.rate) == (("pan", "lift"), None)


def test_a_part_that_is_left_out_need_not_be_supported():
    pytest.importorskip("minigrid")
    minigrid = {"id": "MiniGrid-Empty-5x5-v0"}
    wrapped = schema(**minigrid, wrappers="minigrid.wrappers:ImgObsWrapper")
    for each in (wrapped, schema(**minigrid, observe="image")):
        assert each.observation_space.shape == (7, 7, 3)


def test_a_rate_is_never_guessed():
    assert schema(id="Pendulum-v1").is_implied
    pytest.importorskip("mujoco")
    assert schema(id="Hopper-v5").rate == 125


def test_a_wrong_declaration_is_refused():
    with pytest.raises(InputError, match=r"Arm.metadata\['schema'\].*takes 2 different names"):
        schema(kwargs={"joints": ["pan", "pan"]})


@pytest.fixture(scope="module")
def policy():
    """Turns towards the sign of `pan`, as the plain Arm rewards."""
    joints = np.random.default_rng(0).choice([-1, 1], (200, 2)).astype(np.float32)
    demos = {"observations": joints, "actions": (joints[:, 0] > 0).astype(int)}
    spaces = {"observation_space": Box(-1, 1, (2,)), "action_space": Discrete(3)}
    policy = fit("bc", demos, updates=100, lr=0.01, **spaces)
    policy.schema = schema(observe="joints")
    return policy


@pytest.mark.parametrize("masked", [False, True])
def test_a_policy_is_aligned_by_name(policy, masked):
    order = {"joints": ["lift", "pan"], "actions": ["right", "rest", "left"]}
    with EnvPool(EnvConfig(id=ARM, observe="joints", action_mask=masked, kwargs=order)) as pool:
        assert evaluate(pool, policy, range(10)).returns == [3] * 10


def test_a_mask_follows_reordered_actions(policy):
    kwargs = {"actions": ["right", "rest", "left"], "allowed": ["rest"]}
    with EnvPool(EnvConfig(id=ARM, observe="joints", action_mask=True, kwargs=kwargs)) as pool:
        assert evaluate(pool, policy, range(10)).returns == [0] * 10


def test_logits_and_a_mask_without_names_follow_reordered_actions():
    own = schema(observe="joints", action_mask=True)
    policy = ActorCritic(own.observation_space, own.action_space, (), (), "tanh")
    parts = [replace(p, names=None) if p.kind == "mask" else p for p in own.observations]
    policy.schema = replace(own, observations=tuple(parts))
    kwargs = {"actions": ["right", "rest", "left"], "allowed": ["rest"]}
    with EnvPool(EnvConfig(id=ARM, observe="joints", action_mask=True, kwargs=kwargs)) as pool:
        aligned, seen = adapt(pool, policy), pool.reset([0], [0])
        assert aligned.act(seen).tolist() == [1]
    left, right, rest = policy.teach(seen | {"action_mask": [[0, 0, 1]]})["logits"][0]
    assert aligned.teach(seen)["logits"][0].tolist() == [right, rest, left]


def test_a_policy_that_fits_is_not_wrapped(policy):
    with EnvPool(EnvConfig(id=ARM, observe="joints")) as pool:
        assert adapt(pool, policy) is policy


@pytest.mark.parametrize(
    ("kwargs", "difference"),
    [
        ({"joints": ["pan", "grip"]}, "policy has lift, but the env .* has only: pan, grip"),
        ({"actions": ["left", "right", "jump"]}, "'action' is .*jump.* in the env .*rest"),
        ({"rate": 30}, "runs at 30 Hz, and the policy at 10 Hz"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused(policy, kwargs, difference):
    env = EnvConfig(id=ARM, observe="joints", kwargs=kwargs)
    with EnvPool(env) as pool, pytest.raises(InputError, match=difference):
        evaluate(pool, policy, [0])
