"""Meta-World and BabyAI, with their own experts."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, MultiDiscrete

from demoflow.rl_core import InputError
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.independence import is_independent
from demoflow.rl_core.envs.making import make_env
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.rollout.demos import NoisyPolicy, record
from demoflow.rl_core.rollout.rollouts import evaluate
from demoflow.rl_core.rollout.scripted_policy import ScriptedPolicy


def meta_world(task, **kwargs):
    pytest.importorskip("metaworld")
    return EnvConfig(id="Meta-World/MT1", kwargs={"env_name": f"{task}-v3", **kwargs})


def babyai(level, **settings):
    pytest.importorskip("minigrid")
    return EnvConfig(id=f"BabyAI-{level}-v0", **settings)


def demos(env, seeds):
    with EnvPool(env) as pool:
        return record(pool, ScriptedPolicy.of(pool), seeds)


def test_each_seed_has_its_own_layout_beyond_meta_worlds_fifty():
    env = make_env(config := meta_world("reach"))
    goals = [tuple(env.reset(seed=seed)[0][-3:]) for seed in (*range(60), 0)]
    assert len(set(goals)) == 60 and goals[0] == goals[-1]
    assert tuple(env.step(np.zeros(4))[0][-3:]) == goals[0]  # which its own bounds would clip to 0
    assert is_independent(config)


def test_a_success_at_any_step_counts():
    env = make_env(meta_world("reach"))
    first, info = env.reset(seed=0)
    while not info.get("success"):
        *_, terminated, _, info = env.step(env.expert_action())
    for _ in range(40):
        last, *_, info = env.step(np.array([0, -1, 1, 0]))
    assert np.linalg.norm(last[:3] - first[-3:]) > 0.1
    assert info["success"] and not terminated
    env.reset(seed=0)
    assert not env.step(np.zeros(4))[4]["success"]


@pytest.mark.parametrize("task", ["door-open", "door-close"])  # whose scripts change what they see
def test_a_scripts_demos_hold_what_the_env_showed_and_actions_within_bounds(task, recwarn):
    config = meta_world(task, terminate_on_success=True)
    (episode,) = demos(config, [3])
    assert episode.success and episode.ending == "terminated" and len(episode) < 200
    assert np.abs(episode.actions).max() == 1
    env = make_env(config)
    replayed = [env.reset(seed=3)[0], *(env.step(action)[0] for action in episode.actions)]
    np.testing.assert_array_equal(episode.observations, replayed)
    assert not [warning for warning in recwarn if "too high" in str(warning.message)]


def test_meta_worlds_tasks_share_one_named_schema():
    first, second = (EnvPool(meta_world(task)).schema for task in ("reach", "door-close"))
    assert first == second and (first.rate, first.robot) == (80, "sawyer")
    assert first.observations[0].names[-3:] == ("goal_x", "goal_y", "goal_z")


def test_meta_worlds_mistakes_are_named():
    with pytest.raises(InputError, match=r"not 'raech-v3'\. Did you mean 'reach-v3'"):
        make_env(meta_world("raech"))
    with pytest.raises(InputError, match="as the recipe metaworld-mt10 does"):
        make_env(EnvConfig(id="Meta-World/MT10"))


def test_the_bot_solves_missions_quietly_and_they_are_text(capsys):
    episodes = demos(babyai("PutNextLocal"), range(20))
    assert all(episode.success for episode in episodes) and not capsys.readouterr().out
    env = gym.make("BabyAI-PutNextLocal-v0")
    for seed, episode in enumerate(episodes):
        assert set(episode.observations["mission"]) == {env.reset(seed=seed)[0]["mission"]}
    assert "Sampling rejected" in capsys.readouterr().out


def test_the_bot_plans_anew_after_other_actions_than_its_own():
    with EnvPool(babyai("PutNextLocal")) as pool:
        noisy = NoisyPolicy(ScriptedPolicy.of(pool), pool.schema, 0.2)
        assert evaluate(pool, noisy, range(20)).success_rate >= 0.8


@pytest.mark.parametrize(("level", "seed"), [("KeyInBox", 0), ("UnlockToUnlock", 4)])
def test_an_episode_ends_where_the_bot_has_no_plan_or_would_plan_for_ever(level, seed):
    (episode,) = demos(babyai(level), [seed])
    assert not episode.success and episode.ending == "truncated" and len(episode) < 100


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({}, MultiDiscrete),
        ({"wrappers": "minigrid.wrappers:FullyObsWrapper"}, MultiDiscrete),
        ({"wrappers": "minigrid.wrappers:RGBImgPartialObsWrapper"}, Box),
        ({"observe": ("image", "direction")}, Box),  # as stored policies have seen it
    ],
)
def test_cells_are_categories_beside_the_mission(settings, kind):
    config = babyai("GoToLocal", **settings)
    assert type(make_env(config).observation_space["image"]) is kind
    assert demos(config, [0])[0].success


def test_the_expert_answers_from_subprocesses_too():
    here, there = (demos(babyai("GoToLocal", subprocesses=n), range(3)) for n in (0, 1))
    assert [episode.id for episode in here] == [episode.id for episode in there]


def test_a_scripted_expert_needs_its_simulator_and_its_own_actions():
    with pytest.raises(InputError, match="the env has no scripted expert"):
        demos(EnvConfig(id="CartPole-v1"), [0])
    rescaled = {"id": "RescaleAction", "kwargs": {"min_action": 0, "max_action": 9}}
    env = EnvConfig(id="delayed_cue:DelayedCue", kwargs={"continuous": True}, wrappers=[rescaled])
    with pytest.raises(InputError, match="a wrapper changes them"):
        demos(env, [0])
    with pytest.raises(InputError, match="cannot act on observations alone"):
        ScriptedPolicy(Box(0, 1), Box(0, 1)).act(np.zeros((1, 1)))
