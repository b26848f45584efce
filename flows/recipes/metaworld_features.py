"""The `metaworld-finetune` recipe's feature function, which suits every task of Meta-World."""

import torch
from torch import Tensor


def offsets(state: Tensor) -> Tensor:  # [B, 39] -> [B, 12]
    """The two objects as seen from the hand, and the goal as seen from each of them."""
    hand, first, second, goal = (state[:, i : i + 3] for i in (0, 4, 11, 36))
    return torch.cat([first - hand, second - hand, goal - first, goal - second], dim=1)
