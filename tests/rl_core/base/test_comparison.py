"""The statistics, against scipy and by simulation."""

import numpy as np
import pytest
from scipy import stats

from demoflow.rl_core.base.comparison import (
    difference,
    interquartile_mean,
    normalized,
    probability_of_improvement,
)
from demoflow.rl_core.base.statistics import t_interval

TRIALS = 2000  # a coverage of 0.95 is then measured to ±0.005


def draws(*shape, seed=0):
    return np.random.default_rng(seed).gamma(2, 10, shape)


def coverage(intervals, truth):
    return np.mean([low <= truth <= high for low, high in intervals])


def test_the_interquartile_mean_ignores_both_tails():
    assert interquartile_mean([1000, 3, 1, 2, -500, 6, 7, 0])[0] == 3  # 1, 2, 3 and 6
    assert interquartile_mean([5]) == (5, None)


@pytest.mark.parametrize("count", [2, 3, 4, 5, 10, 101])
def test_the_interquartile_mean_and_its_interval_are_scipys(count):
    values = draws(count)
    mean, interval = interquartile_mean(values)
    assert mean == pytest.approx(stats.trim_mean(values, 0.25))
    yuen = stats.ttest_ind(values, np.zeros(8), equal_var=False, trim=0.25)
    assert interval == pytest.approx(tuple(yuen.confidence_interval()))


def test_two_models_get_the_paired_interval():
    first, second = draws(2, 1, 30)
    wanted = stats.ttest_rel(first[0], second[0]).confidence_interval(0.9)
    assert difference(first, second, 0.9)[1] == pytest.approx(tuple(wanted))


def test_seeds_get_welchs_interval_when_both_sides_feel_the_episodes_alike():
    first, second, episodes = draws(3), draws(5, seed=1), draws(20, seed=2)
    gap, interval = difference(first[:, None] + episodes, second[:, None] + episodes)
    assert gap == pytest.approx(first.mean() - second.mean())
    wanted = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert interval == pytest.approx(tuple(wanted))


def test_seeds_that_agree_do_not_make_one_lucky_episode_certain():
    first, second = np.tile([9.0, 5, 5, 5], (3, 1)), np.full((3, 4), 5.0)
    assert difference(first, second)[1][0] < 0
    assert difference(second + 1, second) == (1, (1, 1))
    assert difference(first[:1, :1], second[:1, :1]) == (4, None)


def test_the_probability_of_improvement_is_mann_and_whitneys():
    assert probability_of_improvement([1, 3], [1, 2]) == (0.5 + 0 + 1 + 1) / 4
    first, second = draws(7).round(-1), draws(12, seed=1).round(-1)  # with ties
    wanted = stats.mannwhitneyu(first, second).statistic / (7 * 12)
    assert probability_of_improvement(first, second) == pytest.approx(wanted)


def test_scores_are_normalised_only_between_a_random_policy_and_a_better_expert():
    assert normalized(-400, -1200, -200) == 0.8
    assert [normalized(5, *ends) for ends in [(None, 9), (1, None), (3, 3), (3, 2)]] == [None] * 4


@pytest.mark.parametrize("seeds", [3, 5, 10])
def test_intervals_over_seeds_cover_the_truth(seeds):
    samples = np.random.default_rng(seeds).normal(100, 15, (TRIALS, seeds))
    assert coverage(map(t_interval, samples), 100) == pytest.approx(0.95, abs=0.015)
    assert 0.92 < coverage((interquartile_mean(sample)[1] for sample in samples), 100) < 0.97


def test_a_bootstrap_over_three_seeds_would_not():
    generator = np.random.default_rng(0)
    samples = generator.normal(100, 15, (TRIALS, 3))
    means = samples[:, generator.integers(3, size=(200, 3))].mean(2)
    assert coverage(np.quantile(means, [0.025, 0.975], axis=1).T, 100) < 0.8


@pytest.mark.parametrize(
    ("by_seed", "by_episode", "noise"), [(10, 0, 1), (0, 10, 1), (3, 10, 10), (0, 0, 10)]
)
def test_a_differences_interval_covers_the_truth_whatever_the_luck(by_seed, by_episode, noise):
    normal = np.random.default_rng(0).normal

    def returns(mean):
        return normal(mean, by_seed, (3, 1)) + normal(0, by_episode, 10) + normal(0, noise, (3, 10))

    assert coverage((difference(returns(7), returns(0))[1] for _ in range(TRIALS)), 7) > 0.935
