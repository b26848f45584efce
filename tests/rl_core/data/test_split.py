"""Which steps are held out."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small_runs import small

from demoflow.rl_core import Episode, TrainingData, fit
from demoflow.rl_core.data.arrays import as_table

seeded = settings(derandomize=True, max_examples=25, deadline=None, database=None)


def logged(lengths, seed=0):
    """No two steps observe the same."""
    generator = np.random.default_rng(seed)
    seen = [generator.uniform(-1, 1, (length, 2)) for length in lengths]
    return [Episode(observations, observations[:, :1] / 2, None) for observations in seen]


def sides(episodes):
    """The observations that are trained on, and those that are held out."""
    data = TrainingData(as_table(episodes), small("bc", validation={"fraction": 0.1}), 0)
    batches = data.gather(data.training_steps), *data.held_out_batches()
    trained, *held = ({*map(tuple, batch["observations"].tolist())} for batch in batches)
    return trained, set().union(*held)


@pytest.mark.parametrize(
    "lengths", [[4900, 100], [5000], [300] * 3, [100] * 12, [1] * 500, [3000] + [20] * 50], ids=len
)
@pytest.mark.parametrize("seed", range(3))
def test_about_a_tenth_of_the_steps_are_held_out(lengths, seed):
    trained, held = sides(logged(lengths, seed))
    assert len(trained) + len(held) == len(trained | held) == sum(lengths)
    assert 0.05 <= len(held) / sum(lengths) <= 0.15


@seeded
@given(lengths=st.lists(st.integers(1, 400), min_size=1, max_size=30), random=st.randoms())
def test_order_and_copies_change_no_steps_side(lengths, random):
    episodes = logged(lengths)
    repeated = episodes + random.sample(episodes, random.randint(0, len(episodes)))
    random.shuffle(repeated)
    assert sides(repeated) == sides(episodes)


@seeded
@given(seed=st.integers(0, 1000), one_series=st.booleans())
def test_another_day_leaves_the_earlier_days_sides(seed, one_series):
    def first(days):
        return logged([days * 800], seed) if one_series else logged([20] * 6 * days, seed)

    (trained, held), (later_trained, later_held) = sides(first(25)), sides(first(26))
    # A share that had to be corrected may move one episode or block.
    assert len(held & later_trained) + len(trained & later_held) <= (100 if one_series else 20)


def test_a_lone_demonstration_is_learned_whole():
    assert not sides(logged([600]))[1]


def test_every_case_of_a_small_task_is_learned():
    cases = np.arange(400) % 20
    demos = {"observations": np.eye(20)[cases], "actions": cases % 7, "terminals": np.ones(400)}
    policy = fit("bc", demos, updates=100, hidden=[], lr=0.1, progress=False)
    assert policy.act(np.eye(20)).tolist() == (np.arange(20) % 7).tolist()


@pytest.mark.parametrize("seed", range(3))
def test_each_task_gives_its_own_share_and_a_rare_one_is_trained_on(seed):
    tasks = np.array([*["open", "shut", "lift"] * 12, *(f"rare {i}" for i in range(12))])
    episodes = [replace(e, task=t) for e, t in zip(logged([5] * 48, seed), tasks, strict=True)]
    data = TrainingData(as_table(episodes), small("bc", validation={"fraction": 0.1}), 0)
    assert sorted(tasks[[span.episode for span in data.held_out[0]]]) == ["lift", "open", "shut"]
