import dataclasses

import numpy as np
import pytest
from small_runs import (
    STUDENT_CASES,
    cue_demos,
    mean_return,
    probe,
    random_demos,
    small,
    train_student,
    validated_once,
)

from demoflow.rl_core.base.errors import InputError, StageError
from demoflow.rl_core.envs.config import EnvConfig


@pytest.mark.parametrize("swapped", [False, True], ids=["right_demos", "control_wrong_demos"])
@pytest.mark.parametrize(("algo", "continuous"), STUDENT_CASES)
def test_students_solve_the_probe_only_from_right_demos(algo, continuous, swapped):
    student = train_student(validated_once(algo), cue_demos(continuous, swapped), seed=0)
    score = mean_return(probe("Cue", continuous=continuous), student.policy)
    assert score < 0.1 if swapped else score > 0.9
    assert (student.metrics["stop_reason"], student.metrics["updates"]) == ("budget", 100)
    if continuous:
        assert student.metrics["held_out_action_error"] < 0.1
    else:
        assert student.metrics["held_out_accuracy"] == pytest.approx(1)


def test_held_out_scores_show_that_random_actions_cannot_be_learned():
    metrics = train_student(validated_once("bc"), random_demos(probe("Tally"), 400), seed=0).metrics
    assert metrics["held_out_accuracy"] == pytest.approx(0.5, abs=0.12)
    assert metrics["held_out_loss"] == pytest.approx(np.log(2), abs=0.05)


def test_distillation_matches_the_teachers_logits_and_values():
    policy = train_student(validated_once("distill", updates=200), cue_demos(), seed=0).policy
    columns = policy.teach(np.float32([[1, 0, 0], [0, 1, 1]]))
    np.testing.assert_allclose(columns["logits"], [[0, 2], [2, 0]], atol=0.1)
    np.testing.assert_allclose(columns["values"], [20, 30], atol=1)


def test_a_dt_earns_what_it_is_asked_for_from_random_play():
    config = validated_once("dt", updates=300, batch_size=32)
    policy = train_student(config, random_demos(probe("Tally"), 300), seed=0).policy
    earned = []
    for policy.target_return in range(5):
        earned.append(mean_return(probe("Tally"), policy, episodes=1))
    assert earned == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("stop_return", "reason"), [(1, "target"), (1.5, "budget")])
def test_a_student_stops_early_only_at_its_stop_return(stop_return, reason):
    config = small("bc", validation={"stop_return": stop_return, "every": 20})
    metrics = train_student(config, cue_demos(), 0, probe("Cue")).metrics
    assert (metrics["stop_reason"], metrics["validation_return"]) == (reason, 1)
    assert (metrics["updates"] < 100) == (reason == "target")


def test_validation_episodes_can_be_cut_short():
    env = EnvConfig(id="CartPole-v1")
    config = small("bc", updates=2, validation={"episodes": 2, "max_episode_steps": 3})
    assert train_student(config, random_demos(env, 3), 0, env).metrics["validation_return"] == 3


def test_validation_episodes_can_have_their_own_env_kwargs():
    env, changes = EnvConfig(id="CartPole-v1"), {"sutton_barto_reward": True}  # −1 for a fall
    config = small("bc", updates=2, validation={"episodes": 2, "env_kwargs": changes})
    assert train_student(config, random_demos(env, 3), 0, env).metrics["validation_return"] == -1


def test_validation_episodes_need_an_env():
    with pytest.raises(InputError, match=r"needs an \[env\]"):
        train_student(small("bc", validation={"episodes": 5}), cue_demos(), 0)


@pytest.mark.parametrize(("algo", "missing"), [("distill", "logits"), ("dt", "rewards")])
def test_a_missing_column_is_named(algo, missing):
    demos = dataclasses.replace(cue_demos(), rewards=None, extras={})
    with pytest.raises(InputError, match=f"'{algo}' needs {missing}"):
        train_student(small(algo), demos, 0)


def test_divergence_is_an_error():
    config = small("bc", optimizer="sgd", loss="mse", lr=1e9, max_grad_norm=0)
    with pytest.raises(StageError, match=r"diverged.*lower lr"):
        train_student(config, cue_demos(continuous=True), 0)
