"""Save and restore whatever holds state. A state is dicts and lists of arrays and plain values."""

import copy
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

State: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Block:
    """Part of a large array. A checkpoint rewrites it only when its version has changed."""

    array: np.ndarray
    version: int


class Stateful:
    """Saves the attributes that `saved` names.

    Each may be a network, an optimiser, a NumPy generator, a tensor, an array, a plain value or
    another Stateful. The state shares memory with them: write it out before going on.
    """

    saved: ClassVar[tuple[str, ...]] = ()

    def state_dict(self) -> State:
        state = {}
        for name in self.saved:
            value = getattr(self, name)
            if isinstance(value, np.random.Generator):
                state[name] = value.bit_generator.state
            else:
                state[name] = value.state_dict() if hasattr(value, "state_dict") else value
        return state

    def load_state_dict(self, state: State) -> None:
        for name in self.saved:
            value = getattr(self, name)
            if isinstance(value, np.random.Generator):
                value.bit_generator.state = state[name]
            elif hasattr(value, "load_state_dict"):
                value.load_state_dict(state[name])
            elif hasattr(value, "copy_"):  # in place, as an optimiser may hold this tensor
                value.detach().copy_(state[name])
            else:
                setattr(self, name, copy.deepcopy(state[name]))
