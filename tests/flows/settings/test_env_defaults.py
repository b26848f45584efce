"""An expert's defaults follow the kind of env, and never overrule what the file says."""

import pytest

from demoflow.flows.plan.graph import load_graph
from demoflow.flows.settings.experiment import load_experiment
from demoflow.rl_core import InputError


def expert(env, **settings):
    return load_graph({"env": {"id": env}, "expert": settings}).experiment.expert


@pytest.mark.parametrize(
    ("env", "algo", "gamma"),
    [
        ("Acrobot-v1", "ppo", 0.98),
        ("LunarLander-v3", "ppo", 0.995),
        ("Acrobot-v1", "dqn", 0.99),
        ("Taxi-v4", "dqn", 0.99),
        ("Hopper-v5", "sac", 0.99),
        ("FetchReach-v4", "sac", 0.95),
    ],
)
def test_the_discount_follows_the_env(env, algo, gamma):
    assert expert(env, algo=algo).gamma == gamma


def test_sac_follows_the_spread_of_a_large_env_unless_it_does_not_normalise():
    assert expert("Hopper-v5", algo="sac").normalize_every == 1000
    assert expert("Hopper-v5", algo="sac", normalize=False).normalize_every is None
    assert expert("Pendulum-v1", algo="sac").normalize_every is None


def test_sac_holds_random_actions_after_the_warm_up_of_a_large_env_and_in_that_of_a_small_one():
    large, small = expert("Hopper-v5", algo="sac"), expert("Pendulum-v1", algo="sac")
    assert (large.hold_steps, large.epsilon) == (1, 0.03)
    assert (small.hold_steps, small.epsilon) == (32, 0)


def test_the_file_wins():
    config = expert("LunarLander-v3", algo="ppo", gamma=0.9)
    assert (config.gamma, config.steps_per_round) == (0.9, 2048)


def test_a_default_gives_way_to_a_budget_that_it_does_not_fit():
    config = expert("LunarLander-v3", algo="ppo", max_steps=1500)
    assert (config.steps_per_round, config.gamma, config.num_envs) == (1024, 0.995, 16)


@pytest.mark.parametrize("name", ["diffusion", "gail", "my-cql2"])
def test_a_known_methods_name_never_means_another(name):
    with pytest.raises(InputError, match="reads like the method"):
        load_experiment({"env": {"id": "CartPole-v1"}, "students": {name: {}}})
