"""An expert that keeps a moving average of its weights."""

import numpy as np
import pytest
from small_runs import probe, small

from demoflow.rl_core.nets.mlp_policy import MLPPolicy
from demoflow.rl_core.training.online import train_expert


class Drifting:
    """Its first bias counts the steps that it is taught."""

    def __init__(self, config, task):
        self.policy = MLPPolicy(task.observation_space, task.action_space, hidden=())
        self.bias = self.policy.network.linears[0].bias.data.zero_()
        self.seen = []

    def explore(self, observations):
        self.seen.append(self.bias[0].item())
        return np.zeros(len(observations), int)

    def learn(self, transitions):
        self.bias[0] += 1
        return {}


@pytest.mark.parametrize(("rate", "lag"), [(0, 0), (0.2, 4)])
def test_the_average_is_validated_and_kept_while_the_trained_weights_go_on(rate, lag):
    learners = []

    def build(config, task):
        learners.append(Drifting(config, task))
        return learners[0]

    validation = {"every": 100, "episodes": 2}
    config = small("dqn", max_steps=200, num_envs=1, average_weights=rate, validation=validation)
    expert = train_expert(build, config, probe("Lottery", payouts=[[1], [1]]), 0)
    [name] = [name for name in expert.policy.state_dict() if name.endswith("bias")]
    kept = [snapshot["weights"][name][0].item() for snapshot in expert.snapshots]
    assert kept == pytest.approx([0, 100 - lag, 200 - lag], abs=1e-3)
    assert expert.policy.state_dict()[name][0].item() == kept[-1]
    assert learners[0].seen == list(range(200))
