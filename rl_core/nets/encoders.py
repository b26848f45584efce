"""From packed observations to features. The normalisers live here, so a policy carries them."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Discrete, MultiDiscrete
from torch import Tensor, nn

from ..base.errors import InputError
from ..base.language import language_of
from ..base.packing import PackedPart, Packer
from ..base.scales import CLIP
from ..base.spaces import bounds, unit_scale
from ..usercode.references import load_reference, user_line
from .images import ImageEncoder
from .moments import Moments
from .text import TextEncoder


def is_categorical(part: PackedPart) -> bool:
    return isinstance(part.space, Discrete | MultiDiscrete)


class Standardiser(nn.Module):
    """Standardises columns and clips them. Until it is fitted, it leaves them as they are."""

    mean: Tensor
    scale: Tensor  # 1 / deviation
    limit: Tensor
    jitter = 0.0  # the deviation of the noise that is added in training

    def register_scales(self, columns: int) -> None:
        self.register_buffer("mean", torch.zeros(columns))
        self.register_buffer("scale", torch.ones(columns))
        self.register_buffer("limit", torch.tensor(torch.finfo(torch.float32).max))

    def set_scales(self, mean: np.ndarray, std: np.ndarray, limit: float = CLIP) -> None:
        self.mean.copy_(torch.from_numpy(mean))
        self.scale.copy_(torch.from_numpy(1 / std))
        if len(mean):  # otherwise it stays unfitted, with nothing for an init to compare
            self.limit.fill_(limit)

    def standardise(self, values: Tensor) -> Tensor:
        standard = (values - self.mean) * self.scale
        if self.jitter and self.training and torch.is_grad_enabled():
            standard = standard + self.jitter * torch.randn_like(standard)
        return standard.clamp_(-self.limit, self.limit)


class VectorEncoder(Standardiser):
    """For Box and MultiBinary values."""

    columns: Tensor

    def __init__(self, parts: list[PackedPart], row_size: int) -> None:
        super().__init__()
        columns = np.concatenate([np.arange(row_size)[part.columns] for part in parts])
        self.size = len(columns)
        self.whole_row = self.size == row_size
        low, high = (np.concatenate([bounds(p.space)[i].ravel() for p in parts]) for i in (0, 1))
        self.centre, self.half_range, self.bounded = unit_scale(low, high)
        self.register_buffer("columns", torch.from_numpy(columns), persistent=False)
        self.register_scales(self.size)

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
        self.set_scales(mean, std)

    def forward(self, rows: Tensor) -> Tensor:
        return self.standardise(rows if self.whole_row else rows[:, self.columns])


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
    """Packed rows [B, row size] to features [B, size], for any observation space.

    Every encoder's last `text_size` features are those of the instruction, if there is one.
    """

    def __init__(
        self,
        space: Space,
        channels: Sequence[int] = (32, 64, 64),
        depth_images: Collection[str] = (),
        **image_settings: Any,
    ) -> None:
        super().__init__()
        packer, language = Packer(space, depth_images=depth_images), language_of(space)
        self.encoders: list[VectorEncoder | OneHotEncoder | ImageEncoder] = []
        vectors = []
        for part in packer.parts:
            if part.is_image:
                self.encoders.append(ImageEncoder(part, channels, **image_settings))
            elif is_categorical(part):
                self.encoders.append(OneHotEncoder(part))
            else:
                vectors.append(part)
        if vectors:
            self.encoders.append(VectorEncoder(vectors, packer.size + language.size))
        self.parts = nn.ModuleList(self.encoders)
        self.text = TextEncoder(language)
        self.text_size = self.text.size
        self.size = sum(encoder.size for encoder in self.encoders) + self.text_size

    def fit(self, moments: Moments, prefer_bounds: bool = False) -> None:
        """Standardise by these moments. Early data is narrow, so bounds can be the better guide."""
        for encoder in self.encoders:
            if not isinstance(encoder, OneHotEncoder):
                encoder.fit(moments.mean, moments.std, prefer_bounds)

    def forward(self, rows: Tensor) -> Tensor:
        features = [encoder.forward(rows) for encoder in self.encoders]
        features += [self.text(rows)] if self.text_size else []
        return features[0] if len(features) == 1 else torch.cat(features, dim=1)


class SplitRows:
    """Packed rows as vectors and images, so that images stay bytes, and have their own history.

    An instruction's codes stay at the end of the vectors.
    """

    def __init__(self, space: Space, depth_images: Collection[str] = ()) -> None:
        self.whole, self.vectors, self.images = (
            Packer(space, only, depth_images) for only in (None, "vectors", "images")
        )

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor]:  # [..., row size]
        vectors, images = [rows[..., :0].float()], [rows[..., :0]]
        for part in self.whole.parts:
            (images if part.is_image else vectors).append(rows[..., part.columns])
        if rows.shape[-1] > self.whole.size:
            vectors.append(rows[..., self.whole.size :])
        return torch.cat(vectors, dim=-1), torch.cat(images, dim=-1)

    def join(self, vectors: Tensor, images: Tensor) -> Tensor:
        values = {part.path: vectors[..., part.columns] for part in self.vectors.parts}
        values |= {part.path: images[..., part.columns].float() for part in self.images.parts}
        codes = vectors[..., self.vectors.size :]
        return torch.cat([*(values[part.path] for part in self.whole.parts), codes], dim=-1)


class OwnEncoder(nn.Module):
    """The user's module, on each step. It gets raw observations as float tensors, unpacked.

    A Text part is None there, as the instruction's features are added after the module's.
    """

    module: nn.Module

    def __init__(self, rows: SplitRows, reference: str, history: int) -> None:
        super().__init__()
        self.rows, build = rows, load_reference(reference)

        def first_features() -> Tensor:
            self.module = build(rows.whole.space).eval()
            return self._own_features(torch.zeros(2, rows.whole.size))

        self.own_size = history * count_features(first_features, f"The encoder {reference}")
        self.module.train()
        self.text = TextEncoder(language_of(rows.whole.space))
        self.text_size = self.text.size
        self.size = self.own_size + self.text_size

    def fit(self, moments: Moments, prefer_bounds: bool = False) -> None:
        """It scales its inputs itself."""

    def forward(self, vectors: Tensor, images: Tensor | None = None) -> Tensor:
        if images is None:
            features, newest = self._own_features(vectors), vectors
        else:
            steps = self._own_features(self.rows.join(vectors, images).flatten(0, 1))
            features, newest = steps.reshape(-1, self.own_size), vectors[:, -1]
        return torch.cat([features, self.text(newest)], dim=1) if self.text_size else features

    def _own_features(self, rows: Tensor) -> Tensor:
        return self.module(self.rows.whole.unpack(rows.float()))


@torch.no_grad()
def count_features(of_two_rows: Callable[[], Any], owner: str) -> int:
    try:
        result = of_two_rows()
    except Exception as error:
        raise InputError(f"{owner} raised {error!r}{user_line(error)}.") from error
    given = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
    if not isinstance(result, Tensor) or result.dim() != 2 or len(result) != 2:
        raise InputError(f"{owner} should give a tensor [batch, features], not {given}.")
    return result.shape[1]
