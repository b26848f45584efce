"""What the learners of values bootstrap from."""

import numpy as np
import pytest
import torch
from small_runs import cue_demos, small

from demoflow.rl_core import InputError, TrainingData, fit
from demoflow.rl_core.students.td3bc import TD3BC


def test_td3bc_moves_all_its_targets_with_the_actor():
    config = small("td3bc", actor_every=3)
    learner, moved = TD3BC(config, data := TrainingData(cue_demos(True), config, 0)), []
    networks = learner.policy, learner.target_policy, learner.target
    for batch in data.batches(range(4)):
        before = [next(network.parameters()).clone() for network in networks]
        learner.update(batch)
        pairs = zip(networks, before, strict=True)
        moved.append([not torch.equal(next(n.parameters()), old) for n, old in pairs])
    assert moved == [[True] * 3, [False] * 3, [False] * 3, [True] * 3]


def paid_at_the_end(flag):
    """Episodes of two steps, whose last pays for the action 1."""
    actions = np.arange(200) // 2 % 2
    last = np.arange(200) % 2 == 1
    demos = {"observations": 1.0 * last[:, None], "actions": actions, flag: last}
    return demos | {"rewards": 10.0 * actions * last}


@pytest.mark.parametrize("algo", ["iql", "cql"])
def test_rewards_that_no_target_would_hold_are_refused(algo):
    settings = {"updates": 100, "lr": 1e-2, "hidden": [8], "progress": False}
    with pytest.raises(InputError, match="on the last steps of 100 episodes"):
        fit(algo, paid_at_the_end("timeouts"), **settings)
    assert fit(algo, paid_at_the_end("terminals"), **settings).act([[1.0]]).tolist() == [1]
