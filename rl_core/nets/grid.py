"""Features of a grid of categories, such as BabyAI's view, that depend on the instruction."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from ..base.packing import PackedPart
from ..base.spaces import bounds


class GridEncoder(nn.Module):
    """A 1×1 convolution over one-hot cells, whose weights are computed from the instruction.

    So one feature can mark the cell that holds "the red ball", whichever object that is. This is
    what FiLM (Perez et al., 2018) and a narrowing layer would do, in one product.
    """

    shift: Tensor

    def __init__(self, part: PackedPart, features: int, text_size: int) -> None:
        super().__init__()
        self.columns, self.cells = part.columns, math.prod(part.shape[:-1])
        low, high = (bound.reshape(self.cells, -1) for bound in bounds(part.space))
        counts = high.max(0) - low.min(0) + 1  # of each of a cell's categories
        shift = torch.from_numpy(np.cumsum(counts) - counts - low.min(0)).long()
        self.register_buffer("shift", shift, persistent=False)
        self.size = self.cells * features
        self.weight = nn.Parameter(torch.randn(int(counts.sum()), features) / 2)
        self.from_text = nn.Linear(text_size, self.weight.numel(), False) if text_size else None
        if self.from_text:  # so that an init with no instruction acts as it did
            nn.init.zeros_(self.from_text.weight)

    def forward(self, rows: Tensor, text: Tensor) -> Tensor:  # [B, history, row size], [B, text]
        codes = rows[:, :, self.columns].unflatten(2, (self.cells, -1)).flatten(1, 2)
        one_hots = rows.new_zeros(*codes.shape[:2], self.weight.shape[0])
        one_hots = one_hots.scatter_(2, codes.long() + self.shift, 1.0)
        weight = self.weight  # [categories, features], and with text for each row
        if self.from_text:
            weight = weight + self.from_text(text).unflatten(1, weight.shape)
        return (one_hots @ weight).relu().flatten(1)
