"""Success rates, and scores with no variance, get exact intervals and an exact paired test."""

import gymnasium as gym
import numpy as np
import probe_envs
import pytest
import torch
from lottery import promote
from registered import made_up, publish
from scipy import stats

from demoflow.flows.compare.ranking import compare
from demoflow.rl_core.base.comparison import score_difference
from demoflow.rl_core.base.statistics import mean_interval
from demoflow.rl_core.nets.mlp_policy import MLPPolicy

# What each action pays, by the episode's seed modulo 4.
PAYOUTS = [[1, 0, 0, 0], [1, 1, 1, 1], [7, 7, 7, 7], [100, 0, 0, 0], [1, -1, -1, -1]]


def always(project, action):
    env: gym.Env = probe_envs.Lottery(PAYOUTS)
    policy = MLPPolicy(env.observation_space, env.action_space, [])
    with torch.no_grad():
        policy.network.linears[0].weight.zero_()
        policy.network.linears[0].bias.copy_(torch.eye(len(PAYOUTS))[action])
    return publish(project, "bet", policy, {"id": "Lottery-v0", "kwargs": {"payouts": PAYOUTS}})


def test_evaluate_gives_exact_intervals_whatever_the_score_is_called(project):
    one_in_four = np.array(stats.binomtest(1, 4).proportion_ci())
    wanted = [one_in_four, [0.025**0.25, 1], None, 100 * one_in_four, 2 * one_in_four - 1]
    for action, interval in enumerate(wanted):
        result = project.call("evaluate", always(project, action), "--episodes", 4, "--json").json
        assert result["score_interval"] == result["interval"] == pytest.approx(interval)


@pytest.mark.parametrize(("champion", "candidate", "episodes"), [(0, 1, 8), (1, 2, 5)])
def test_promotion_takes_five_wins_and_no_loss(project, champion, candidate, episodes):
    """Four wins in a row happen by chance one time in 16."""
    assert promote(project, always(project, champion))["promoted"]
    asked = "promote", always(project, candidate), "--json", "--episodes"
    refusal = project.call(*asked, 4)
    assert refusal.status == 2 and "to at least 5" in refusal.stderr
    assert "promotion" not in project.mlflow.get_model_version(*project.versions()[-1]).tags
    assert project.call(*asked, episodes).json["promoted"]


def test_the_verdict_on_two_models_is_mcnemars():
    for wins in range(12):
        for losses in range(wins + 1):
            first = [1.0] * wins + [0.0] * losses + [1.0, 0.0] * 5
            second = [0.0] * wins + [1.0] * losses + [1.0, 0.0] * 5
            (group,) = compare([made_up("a", [first]), made_up("b", [second])])["groups"]
            passes = wins > 0 and stats.binomtest(wins, wins + losses).pvalue < 0.05
            assert (group["pairs"][0]["verdict"] == "better") == passes


def test_seeds_that_all_succeed_on_few_episodes_prove_little():
    (group,) = compare([made_up("a", np.ones((3, 4))), made_up("b", np.zeros((3, 4)))])["groups"]
    assert group["entries"][0]["score_interval"] == pytest.approx([0.025**0.25, 1])
    assert group["entries"][0]["iqm_interval"] is None
    (pair,) = group["pairs"]
    assert pair["verdict"] == "cannot tell" and "evaluation.episodes" in pair["advice"]["reason"]


@pytest.mark.parametrize(("seeds", "episodes"), [(1, 4), (1, 50), (3, 10), (3, 100)])
@pytest.mark.parametrize(("ours", "theirs"), [(0.97, 0.9), (0.6, 0.1), (0.5, 0.5)])
def test_intervals_of_rates_cover_the_truth_and_stay_in_range(seeds, episodes, ours, theirs):
    generator = np.random.default_rng(0)

    def played(rate):
        rates = generator.beta(10 * rate, 10 * (1 - rate), (seeds, 1)) if seeds > 1 else rate
        return (generator.random((seeds, episodes)) < rates).astype(float)

    means = np.array([mean_interval(played(ours)) for _ in range(400)])
    gaps = np.array([score_difference(played(ours), played(theirs))[1] for _ in range(400)])
    for (low, high), truth, least in [(means.T, ours, 0), (gaps.T, ours - theirs, -1)]:
        assert np.mean((low <= truth) & (truth <= high)) > 0.92
        assert least <= low.min() and high.max() <= 1
