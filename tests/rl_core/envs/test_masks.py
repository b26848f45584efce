"""Action masks, and actions that are trees."""

from itertools import chain

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from small_runs import probe, random_demos, small

from demoflow.rl_core import InputError, StageError
from demoflow.rl_core.base.packing import Packer
from demoflow.rl_core.base.policy import RandomPolicy
from demoflow.rl_core.base.spaces import ActionMask, space_to_json, take
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.experts.dqn import DQN
from demoflow.rl_core.rollout.adapter import adapt, schema_of_view
from demoflow.rl_core.rollout.demos import Recorder
from demoflow.rl_core.rollout.demos_config import DemosConfig
from demoflow.rl_core.rollout.function_policy import FunctionPolicy
from demoflow.rl_core.rollout.rollouts import evaluate
from demoflow.rl_core.training import online

PLACES = ["info", "method", "observation", "dict"]


def masked(name, changes=None, **kwargs):
    return probe(name, **kwargs).model_copy(update={"action_mask": True, **(changes or {})})


def function(pool, folder, source):
    (folder / "expert.py").write_text(source)
    spaces = pool.observation_space, pool.action_space
    return FunctionPolicy(*spaces, f"{folder}/expert.py:act", space_to_json(pool.own_space))


@pytest.mark.parametrize("place", PLACES)
def test_the_random_policy_plays_each_allowed_action_and_no_other(place):
    demos = random_demos(masked("Doors", place=place), 20)
    assert isinstance(demos.observation_space["action_mask"], ActionMask)
    assert set(demos.rewards) == {0, 1}
    assert 5 in random_demos(probe("Doors", place=place), 20).rewards


@pytest.mark.parametrize("place", ["info", "observation"])
def test_the_mask_is_the_newest_and_is_never_stacked(place):
    observations = random_demos(masked("Doors", {"frame_stack": 2}, place=place), 1).observations
    doors = observations["observation" if place == "info" else "door"]
    assert (doors.shape, observations["action_mask"].shape) == ((4, 2), (4, 4))
    for door, mask in zip(doors[:3, -1], observations["action_mask"], strict=False):
        assert set(np.flatnonzero(mask)) == {door, (door + 1) % 4}
    assert observations["action_mask"][3].all()  # the env allows nothing after the end


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"place": "nowhere"}, "there is no action mask"),
        ({"mask": [0, 0, 0, 0]}, "allows no action, but the episode goes on"),
        ({"mask": [1, 1, 1]}, r"has 3 flags, and Discrete\(4, start=1\) needs 4"),
        ({"mask": [0, -np.inf, 0, 0]}, "should hold only 0 and 1"),
    ],
)
def test_a_wrong_mask_is_named(kwargs, message):
    with pytest.raises(StageError, match=f"at step 0 of the episode with seed 0: .*{message}"):
        random_demos(masked("Doors", **kwargs), 1)


def test_a_mask_needs_choices():
    with pytest.raises(InputError, match="action_mask needs discrete actions"):
        EnvPool(EnvConfig(id="Pendulum-v1", action_mask=True))


def test_a_forbidden_action_never_reaches_the_env(tmp_path):
    with EnvPool(masked("Doors", mask=[1, 1, 0, 1])) as pool:
        pool.reset([0], [0])
        with pytest.raises(StageError, match="the policy chose 3, which the action mask forbids"):
            pool.step([0], np.array([3]))
        with pytest.raises(StageError, match=r"expert.py:act chose 3, .* named action_mask"):
            evaluate(pool, function(pool, tmp_path, "act = lambda door: 3"), [0])


@pytest.mark.parametrize(
    ("place", "source"),
    [
        ("info", "def act(door): return door + 1"),
        ("dict", "def act(seen): return len(seen) == 2 and seen['door'] + 1"),
        (
            "observation",
            "def act(seen): return seen['action_mask'].dtype == bool and seen['door'] + 1",
        ),
        ("method", "def act(door, action_mask): return action_mask.sum() == 2 and door + 1"),
    ],
)
def test_a_function_gets_the_envs_own_observation(tmp_path, place, source):
    with EnvPool(masked("Doors", place=place)) as pool:
        assert evaluate(pool, function(pool, tmp_path, source), range(3)).returns == [3] * 3


def test_an_expert_without_masks_gets_its_own_view(tmp_path):
    env = masked("Doors", {"observe": ("secret",), "expert_observe": ("door",)}, place="dict")
    (tmp_path / "old.py").write_text("def act(door): return door + 1")
    teacher = FunctionPolicy(Discrete(4), Discrete(4, start=1), f"{tmp_path}/old.py:act")
    with EnvPool(env) as pool, EnvPool(env.for_student()) as students:
        config = DemosConfig(steps=60, mix=[{}, {"noise": 1}])
        episodes = list(chain(*Recorder(pool, lambda _: teacher, config, 0).batches()))
        assert schema_of_view(pool, pool.config.student_keys) == students.schema
    assert set(episodes[0].observations) == {"observation", "action_mask"}
    assert {episode.total_reward for episode in episodes[:10]} == {3}
    assert set(np.concatenate([episode.rewards for episode in episodes[10:]])) == {0, 1}
    with EnvPool(env.for_expert()) as pool:
        adapt(pool, teacher)
        assert evaluate(pool, teacher, [0]).returns == [3]


def test_dqns_targets_count_only_the_next_actions_that_are_allowed():
    """With the last door barred, each step can pay 5, so no value reaches 5 / (1 - 0.5). That door
    is made to look worth 50, which would show in every value if a target could choose it."""

    def build(config, task):
        learner = DQN(config, task)
        for network in (learner.policy, learner.target):
            network.advantage.linears[-1].bias.data[3] = 50
        return learner

    config = small("dqn", max_steps=1600, dueling=False, gap=0, gamma=0.5, lr=3e-3)
    policy = online.train_expert(build, config, masked("Doors", mask=[1, 1, 1, 0]), 0).policy
    values = policy.teach({"observation": np.arange(4), "action_mask": [[1, 1, 1, 0]] * 4})
    assert values["logits"].argmax(1).tolist() == [3] * 4
    assert 5 < values["values"].min() <= values["values"].max() < 10


def test_noise_on_a_tree_keeps_the_mask_and_what_was_intended():
    with EnvPool(masked("Panel")) as pool:
        spaces = pool.observation_space, pool.action_space
        teacher = FunctionPolicy(*spaces, "probe_envs:panel_expert", space_to_json(pool.own_space))
        assert evaluate(pool, teacher, [0]).returns == [16]
        config = DemosConfig(steps=200, mix=[{"noise": 0.5}])
        episodes = list(chain(*Recorder(pool, lambda _: teacher, config, 0).batches()))
    assert 6 < np.mean([episode.total_reward for episode in episodes]) < 13
    for episode in episodes:
        cues = take(episode.observations, slice(4))
        intended = Packer(pool.action_space).pack(teacher.act(cues))
        np.testing.assert_equal(episode.extras["intended_actions"], intended)


@pytest.mark.parametrize(
    "space",
    [
        MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [-2, 0]]),
        MultiBinary(3),
        Tuple([Discrete(2), Dict(b=Box(1, 2, (2,)), a=Tuple([MultiBinary(2)]))]),
    ],
    ids=str,
)
def test_actions_of_any_space_reach_the_env_as_its_space_has_them(space):
    with EnvPool(probe("AnySpaces", action_space=space)) as pool:
        policy = RandomPolicy(pool.observation_space, space)
        adapt(pool, policy)
        assert evaluate(pool, policy, range(5)).lengths == [3] * 5


def test_trees_and_masks_pass_through_subprocesses():
    here, there = (random_demos(masked("Panel", {"subprocesses": n}), 3) for n in (0, 1))
    np.testing.assert_equal(vars(here), vars(there))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ("3", "an action, 3, of another form"),
        ("fine | {'pad': [0, 3]}", r"an action\['pad'\] that holds 3"),
        ("fine | {'dial': [1, 1]}", r"an action\['dial'\] that has shape \(2,\)"),
    ],
)
def test_a_wrong_part_of_a_functions_action_is_named(tmp_path, action, message):
    source = f"fine = dict(dial=0, lever=1, pad=[0, 0], switch=0)\nact = lambda cue: {action}"
    with EnvPool(masked("Panel")) as pool, pytest.raises(StageError, match=message):
        evaluate(pool, function(pool, tmp_path, source), [0])
