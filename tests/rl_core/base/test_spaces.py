import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from small_runs import probe, random_demos, small, train_expert, train_student, validated_once

from demoflow.rl_core.base.errors import InputError
from demoflow.rl_core.base.packing import Packer
from demoflow.rl_core.base.spaces import space_from_json, space_to_json
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.nets.encoders import Encoder
from demoflow.rl_core.nets.mlp_policy import MLPPolicy
from demoflow.rl_core.rollout.rollouts import evaluate


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


LARGEST = np.finfo(np.float32).max
OBSERVATIONS = {
    "discrete": Discrete(3, start=-5),
    "binary": MultiBinary(3),
    "binary_grid": MultiBinary((2, 3)),
    "multidiscrete": MultiDiscrete([[2, 3], [4, 2]], start=[[1, -1], [0, 7]]),
    "scalar": Box(-1, 1, ()),
    "matrix": Box(-np.inf, np.inf, (2, 3), np.float64),
    "bytes": pixels(5),
    "tuple": Tuple([Discrete(2), Box(0, 1, (2,))]),
    "nested": Dict(z=Box(0, 1, (1,)), a=Tuple([Discrete(3), pixels(8, 8, 3)]), m=MultiBinary(2)),
    "two_images": Dict(left=pixels(8, 8), right=pixels(9, 10, 1)),
    "grey": pixels(9, 12),
    "channels_last": pixels(9, 12, 3),
    "channels_first": pixels(3, 9, 12),
    "stacked_last": pixels(2, 9, 12, 3),
    "stacked_first": pixels(2, 3, 9, 12),
    "large": pixels(36, 40, 1),
}
ACTIONS = {
    "offset": Discrete(3, start=-1),
    "odd": Box(np.float32([0.1, -300, 4]), np.float32([0.3, -7, 4])),
    "infinite": Box(np.float32([-np.inf, 5, -1]), np.float32([np.inf, np.inf, 1])),
    "huge": Box(-LARGEST / 4, LARGEST / 4, (1,)),
    "matrix": Box(-0.1, 0.7, (2, 2), np.float64),
    "scalar": Box(-1, 3, ()),
    "whole": Box(-2, 5, (2,), np.int64),
}
COMPOSITE = {
    "grid": MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [-2, 0]]),
    "flags": MultiBinary((2, 2)),
    "pair": Tuple([Discrete(2), Discrete(3, start=5)]),
    "boxes": Dict(left=ACTIONS["infinite"], right=ACTIONS["whole"]),
}
TINY = {
    "dqn": {"max_steps": 24, "warmup_steps": 8, "updates_per_round": 1},
    "sac": {"max_steps": 24, "warmup_steps": 8, "updates_per_round": 1},
    "ppo": {"max_steps": 24, "steps_per_round": 8, "epochs": 1},
}


def trained_policies(env, experts):
    validation = {"episodes": 1, "confirm_episodes": 1}
    for algo in experts:
        config = small(algo, num_envs=2, batch_size=8, validation=validation, **TINY[algo])
        yield train_expert(config, env, 0).policy
    demos = random_demos(env, 4)
    for algo in ("bc", "dt"):
        yield train_student(validated_once(algo, updates=2, batch_size=4), demos, 0).policy


def assert_they_play(env, experts):
    """The env raises on any action outside its space."""
    with EnvPool(env) as pool:
        for policy in trained_policies(env, experts):
            for policy.sample in (False, True):
                assert evaluate(pool, policy, range(2)).lengths == [3, 3]


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_every_observation_space_goes_through_experts_and_students(name):
    assert_they_play(probe("AnySpaces", observation_space=OBSERVATIONS[name]), ["dqn", "ppo"])


@pytest.mark.parametrize("name", ACTIONS)
def test_every_action_space_goes_through_experts_and_students(name):
    experts = ["dqn" if isinstance(ACTIONS[name], Discrete) else "sac", "ppo"]
    assert_they_play(probe("AnySpaces", action_space=ACTIONS[name]), experts)


@pytest.mark.parametrize("name", COMPOSITE)
def test_every_composite_action_space_goes_through_ppo_and_students(name):
    assert_they_play(probe("AnySpaces", action_space=COMPOSITE[name]), ["ppo"])


@pytest.mark.parametrize("space", [*OBSERVATIONS.values(), *ACTIONS.values()])
def test_spaces_come_back_from_strict_json(space):
    assert space_from_json(json.loads(json.dumps(space_to_json(space), allow_nan=False))) == space


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_packing_loses_nothing_but_float64s_precision(name):
    observations = random_demos(
        probe("AnySpaces", observation_space=OBSERVATIONS[name]), 1
    ).observations
    packer = Packer(OBSERVATIONS[name])
    expected = observations.astype(np.float32) if name == "matrix" else observations
    np.testing.assert_equal(packer.unpack(packer.pack(observations)), expected)


def test_the_order_of_dict_keys_changes_nothing():
    one, other = Dict(a=Discrete(2), b=Discrete(9)), Dict(b=Discrete(9), a=Discrete(2))
    for space in (one, other):
        assert Packer(space).pack({"b": [8], "a": [1]}).tolist() == [[1, 8]]
    assert json.dumps(space_to_json(one)) == json.dumps(space_to_json(other))


def test_discrete_values_become_one_hot_from_their_start():
    encoder = Encoder(Tuple([Discrete(3, start=-5), MultiDiscrete([2, 2], start=[7, 0])]))
    assert encoder(torch.tensor([[-4.0, 7, 1]])).tolist() == [[0, 1, 0, 1, 0, 0, 1]]


@pytest.mark.parametrize(
    ("shape", "to_channels_first"),
    [
        ((9, 12), lambda x: x[None]),
        ((3, 9, 12), lambda x: x),
        ((9, 12, 3), lambda x: x.permute(2, 0, 1)),
        ((2, 3, 9, 12), lambda x: x.flatten(0, 1)),
        ((2, 9, 12, 3), lambda x: x.permute(0, 3, 1, 2).flatten(0, 1)),
    ],
)
def test_convolutions_see_each_layout_as_whole_pictures(shape, to_channels_first):
    encoder, seen = Encoder(pixels(*shape)), []
    encoder.parts[0].convolutions.register_forward_pre_hook(lambda _, x: seen.append(x[0][0]))
    image = torch.randint(256, shape, dtype=torch.uint8)
    encoder(image.view(1, -1))
    torch.testing.assert_close(seen[0], to_channels_first(image) / 255)


def test_scaled_actions_map_onto_the_bounds_and_back():
    policy = MLPPolicy(Discrete(2), Box(np.float32([2, -8]), np.float32([6, 0])))
    assert policy.to_env(np.array([[-1, 0.5], [0, 9]])).tolist() == [[2, -2], [4, 0]]
    assert policy.from_env(torch.tensor([[2.0, -2.0]])).tolist() == [[-1, 0.5]]


def test_actions_that_use_little_of_their_box_are_cloned_as_well_as_in_a_tight_one():
    demos = random_demos(probe("AnySpaces", action_space=Box(-1, 1, (2,))), 40)
    seen = np.delete(demos.observations, demos.observation_offsets[1:] - 1, axis=0)
    errors = []
    for limit in (1, 100, 10_000):
        wide = replace(demos, actions=seen, action_space=Box(-limit, limit, (2,)))
        errors.append(
            abs(train_student(validated_once("bc"), wide, 0).policy.act(seen) - seen).mean()
        )
    assert max(errors) < min(1.5 * errors[0], 0.05)


def test_a_student_takes_the_scale_of_unbounded_actions_from_the_demos():
    demos = random_demos(probe("AnySpaces", action_space=Box(-np.inf, np.inf, (1,))), 20)
    demos.actions[:] = 5000 + 100 * demos.actions
    policy = train_student(validated_once("bc", updates=5), demos, 0).policy
    assert policy.act(np.zeros((1, 2))).item() == pytest.approx(5000, abs=100)


@pytest.mark.parametrize(
    ("observations", "message"),
    [({"a": np.zeros(2)}, r"\['a'\] has shape \(2,\), not \(batch, 2\)"), ({}, "is missing")],
)
def test_a_policy_names_what_is_wrong_with_its_input(observations, message):
    with pytest.raises(InputError, match=message):
        MLPPolicy(Dict(a=Box(0, 1, (2,))), Discrete(2)).act(observations)


@pytest.mark.parametrize(
    ("spaces", "message"),
    [
        ({"observation_space": Dict(note=Sequence(Discrete(2)))}, "'note' is a Sequence"),
        ({"action_space": Text(2)}, "cannot be an action"),
    ],
)
def test_unsupported_spaces_are_refused_when_the_env_is_made(spaces, message):
    with pytest.raises(InputError, match=message):
        EnvPool(probe("AnySpaces", **spaces))
