"""Students that get more out of demos than plain cloning does."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from small_runs import (
    cue_demos,
    mean_return,
    numbered_demos,
    probe,
    random_demos,
    small,
    train_student,
    validated_once,
)

from demoflow.rl_core import Episode, InputError, TrainingData
from demoflow.rl_core.base.policy import RandomPolicy
from demoflow.rl_core.students.iql import cloning_weights, expectile_loss
from demoflow.rl_core.training.offline import read_ahead


def test_the_expectile_loss_leans_towards_higher_targets():
    assert expectile_loss(torch.tensor([2.0, -1.0]), 0.75).item() == (0.75 * 4 + 0.25 * 1) / 2


def test_cloning_weights_are_capped_and_free_of_the_rewards_scale():
    for scale in (1, 1000):  # e and 1 / e, the first capped at 2
        weights = cloning_weights(torch.tensor([3.0, -3.0]) * scale, beta=1, limit=2)
        assert weights.tolist() == pytest.approx(np.array([2, 1 / np.e]) / (2 + 1 / np.e))


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize(
    ("algo", "changes", "solves"),
    [
        ("iql", {}, True),  # the reward comes a step late, so it must bootstrap
        ("iql", {"beta": 0}, False),
        ("cql", {}, True),
        ("cql", {"alpha": 100}, False),
        ("bc", {"top_fraction": 0.1}, True),
        ("bc", {}, False),
    ],
)
def test_random_demos_are_enough_with_their_rewards(algo, changes, solves, continuous):
    config = validated_once(algo, updates=400, batch_size=64, **changes)
    policy = train_student(config, poor_demos(continuous), 0).policy
    assert (mean_return(probe("Cue", continuous=continuous), policy) > 0.85) == solves


@cache
def poor_demos(continuous):
    demos = random_demos(probe("Cue", continuous=continuous), 400)
    if not continuous:  # tip plain cloning towards the wrong answer
        wrong = cue_demos(swapped=True)
        demos = type(demos).of(
            [*episodes_of(demos), *(replace(e, rewards=0 * e.rewards) for e in episodes_of(wrong))],
            demos.observation_space,
            demos.action_space,
        )
    return demos


def episodes_of(table):
    for e, ending in enumerate(table.endings):
        steps = slice(2 * e, 2 * e + 2)
        rows = table.observations[3 * e : 3 * e + 3]
        yield Episode(rows, table.actions[steps], table.rewards[steps], ending)


def test_top_fraction_keeps_the_best_episodes():
    demos = numbered_demos([[1], [9], [2, 2], [3], [0]])
    data = TrainingData(demos, small("bc", top_fraction=0.4, validation={"fraction": 0}), 0)
    assert sorted(data.training_episodes) == [1, 2]
    with pytest.raises(InputError, match="top_fraction needs rewards"):
        TrainingData(replace(demos, rewards=None), small("bc", top_fraction=0.4), 0)


def test_iql_never_guesses_an_ending():
    demos, whole = numbered_demos([[1, 1], [1, 1]], "unknown"), {"validation": {"fraction": 0}}
    with pytest.raises(InputError, match=r"how episodes ended.*unknown_endings"):
        TrainingData(demos, small("iql"), 0)
    told = TrainingData(demos, small("iql", unknown_endings="terminated", **whole), 0)
    assert told.column("terminated").tolist() == [False, True, False, True]
    partly = replace(demos, endings=np.array(["unknown", "truncated"]))
    assert TrainingData(partly, small("iql", **whole), 0).training_steps.tolist() == [0, 2, 3]


@pytest.mark.parametrize("algo", ["bc", "dt"])
def test_probabilities_as_labels_follow_the_logits_and_not_the_actions(algo):
    demos = cue_demos()
    misplayed = replace(demos, actions=1 - demos.actions)
    for labels, expected in (("probabilities", 1), ("played", 0)):
        student = train_student(validated_once(algo, labels=labels), misplayed, 0)
        assert mean_return(probe("Cue"), student.policy) == expected


@pytest.mark.parametrize("continuous", [False, True])
def test_dagger_learns_what_its_demos_lack_from_the_expert(continuous):
    env, demos = probe("Cue", continuous=continuous), cue_demos(continuous)
    expert = RandomPolicy(demos.observation_space, demos.action_space)
    asked = []

    def act(observations, envs):
        asked.append(len(observations))
        cues = observations[:, 0] > 0
        return 3 + 2.0 * cues[:, None] if continuous else cues.astype(int)

    expert.act = act
    config = validated_once("dagger", updates=200, demo_steps=2, rounds=4, labels_per_round=6)
    student = train_student(config, demos, 0, env, expert=expert)
    assert mean_return(env, student.policy) > 0.9  # its one demo shows only one of the two cues
    assert (sum(asked), student.metrics["labels"]) == (24, 26)


def test_reading_ahead_keeps_the_order():
    assert list(read_ahead(iter([30, 0, 50]))) == [30, 0, 50]


@pytest.mark.parametrize("algo", ["bc", "dt"])
def test_bfloat16_learns_and_keeps_float32_weights(algo):
    exact, mixed = (
        train_student(validated_once(algo, precision=precision), cue_demos(), 0).policy
        for precision in ("float32", "bfloat16")
    )
    assert mean_return(probe("Cue"), mixed) == 1
    assert {parameter.dtype for parameter in mixed.parameters()} == {torch.float32}
    assert not list(mixed.parameters())[-1].equal(list(exact.parameters())[-1])
