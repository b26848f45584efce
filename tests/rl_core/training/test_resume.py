import copy

import numpy as np
import pytest
import sentences
import torch
from small_runs import (
    EXPERT_CASES,
    STUDENT_CASES,
    Checkpoints,
    cue_demos,
    probe,
    small,
    train_expert,
    train_student,
)

from demoflow.rl_core.base.policy import RandomPolicy
from demoflow.rl_core.data.arrays import as_table
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.rollout.demos import Recorder
from demoflow.rl_core.rollout.demos_config import DemosConfig

EVERY_10 = {"fraction": 0.2, "every": 10}  # so it validates before update 17, and after it


def assert_resumes_exactly(train, step):
    first = Checkpoints(save_at=step)
    unbroken = train(first)
    second = Checkpoints(state=first.state)
    resumed = train(second)
    torch.testing.assert_close(
        resumed.policy.state_dict(), unbroken.policy.state_dict(), rtol=0, atol=0
    )
    assert second.points == [point for point in first.points if point[0] > step] != []
    assert resumed.metrics["resumed_from"] == step
    assert all(resumed.metrics[k] == v for k, v in unbroken.metrics.items() if k != "train_seconds")
    assert not second.warnings
    return unbroken, resumed


@pytest.mark.parametrize(("algo", "continuous"), EXPERT_CASES)
def test_an_expert_resumes_exactly(algo, continuous):
    """Step 578 is inside an episode, a round and a log interval, and the replay has wrapped."""
    env = EnvConfig(id="Pendulum-v1" if continuous else "CartPole-v1", max_episode_steps=15)
    changes = {"replay_size": 200, "updates_per_round": 2} if algo != "ppo" else {}
    changes |= {"epsilon": 0.5, "epsilon_hold_steps": 32} if algo == "sac" else {}
    validation = {"every": 250, "episodes": 2, "confirm_episodes": 2}
    config = small(algo, max_steps=1000, num_envs=2, validation=validation, **changes)
    unbroken, resumed = assert_resumes_exactly(
        lambda monitor: train_expert(config, env, 0, monitor=monitor), 578
    )
    assert resumed.metrics["resumed_exactly"]
    # The snapshots hold the last weights too, which need not be the best.
    torch.testing.assert_close(resumed.snapshots, unbroken.snapshots, rtol=0, atol=0)


@pytest.mark.parametrize("step", [58, 178, 338, 578])
def test_several_starts_resume_exactly_in_a_trial_or_after_them(step):
    env = EnvConfig(id="CartPole-v1", max_episode_steps=15)
    steps = {"max_steps": 800, "starts": 3, "start_steps": 120, "warmup_steps": 20}
    learning = {"num_envs": 2, "batch_size": 16, "average_weights": 0.05}
    config = small("dqn", validation={"episodes": 2}, **learning, **steps)
    unbroken, resumed = assert_resumes_exactly(
        lambda monitor: train_expert(config, env, 0, monitor=monitor), step
    )
    torch.testing.assert_close(resumed.snapshots, unbroken.snapshots, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("env", "changes"),
    [
        (
            EnvConfig(id="BitFlip", kwargs={"n_bits": 7}),
            {"her": "episode", "episodes_per_round": 3},
        ),
        (EnvConfig(id="BreakoutNoFrameskip-v4"), {"return_ends_at": "life", "channels": (2, 2, 2)}),
    ],
    ids=["hindsight", "frames"],
)
def test_the_other_replays_resume_exactly(env, changes):
    env = env.model_copy(update={"max_episode_steps": 25})
    validation = {"every": 100, "episodes": 1, "confirm_episodes": 1}
    rhythm = {"replay_size": 60, "updates_per_round": 1, "batch_size": 8, "warmup_steps": 8}
    config = small("dqn", max_steps=200, num_envs=2, validation=validation, **rhythm, **changes)
    unbroken, resumed = assert_resumes_exactly(
        lambda monitor: train_expert(config, env, 0, monitor=monitor), 118
    )
    torch.testing.assert_close(resumed.snapshots, unbroken.snapshots, rtol=0, atol=0)


def test_dagger_resumes_exactly_between_rounds():
    config = small("dagger", updates=30, rounds=4, labels_per_round=10, validation=EVERY_10)
    demos, env = cue_demos(), probe("Cue")
    expert = RandomPolicy(demos.observation_space, demos.action_space)
    assert_resumes_exactly(lambda m: train_student(config, demos, 0, env, "cpu", m, expert), 17)


@pytest.mark.parametrize(("algo", "continuous"), [*STUDENT_CASES, ("iql", False), ("iql", True)])
def test_a_student_resumes_exactly(algo, continuous):
    config = small(algo, updates=30, warmup_updates=5, validation=EVERY_10)
    demos = cue_demos(continuous)
    assert_resumes_exactly(lambda monitor: train_student(config, demos, 0, monitor=monitor), 17)


def test_a_dt_with_dropout_and_validation_episodes_resumes_exactly():
    config = small("dt", updates=30, dropout=0.3, validation={"episodes": 4, "every": 5})
    demos, env = cue_demos(continuous=True), probe("Cue", continuous=True)
    assert_resumes_exactly(lambda m: train_student(config, demos, 0, env, monitor=m), 17)


def test_a_student_that_is_told_its_task_resumes_exactly():
    config = small("iql", updates=30, validation=EVERY_10)
    demos = as_table(sentences.demos(sentences.ORDERED))
    assert_resumes_exactly(lambda monitor: train_student(config, demos, 0, monitor=monitor), 17)


def test_a_student_resumes_exactly_between_log_points():
    config, demos = small("bc", updates=300, optimizer="sgd"), cue_demos()
    assert_resumes_exactly(lambda monitor: train_student(config, demos, 0, monitor=monitor), 200)


def test_an_env_that_ignores_its_seed_resumes_with_a_warning():
    config, env = small("dqn", max_steps=160), probe("Unseeded", max_episode_steps=7)
    first = Checkpoints(save_at=80)
    train_expert(config, env, 0, monitor=first)
    second = Checkpoints(state=first.state)
    metrics = train_expert(config, env, 0, monitor=second).metrics
    assert (metrics["resumed_exactly"], metrics["env_steps"]) == (False, 160)
    assert "not exact" in second.warnings[0]


@pytest.mark.parametrize(("algo", "ring"), [("dqn", "replay"), ("ppo", "rollout")])
def test_an_episode_that_a_resume_loses_is_not_joined_to_the_next(algo, ring):
    config, env = small(algo, max_steps=64), probe("Unseeded", max_episode_steps=7)
    first = Checkpoints(save_at=16)
    train_expert(config, env, 0, monitor=first)
    second = Checkpoints(save_at=24, state=first.state)
    train_expert(config, env, 0, monitor=second)
    [ended] = second.state["starts"]["0"]["learner"][ring]["columns"]["ended"]
    assert ended.array.tolist() == [False] * 8 + [True] * 8 + [False] * 8  # 8 envs


@pytest.mark.parametrize("amount", [{"steps": 60}, {"episodes": 12, "successful": True}])
def test_a_recorder_resumes_exactly_after_any_batch(amount):
    config = DemosConfig(**amount, num_envs=3, mix=[{}, {"noise": 0.5}])
    with EnvPool(probe("Cue")) as pool:

        def recorder():
            teacher = RandomPolicy(pool.observation_space, pool.action_space)
            return Recorder(pool, lambda level: teacher, config, seed=0)

        def contents(batches):
            return [[(episode.seed, episode.actions) for episode in batch] for batch in batches]

        unbroken = recorder()
        pairs = [(batch, copy.deepcopy(unbroken.state_dict())) for batch in unbroken.batches()]
        batches, states = zip(*pairs, strict=True)
        assert len(batches) > 4
        for done, state in enumerate(states, start=1):
            resumed = recorder()
            resumed.load_state_dict(state)
            np.testing.assert_equal(contents(resumed.batches()), contents(batches[done:]))


def test_flow_matching_resumes_with_its_noise_and_its_averaged_weights():
    config = small("flow-matching", updates=30, average_weights=0.1, validation={"episodes": 2})
    demos, env = cue_demos(continuous=True), probe("Cue", continuous=True)
    assert_resumes_exactly(lambda m: train_student(config, demos, 0, env, monitor=m), 17)


@pytest.mark.parametrize(
    ("algo", "continuous"), [("iql", True), ("td3bc", True), ("cql", True), ("cql", False)]
)
def test_a_learner_of_values_resumes_exactly(algo, continuous):
    config, demos = small(algo, updates=30, validation=EVERY_10), cue_demos(continuous)
    assert_resumes_exactly(lambda monitor: train_student(config, demos, 0, monitor=monitor), 17)
