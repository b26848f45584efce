"""A list or an array as an index is sent from the host, which a CUDA graph cannot hold."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from small_runs import small
from torch.overrides import TorchFunctionMode

from demoflow.rl_core import Episode, TrainingData
from demoflow.rl_core.algorithms import learner_of
from demoflow.rl_core.base.episode import EpisodeTable
from demoflow.rl_core.base.spaces import stack

SEEN = Dict(state=Box(-3, 3, (3,)), mode=Discrete(3))
ARM, TOOLS = Box(-3, 3, (2,)), Dict(arm=Box(-3, 3, (2,)), tool=MultiDiscrete([2, 3]))
CHUNKS = {"history": 2, "horizon": 3, "angles": "state[1]", "relative_to": "state[0:2]"}


class HostArrays(TorchFunctionMode):
    """Sees Python's own calls, before torch has converted their arguments."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            indices = args[1] if isinstance(args[1], tuple) else args[1:2]
            self.seen += [i for i in indices if isinstance(i, list | np.ndarray)]
            self.seen += [i for i in indices if isinstance(i, torch.Tensor) and i.is_cpu]
        elif function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor):
            self.seen.append(function)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("algo", "actions", "settings"),
    [("flow-matching", ARM, CHUNKS), ("bc", ARM, CHUNKS), ("bc", TOOLS, {}), ("dt", TOOLS, {})],
)
def test_a_loss_takes_no_index_from_the_host(algo, actions, settings):
    for space in (SEEN, actions):
        space.seed(0)
    steps = (stack([space.sample() for _ in range(9)]) for space in (SEEN, actions))
    config = small(algo, **settings)
    data = TrainingData(EpisodeTable.of([Episode(*steps, np.ones(9))], SEEN, actions), config, 0)
    learner = learner_of(config)(config, data)
    learner.policy.to("meta")
    batch = {name: column.to("meta") for name, column in data.batch(0).items()}
    learner.losses(batch)  # as before a capture
    with HostArrays() as host:
        learner.losses(batch)
    assert not host.seen
