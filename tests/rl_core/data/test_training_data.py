import dataclasses
from typing import ClassVar

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small_runs import cue_demos, numbered_demos, probe, random_demos, small

from demoflow.rl_core.base.episode import Episode, EpisodeTable
from demoflow.rl_core.base.student_config import StudentConfig
from demoflow.rl_core.data.columns import returns_to_go
from demoflow.rl_core.data.training_data import TrainingData
from demoflow.rl_core.nets.moments import Moments
from demoflow.rl_core.students.bc import BC
from demoflow.rl_core.students.dt import DT


class TDConfig(StudentConfig):
    needs: ClassVar = ("rewards", "next_observations", "terminated")
    algo: str = "td"


def numbers(batch):
    return batch["observations"].flatten().int().tolist()


def test_returns_to_go_stay_inside_their_episode():
    assert returns_to_go(np.array([1, 1, 100, 1]), np.array([0, 2, 4])).tolist() == [2, 1, 101, 1]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    rewards=st.lists(st.lists(st.integers(-9, 9), min_size=1, max_size=9), min_size=1, max_size=4),
    context=st.integers(1, 10),
)
def test_a_window_is_the_longest_run_of_its_steps_episode_then_padding(rewards, context):
    data = TrainingData(numbered_demos(rewards), small("dt", context=context), 0)
    steps = [(e, t) for e, paid in enumerate(rewards) for t in range(len(paid))]
    batch = data.gather(np.arange(len(steps)))
    assert batch["weights"].sum().item() == pytest.approx(1, abs=1e-5)
    for row, (e, t) in enumerate(steps):
        real, start = min(context, len(rewards[e])), batch["timesteps"][row, 0].item()
        times = range(start, start + real)
        assert t in times
        assert (batch["weights"][row] > 0).tolist() == [k < real for k in range(context)]
        assert batch["observations"][row, :real, 0].tolist() == [1000 * e + k for k in times]
        assert batch["returns_to_go"][row, :real].tolist() == [sum(rewards[e][k:]) for k in times]
        assert batch["actions"][row, :real].tolist() == [k % 3 for k in times]


@pytest.mark.parametrize(
    ("episodes", "fraction", "held"),
    [(10, 0.08, 1), (10, 0, 0), (2, 0.01, 1), (2, 0.99, 1), (1, 0.5, 0)],
)
def test_whole_episodes_are_held_out(episodes, fraction, held):
    config = small("bc", batch_size=4 * episodes, validation={"fraction": fraction})
    data = TrainingData(numbered_demos([[1] * 4] * episodes), config, 0)
    trained = set(numbers(data.batch(0)))
    held_out = {number for batch in data.held_out_batches() for number in numbers(batch)}
    assert (len(trained), len(held_out)) == (4 * (episodes - held), 4 * held)
    assert not {number // 1000 for number in trained} & {number // 1000 for number in held_out}


def test_all_students_have_the_same_episodes_held_out():
    demos = numbered_demos([[reward] for reward in range(20)])
    students = [(small("bc"), 0), (small("dt"), 7), (small("bc", top_fraction=0.2), 1)]
    splits = [TrainingData(demos, config, seed) for config, seed in students]
    (held,) = {tuple(span.episode for span in data.held_out[0]) for data in splits}
    assert splits[2].training_episodes.tolist() == sorted({*range(20)} - {*held})[-3:]


def test_normalisers_and_the_default_target_come_from_the_training_part():
    config = small("dt", validation={"fraction": 0.5}, return_scale=None)
    data = TrainingData(numbered_demos([[7], [900]]), config, 0)
    (episode,) = data.training_episodes
    policy, paid = DT(config, data).policy, [7, 900][episode]
    assert policy.encoder.parts[0].mean.item() == 1000 * episode
    assert (policy.return_scale, policy.target_return) == (paid, paid)


def test_fitted_observations_are_standard():
    config = small("bc")
    data = TrainingData(random_demos(probe("Counter"), 20), config, 0)
    features = BC(config, data).policy.encoder(data.gather(data.training_steps)["observations"])
    assert features.mean().item() == pytest.approx(0, abs=1e-5)
    assert features.std(correction=0).item() == pytest.approx(1, abs=1e-5)


def test_moments_added_in_pieces_equal_those_of_the_whole():
    values, moments = np.random.default_rng(0).normal(50, 3, (40, 2)), Moments()
    for piece in np.split(values, [1, 25]):
        moments.add(piece)
    np.testing.assert_allclose([moments.mean, moments.std], [values.mean(0), values.std(0)])


def test_batches_are_disjoint_and_each_epoch_is_shuffled_anew():
    config = small("bc", batch_size=7, validation={"fraction": 0})
    demos = numbered_demos([[1] * 30])
    data = TrainingData(demos, config, 0)
    stream = [number for update in range(9) for number in numbers(data.batch(update))]
    first, second = stream[:30], stream[30:60]
    assert sorted(first) == sorted(second) == list(range(30))
    assert sorted(first) != first != second
    assert numbers(TrainingData(demos, config, 0).batch(4)) == stream[28:35]
    assert numbers(TrainingData(demos, config, 1).batch(4)) != stream[28:35]


@pytest.mark.parametrize(("labels", "expected"), [("played", [0, 1]), ("intended", [2, 2])])
def test_labels_may_be_the_intended_actions_while_the_history_stays_as_played(labels, expected):
    extras = {"intended_actions": np.array([2, 2])}
    demos = dataclasses.replace(numbered_demos([[1, 1]]), extras=extras)
    batch = TrainingData(demos, small("dt", context=2, labels=labels), 0).gather(np.array([0]))
    assert (batch["actions"].tolist(), batch["played_actions"].tolist()) == ([expected], [[0, 1]])


def test_a_time_out_bootstraps_and_an_unknown_successor_is_left_out():
    def episode(observations, ending):
        return Episode(np.float32(observations)[:, None], np.zeros(2, int), np.ones(2), ending)

    like = numbered_demos([[1]])
    episodes = [episode([0, 1, 2], "truncated"), episode([10, 11], "truncated")]
    episodes += [episode([20, 21, 22], "terminated")]
    demos = EpisodeTable.of(episodes, like.observation_space, like.action_space)
    data = TrainingData(demos, TDConfig(validation={"fraction": 0}), 0)
    batch = data.gather(data.training_steps)
    assert numbers(batch) == [0, 1, 10, 20, 21]
    assert batch["next_observations"].flatten().tolist() == [1, 2, 11, 21, 22]
    assert batch["terminated"].tolist() == [False, False, False, False, True]


@pytest.mark.parametrize("algo", ["bc", "distill"])
def test_the_temperature_divides_the_experts_logits(algo):
    demos, config = cue_demos(), small(algo, labels="probabilities", temperature=0.25)
    logits = TrainingData(demos, config, 0).gather(np.arange(5))["logits"]
    np.testing.assert_allclose(logits, 4 * demos.extras["logits"][:5])
    assert logits.any()


def test_steps_at_which_the_experts_actions_tie_are_drawn_less_often():
    logits = np.float32([[0, 0, 0], [50, 0, 0], [0, 50, 50]])  # spreads of 0, 1 and a half
    demos = dataclasses.replace(numbered_demos([[1, 1, 1]]), extras={"logits": logits})
    config = small("bc", labels="probabilities", tie_weight=0.2, batch_size=6000)
    drawn = numbers(TrainingData(demos, config, 0).batch(1))
    assert np.bincount(drawn) / 6000 == pytest.approx(np.array([0.2, 1, 0.6]) / 1.8, abs=0.02)
    # A batch depends on its update alone, so a resume draws the same.
    assert numbers(list(TrainingData(demos, config, 0).batches(range(2)))[1]) == drawn


def test_a_student_that_learns_from_actions_draws_every_step_once_whatever_its_tie_weight():
    data = TrainingData(numbered_demos([[1] * 9]), small("bc", tie_weight=0.2, batch_size=9), 0)
    assert sorted(numbers(data.batch(0))) == list(range(9))
