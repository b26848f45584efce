"""From packed observations to features. The normalisers live here, so a policy carries them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Discrete, MultiDiscrete
from torch import Tensor, nn

from ..base.errors import InputError
from ..base.packing import PackedPart, Packer
from ..base.scales import CLIP
from ..base.spaces import bounds, is_image, unit_scale
from ..usercode.references import load_reference, user_line
from .images import ImageEncoder
from .moments import Moments


class VectorEncoder(nn.Module):
    """Standardises Box and MultiBinary values."""

    mean: Tensor
    scale: Tensor
    limit: Tensor
    columns: Tensor

    def __init__(self, parts: list[PackedPart], row_size: int) -> None:
        super().__init__()
        columns = np.concatenate([np.arange(row_size)[part.columns] for part in parts])
        self.size = len(columns)
        self.whole_row = self.size == row_size
        low, high = (np.concatenate([bounds(p.space)[i].ravel() for p in parts]) for i in (0, 1))
        self.centre, self.half_range, self.bounded = unit_scale(low, high)
        self.register_buffer("columns", torch.from_numpy(columns), persistent=False)
        self.register_buffer("mean", torch.zeros(self.size))
        self.register_buffer("scale", torch.ones(self.size))
        self.register_buffer("limit", torch.tensor(torch.finfo(torch.float32).max))

    def fit(self, mean: np.ndarray, std: np.ndarray, prefer_bounds: bool) -> None:
        columns = self.columns.cpu().numpy()
        mean, std = mean[columns], std[columns]
        # Some envs declare bounds that their values do not keep to.
        within_bounds = np.hypot(mean - self.centre, std) <= 1.01 * self.half_range
        # A column that never varied has no spread to divide by.
        std = np.where(std > 1e-7 * np.abs(mean) + 1e-12, std, self.half_range)
        if prefer_bounds:
            usable = self.bounded & within_bounds & (self.half_range < 100 * std)
            mean, std = np.where(usable, self.centre, mean), np.where(usable, self.half_range, std)
        self.mean.copy_(torch.from_numpy(mean))
        self.scale.copy_(torch.from_numpy(1 / std))
        self.limit.fill_(CLIP)

    def forward(self, rows: Tensor) -> Tensor:
        values = rows if self.whole_row else rows[:, self.columns]
        limit = self.limit
        return ((values - self.mean) * self.scale).clamp_(-limit, limit)


class OneHotEncoder(nn.Module):
    """For Discrete and MultiDiscrete values."""

    shift: Tensor

    def __init__(self, part: PackedPart) -> None:
        super().__init__()
        low, high = (bound.ravel() for bound in bounds(part.space))
        counts = high - low + 1
        self.columns, self.size = part.columns, int(counts.sum())
        shift = torch.from_numpy(np.cumsum(counts) - counts - low).long()
        self.register_buffer("shift", shift, persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        positions = rows[:, self.columns].long() + self.shift
        return rows.new_zeros(rows.shape[0], self.size).scatter(1, positions, 1.0)


class Encoder(nn.Module):
    """Packed rows [B, row size] to features [B, size], for any observation space."""

    def __init__(
        self, space: Space, channels: Sequence[int] = (32, 64, 64), **pictures: Any
    ) -> None:
        super().__init__()
        packer = Packer(space)
        self.encoders: list[VectorEncoder | OneHotEncoder | ImageEncoder] = []
        vectors = []
        for part in packer.parts:
            if is_image(part.space):
                self.encoders.append(ImageEncoder(part, channels, **pictures))
            elif isinstance(part.space, Discrete | MultiDiscrete):
                self.encoders.append(OneHotEncoder(part))
            else:
                vectors.append(part)
        if vectors:
            self.encoders.append(VectorEncoder(vectors, packer.size))
        self.parts = nn.ModuleList(self.encoders)
        self.size = sum(encoder.size for encoder in self.encoders)

    def fit(self, moments: Moments, prefer_bounds: bool = False) -> None:
        """Standardise by these moments. Early data is narrow, so bounds can be the better guide."""
        for encoder in self.encoders:
            if not isinstance(encoder, OneHotEncoder):
                encoder.fit(moments.mean, moments.std, prefer_bounds)

    def forward(self, rows: Tensor) -> Tensor:
        features = [encoder.forward(rows) for encoder in self.encoders]
        return features[0] if len(features) == 1 else torch.cat(features, dim=1)


class OwnEncoder(nn.Module):
    """The user's module. It gets raw observations as float tensors, in their own structure."""

    def __init__(self, space: Space, reference: str) -> None:
        super().__init__()
        self.packer, build = Packer(space), load_reference(reference)
        try:
            self.module = build(space).eval()
            with torch.no_grad():
                shape = tuple(self(torch.zeros(2, self.packer.size)).shape)
        except Exception as error:
            raise InputError(
                f"The encoder {reference} raised {error!r}{user_line(error)}."
            ) from error
        if len(shape) != 2 or shape[0] != 2:
            raise InputError(f"The encoder {reference} should give [batch, features], not {shape}.")
        self.size = shape[1]
        self.module.train()

    def fit(self, moments: Moments, prefer_bounds: bool = False) -> None:
        """It scales its inputs itself."""

    def forward(self, rows: Tensor) -> Tensor:
        return self.module(self.packer.unpack(rows.float()))


def make_encoder(space: Space, settings: Mapping[str, Any]) -> Encoder | OwnEncoder:
    """From a policy's settings `encoder`, `channels` and `pictures`, where it has them."""
    if settings.get("encoder"):
        return OwnEncoder(space, settings["encoder"])
    return Encoder(space, **image_settings(settings))


def image_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """ImageEncoder's keywords."""
    return {"channels": settings.get("channels", (32, 64, 64)), **settings.get("pictures", {})}
