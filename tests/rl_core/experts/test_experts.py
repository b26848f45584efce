import numpy as np
import pytest
import torch
from small_runs import EXPERT_CASES, mean_return, probe, small, train_expert

from demoflow.artifacts import load_policy, save_policy
from demoflow.rl_core.algorithms import EXPERTS
from demoflow.rl_core.data.learner import Task
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.training.collector import Collector
from demoflow.rl_core.training.start import MAX_SNAPSHOTS
from demoflow.rl_core.usercode.references import load_reference


def driven(config, env):
    """The learner after `max_steps`, with its last weights and its critics."""
    with EnvPool(env) as pool:
        task = Task(pool.observation_space, pool.action_space)
        learner = load_reference(EXPERTS[config.algo].learner)(config, task)
        collector = Collector(pool, learner.policy, config, seed=0)
        for _ in range(config.max_steps // config.num_envs):
            learner.learn(collector.step(learner.explore(collector.observations))[0])
    return learner


@pytest.mark.parametrize("swapped", [False, True], ids=["true_rewards", "control_swapped_rewards"])
@pytest.mark.parametrize(("algo", "continuous"), EXPERT_CASES)
def test_experts_learn_what_a_delayed_reward_pays_for(algo, continuous, swapped):
    config = small(algo, max_steps=8000, target_return=0.9)
    expert = train_expert(config, probe("Cue", continuous=continuous, swapped=swapped), seed=0)
    score = mean_return(probe("Cue", continuous=continuous), expert.policy)
    assert score < 0.2 if swapped else score > 0.85
    assert expert.metrics["stop_reason"] == "target"
    assert expert.metrics["env_steps"] < 8000


@pytest.mark.parametrize(
    ("terminates", "value"), [(False, 2), (True, 1)], ids=["time_limit", "control_terminal"]
)
@pytest.mark.parametrize("algo", [algo for algo in EXPERTS if algo != "load"])
def test_time_limits_bootstrap(algo, terminates, value):
    """Every episode is one step that pays 1. With γ = 0.5, going on would be worth 2."""
    env = probe("Constant", max_episode_steps=1, continuous=algo == "sac", terminates=terminates)
    changes = {"alpha": 1e-6, "max_steps": 640} if algo == "sac" else {"max_steps": 2560}
    learner = driven(small(algo, gamma=0.5, **changes), env)
    if algo == "sac":
        rows = torch.ones(1, 1)
        learned = learner.critic(rows, learner.policy(rows)).mean().item()
    else:
        learned = learner.policy.teach(np.ones((1, 1)))["values"].item()
    assert learned == pytest.approx(value, abs=0.2)


@pytest.mark.parametrize("scaled", [True, False], ids=["scaled", "control_unscaled"])
@pytest.mark.parametrize(("algo", "pay"), [("dqn", 1e6), ("sac", 1e6), ("sac", 1e-5)])
def test_values_of_any_size_are_learned_soon_and_in_the_envs_units(algo, pay, scaled, tmp_path):
    env = probe("Constant", max_episode_steps=1, continuous=algo == "sac", pay=pay)
    cold = {"alpha": 1e-3} if algo == "sac" else {}  # or entropy would add to the value
    learner = driven(small(algo, gamma=0.5, max_steps=1280, scale_values=scaled, **cold), env)
    if algo == "sac":
        rows = torch.ones(1, 1)
        values = learner.critic(rows, learner.policy(rows)) * learner.critic.value_scale
        learned = values.mean().item()
    else:
        save_policy(learner.policy, tmp_path / "policy")
        learned = load_policy(tmp_path / "policy").teach(np.ones((1, 1)))["values"].item()
    assert (learned == pytest.approx(2 * pay, rel=0.1)) == scaled


@pytest.mark.parametrize("every", [None, 64])
def test_states_far_beyond_the_warm_ups_are_told_apart_once_it_normalises_again(every):
    config = small("sac", max_steps=4000, updates_per_round=1, normalize_every=every)
    learner = driven(config, probe("Drift"))
    for network in learner.networks:
        near, far = network.encoder(torch.tensor([[400.0], [450.0]]))
        assert bool(near < far) == bool(every)


@pytest.mark.parametrize(("epsilon", "repeated"), [(0, 0), (0.1, 0.16), (1, 0.655)])
def test_sac_goes_on_holding_random_actions_after_its_warm_up(epsilon, repeated):
    """A hold lasts 2.9 steps on average, and repeats its action in all but the first."""
    config = small("sac", max_steps=96, epsilon=epsilon, epsilon_hold_steps=7)
    learner = driven(config, probe("Drift"))
    actions = [learner.explore(np.ones((config.num_envs, 1), np.float32)) for _ in range(1000)]
    assert (np.diff(actions, axis=0) == 0).mean() == pytest.approx(repeated, abs=0.03)


@pytest.mark.parametrize(("target_entropy", "rises"), [(5, True), (-50, False)])
def test_sacs_temperature_moves_towards_the_target_entropy(target_entropy, rises):
    config = small("sac", max_steps=96, alpha=1, target_entropy=target_entropy)
    log_alpha = driven(config, probe("Cue", continuous=True)).log_alpha.item()
    assert log_alpha > 0 if rises else log_alpha < 0


@pytest.mark.parametrize("target", [None, 1.5], ids=["no_target", "unreachable"])
def test_a_spent_budget_is_reported_as_such(target):
    metrics = train_expert(
        small("dqn", max_steps=805, target_return=target), probe("Cue"), 0
    ).metrics
    assert (metrics["stop_reason"], metrics["env_steps"]) == ("budget", 800)
    assert (metrics["validation_return"], metrics["validation_episodes"]) == (
        1,
        16 if target else 8,
    )


def test_snapshots_are_few_span_the_scores_and_earn_them():
    validation = {"every": 16, "episodes": 8, "confirm_episodes": 8}
    expert = train_expert(small("dqn", max_steps=640, validation=validation), probe("Cue"), 0)
    snapshots = sorted(expert.snapshots, key=lambda snapshot: snapshot["mean_return"])
    assert len(snapshots) == MAX_SNAPSHOTS
    for snapshot, perfect in [(snapshots[0], False), (snapshots[-1], True)]:
        expert.policy.load_state_dict(snapshot["weights"])
        assert (mean_return(probe("Cue"), expert.policy) == 1) == perfect


def test_only_the_seed_decides_the_weights_and_the_callers_generator_is_left_alone():
    def weights(seed):
        torch.rand(1)
        before = torch.get_rng_state()
        expert = train_expert(small("sac", max_steps=96), probe("Cue", continuous=True), seed)
        assert torch.equal(torch.get_rng_state(), before)
        return torch.nn.utils.parameters_to_vector(expert.policy.parameters())

    assert torch.equal(weights(1), weights(1))
    assert not torch.equal(weights(1), weights(2))
