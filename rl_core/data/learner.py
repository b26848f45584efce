"""What the two training loops ask of an algorithm."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from gymnasium import Env, Space
from torch import Tensor

from ..base.state import State
from .replay import Transitions

Metrics: TypeAlias = Mapping[str, Tensor | float]

Batch: TypeAlias = Mapping[str, Tensor]
"""Columns with leading dimensions [B], or [B, K] where the config gives them a window of K steps.

Always there:
    observations       packed rows, for a policy's `forward` or `encoder`; any instruction is last
    actions            the labels, as the env takes them but flat; see `policy.from_env`
    weights            0 on padding, and scaled so that `(loss * weights).sum()` is the mean
There when the config's `needs` names them:
    rewards, returns_to_go, timesteps, played_actions, next_observations, terminated,
    and any extra column of the demos, such as logits and values
There by the config's `column_windows`:
    pictures           packed images; `observations` then holds only the other parts
    NAME_mask          [B, K], false on the padding of a column whose window's edges are "pad"
There for a recurrent policy, whose batch is whole episodes end to end:
    positions          [B], each episode's steps, counted from 0
With `labels = "probabilities"`, the expert's logits are there too.
"""


class Learner(Protocol):
    """A student, built as `Learner(config, data)` from its StudentConfig and a TrainingData.

    It may also have `validate(batch) -> metrics`, which is called on held-out batches without
    gradients. It may draw from torch's default generator: the loop seeds, saves and restores it.
    """

    @property
    def policy(self) -> Any:
        """The NetworkPolicy that is being trained."""
        ...

    def update(self, batch: Batch) -> Metrics:
        """Take one step."""
        ...

    def state_dict(self) -> State:
        """All that changes in training, as dicts and lists of tensors and plain values."""
        ...

    def load_state_dict(self, state: State) -> None: ...


@dataclass(frozen=True)
class Task:
    """What an expert is built for."""

    observation_space: Space
    action_space: Space
    seed: int = 0
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    env: Env | None = None  # to be asked, as for `compute_reward`, but not stepped
    frame_stack: int = 1


class OnlineLearner(Protocol):
    """An expert, built as `OnlineLearner(config, task)`."""

    @property
    def policy(self) -> Any: ...

    def explore(self, observations: np.ndarray) -> np.ndarray:
        """Actions as the network has them, for packed observations."""
        ...

    def learn(self, transitions: Transitions) -> Metrics:
        """Take in one step of every env, and update if a round is complete."""
        ...

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...
