"""The `pusht` recipe's feature function, and a model for your own."""

import torch
from torch import Tensor

# The corners of the T in its own frame, in the env's pixels.
XS = (-60, 60, 60, -60, -15, -15, 15, 15)
YS = (30, 30, 0, 0, 30, 120, 120, 30)


def corners(state: Tensor) -> Tensor:  # [B, 5] -> [B, 32]
    """Where the T's corners are, on the table and as seen from the pusher."""
    pusher_x, pusher_y, x, y, angle = state.split(1, dim=1)
    xs, ys = state.new_tensor(XS), state.new_tensor(YS)
    x, y = x + xs * angle.cos() - ys * angle.sin(), y + xs * angle.sin() + ys * angle.cos()
    return torch.cat([x, y, x - pusher_x, y - pusher_y], dim=1)
