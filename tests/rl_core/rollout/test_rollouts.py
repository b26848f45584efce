import numpy as np
import pytest
import torch
from small_runs import probe

from demoflow.rl_core.base.errors import InputError, StageError
from demoflow.rl_core.base.policy import RandomPolicy
from demoflow.rl_core.base.statistics import t_interval
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.nets.actor_critic import ActorCritic
from demoflow.rl_core.nets.mlp_policy import MLPPolicy
from demoflow.rl_core.rollout.rollouts import evaluate


def random_play(env, seeds, num_envs=100):
    with EnvPool(env) as pool:
        policy = RandomPolicy(pool.observation_space, pool.action_space)
        return evaluate(pool, policy, seeds, num_envs)


@pytest.mark.parametrize("num_envs", [1, 4, 16])
def test_short_episodes_do_not_crowd_out_long_ones(num_envs):
    outcomes = random_play(probe("Counter", lengths=(1, 100)), range(10), num_envs)
    assert (outcomes.returns, outcomes.lengths) == ([1, 5050] * 5, [1, 100] * 5)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("kind", ["random", "sampling"])
def test_random_choices_do_not_depend_on_the_number_of_envs(kind, env_id):
    with EnvPool(EnvConfig(id=env_id, max_episode_steps=30)) as pool:
        spaces = pool.observation_space, pool.action_space
        policy = RandomPolicy(*spaces) if kind == "random" else ActorCritic(*spaces, (), (), "tanh")
        policy.sample = True
        alone, together = (evaluate(pool, policy, range(7), n).returns for n in (1, 4))
    assert together == pytest.approx(alone, rel=1e-4)
    assert len(set(alone)) > 1


def test_sampled_actions_follow_the_softmax():
    with EnvPool(probe("Counter")) as pool:
        policy = MLPPolicy(pool.observation_space, pool.action_space, hidden=())
    policy.network.linears[0].bias.data.copy_(torch.tensor([0.1, 0.6, 0.3]).log())
    observations = np.zeros((2000, 1))
    assert set(policy.act(observations)) == {2}
    policy.sample = True
    policy.reset(seeds=range(2000))
    shares = np.bincount(policy.act(observations)) / 2000
    assert shares == pytest.approx([0, 0.1, 0.6, 0.3], abs=0.04)


def test_success_is_reported_only_by_envs_that_define_it():
    outcomes = random_play(probe("Cue"), range(20), num_envs=8)
    assert outcomes.successes == [value == 1 for value in outcomes.returns]
    assert 0 < outcomes.success_rate == np.mean(outcomes.returns) < 1
    assert random_play(probe("Counter"), range(2)).success_rate is None


def test_a_nan_action_never_reaches_the_env():
    with EnvPool(probe("Counter", continuous=True)) as pool:
        policy = MLPPolicy(pool.observation_space, pool.action_space, hidden=())
        policy.network.linears[0].bias.data.fill_(np.nan)
        with pytest.raises(StageError, match="NaN action"):
            evaluate(pool, policy, [0])


def test_the_interval_is_students():
    half = 4.3027 * 2 / 3**0.5  # t with 2 degrees of freedom, times the standard error
    assert t_interval([8, 10, 12]) == pytest.approx((10 - half, 10 + half), abs=1e-3)
    assert t_interval([8]) is None


def ending_with(*infos, score="return", subprocesses=0):
    """Episode i pays 1, 3 and 2, and ends with `infos[i]`."""
    env = probe("Reporting", infos=infos).model_copy(update={"subprocesses": subprocesses})
    with EnvPool(env) as pool:
        policy = RandomPolicy(pool.observation_space, pool.action_space)
        return evaluate(pool, policy, range(len(infos)), score=score)


@pytest.mark.parametrize(
    ("score", "expected"),
    [
        ("return", [6, 6]),
        ("max_reward", [3, 3]),
        ("success", [1, 0]),
        ("info.cover", [0.5, 2]),
        ("info.arm.reach", [7, 8]),
    ],
)
def test_each_measure_scores_an_episode(score, expected):
    first = {"success": np.True_, "cover": np.array([0.5]), "arm": {"reach": 7}}
    outcomes = ending_with(first, {"cover": np.int8(2), "arm": {"reach": 8}}, score=score)
    assert (outcomes.scores, outcomes.success_rate) == (expected, 0.5)


def test_a_subprocess_sends_the_score_and_nothing_opaque():
    assert ending_with({"arm": {"reach": 7}}, score="info.arm.reach", subprocesses=1).scores == [7]


@pytest.mark.parametrize(
    ("info", "score", "message"),
    [
        ({"cover": 1}, "info.covr", r"seed 0.* no info\['covr'\]. Did you mean 'cover'"),
        ({"cover": "1"}, "info.cover", "'1', which is not a finite number"),
        ({"cover": np.nan}, "info.cover", "nan, which is not a finite number"),
        ({}, "success", "gives neither"),
        ({"is_success": np.nan}, "success", "should be true or false, and is nan"),
    ],
)
def test_a_score_that_the_env_does_not_give_is_named(info, score, message):
    with pytest.raises(InputError, match=message):
        ending_with(info, score=score)


@pytest.mark.parametrize("value", [np.nan, np.array([True, False]), "no", 0.3])
def test_a_success_that_is_neither_true_nor_false_gives_no_rate(value):
    with pytest.warns(UserWarning, match=r"info\['is_success'\] should be true or false"):
        assert ending_with({"is_success": value}).success_rate is None
