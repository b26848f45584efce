"""An expert that is the best of several starts."""

import numpy as np
import pytest
import torch
from small_runs import Checkpoints, probe, small

from demoflow.rl_core.nets.mlp_policy import MLPPolicy
from demoflow.rl_core.training.online import train_expert

LOTTERY = probe("Lottery", payouts=[[3], [7], [5], [1]])
STEPS = {"max_steps": 100, "num_envs": 2, "starts": 4, "start_steps": 10}


class Stubborn:
    """Always takes one action, and counts the steps that it is taught."""

    def __init__(self, config, task, action):
        self.policy = MLPPolicy(task.observation_space, task.action_space, hidden=())
        self.policy.network.linears[0].bias.data.copy_(torch.eye(4)[action])
        self.action, self.seed, self.budget, self.taught = action, task.seed, config.max_steps, 0

    def explore(self, observations):
        return np.full(len(observations), self.action)

    def learn(self, transitions):
        self.taught += len(transitions.rewards)
        return {}


def train(seed=0, **changes):
    """Start i takes action i."""
    learners, monitor = [], Checkpoints()

    def build(config, task):
        learners.append(Stubborn(config, task, len(learners)))
        return learners[-1]

    validation = {"episodes": 2, "confirm_episodes": 2}
    config = small("dqn", validation=validation, **STEPS | changes)
    return train_expert(build, config, LOTTERY, seed, monitor=monitor), learners, monitor


def test_the_best_start_goes_on_and_all_count_towards_the_budget():
    expert, learners, monitor = train()
    assert expert.policy is learners[1].policy
    assert [learner.taught for learner in learners] == [10, 70, 10, 10]
    assert learners[1].budget == 70
    assert (expert.metrics["start"], expert.metrics["validation_return"]) == (1, 7)
    assert expert.metrics["env_steps"] == monitor.done == 100
    curve = [(step, value) for step, name, value in monitor.points if name == "validation_return"]
    assert curve[1::2] == [(10, 3), (20, 7), (30, 5), (40, 1)] and curve[-1] == (100, 7)


def test_a_start_that_reaches_the_target_is_the_last():
    expert, learners, _ = train(target_return=6)
    assert [learner.taught for learner in learners] == [10, 10]
    assert (expert.metrics["stop_reason"], expert.metrics["env_steps"]) == ("target", 20)
    assert expert.policy is learners[1].policy


def test_no_two_starts_share_a_seed_even_across_the_experiments_seeds():
    assert len({learner.seed for seed in range(3) for learner in train(seed)[1]}) == 12


@pytest.mark.parametrize(
    ("start_steps", "taught"), [(None, [12, 64, 12, 12]), (20, [20, 80]), (30, [100]), (900, [100])]
)
def test_as_many_start_as_fit_in_half_of_the_budget(start_steps, taught):
    assert [learner.taught for learner in train(start_steps=start_steps)[1]] == taught
