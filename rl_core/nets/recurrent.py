"""An LSTM (Hochreiter and Schmidhuber, 1997) over an episode's features."""

import torch
from torch import Tensor, nn


class Recurrence(nn.Module):
    """Gives each step's features [N, inputs], followed by `size` more that sum up its past."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.narrow = nn.Sequential(nn.Linear(inputs, size), nn.LayerNorm(size), nn.SiLU())
        self.lstm = nn.LSTM(size, size)
        # Units start out remembering for 2 to 400 steps (Tallec and Ollivier, 2018).
        with torch.no_grad():
            input_gate, forget_gate, _, _ = self.lstm.get_parameter("bias_hh_l0").chunk(4)
            forget_gate.copy_(torch.linspace(0, 6, size))
            input_gate.copy_(-forget_gate)

    def forward(self, features: Tensor, positions: Tensor) -> Tensor:
        """For sequences that lie end to end. `positions` [N] counts each one's steps from 0."""
        inputs, sequences = self.narrow(features).float(), (positions == 0).cumsum(0) - 1
        # Only those of about one length are padded together, or a long one would fill the memory.
        groups = (sequences.bincount().log2() // 3)[sequences]
        outputs = torch.empty_like(inputs)
        for group in groups.unique():
            rows = (groups == group).nonzero()[:, 0]
            times, columns = positions[rows], (positions[rows] == 0).cumsum(0) - 1
            padded = inputs.new_zeros(int(times.max()) + 1, int(columns[-1]) + 1, self.size)
            padded[times, columns] = inputs[rows]
            with torch.autocast(inputs.device.type, enabled=False):  # a state would round away
                outputs[rows] = self.lstm(padded)[0][times, columns]
        return torch.cat([features, outputs], dim=1)

    def last(self, features: Tensor) -> Tensor:  # [T, inputs] -> [1, inputs + size]
        """For the last step of one episode."""
        _, (output, _) = self.lstm(self.narrow(features)[:, None])
        return torch.cat([features[-1:], output[0]], dim=1)

    def step(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """For one step of several episodes, with their next state [B, 2, size]. It starts at 0."""
        output, cell = state.transpose(0, 1).contiguous().split(1)
        _, (output, cell) = self.lstm(self.narrow(features)[None], (output, cell))
        return torch.cat([features, output[0]], dim=1), torch.stack([output[0], cell[0]], dim=1)
