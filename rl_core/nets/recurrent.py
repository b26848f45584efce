"""A memory of a whole episode: an LSTM, and beside it the running maximum of its inputs.

An LSTM alone takes thousands of updates to find a cue from 50 steps ago. A maximum keeps the cue
however long the episode is, as in AMRL (Beck et al., 2020), which takes it of the LSTM's outputs.
"""

import warnings

import torch
from torch import Tensor, nn

# The optimizer keeps them in its own flat tensor, and following this advice would take them out.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


class Recurrence(nn.Module):
    """Gives each step's features [N, inputs], followed by `size` more that sum up its past."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.width, self.size = width, 2 * width
        self.state_shape = (3, width)  # the LSTM's output and cell, and the maximum. All start at 0
        self.narrow = nn.Sequential(nn.Linear(inputs, width), nn.LayerNorm(width), nn.ReLU())
        self.lstm = nn.LSTM(width, width)

    def forward(self, features: Tensor, positions: Tensor) -> Tensor:
        """For sequences that lie end to end. `positions` [N] counts each one's steps from 0."""
        inputs, sequences = self.narrow(features).float(), (positions == 0).cumsum(0) - 1
        # Only those of about one length are padded together, or a long one would fill the memory.
        groups = (sequences.bincount().log2() // 3)[sequences]
        memory = inputs.new_empty(len(inputs), self.size)
        for group in groups.unique():
            rows = (groups == group).nonzero()[:, 0]
            times, columns = positions[rows], (positions[rows] == 0).cumsum(0) - 1
            padded = inputs.new_zeros(int(times.max()) + 1, int(columns[-1]) + 1, self.width)
            padded[times, columns] = inputs[rows]
            with torch.autocast(inputs.device.type, enabled=False):  # small changes would round off
                outputs, _ = self.lstm(padded)
            memory[rows] = torch.cat([outputs, padded.cummax(0).values], dim=2)[times, columns]
        return torch.cat([features, memory], dim=1)

    def last(self, features: Tensor) -> Tensor:  # [T, inputs] -> [1, inputs + size]
        """For the last step of one episode."""
        inputs = self.narrow(features)[:, None]
        _, (output, _) = self.lstm(inputs)
        return torch.cat([features[-1:], output[0], inputs.amax(0)], dim=1)

    def step(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """For one step of several episodes, with their next states [B, *state_shape]."""
        inputs = self.narrow(features)[None]
        output, cell, peak = state.transpose(0, 1).contiguous().split(1)
        _, (output, cell) = self.lstm(inputs, (output, cell))
        peak = peak.maximum(inputs)
        state = torch.cat([output, cell, peak]).transpose(0, 1)
        return torch.cat([features, output[0], peak[0]], dim=1), state
