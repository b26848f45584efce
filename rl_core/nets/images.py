"""From one camera's images to features."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..base.errors import InputError, missing_extra
from ..base.packing import PackedPart

CACHED_IMAGES = 128  # a CPU works faster on pieces of a batch that fit its cache
Pooling = Literal["flatten", "spatial-softmax"]


def random_shift(images: Tensor, pixels: int) -> Tensor:  # [B, H, W, C]
    """Moves each by up to so many pixels, repeating its edges (DrQ: Kostrikov et al., 2021)."""
    count, height, width, _ = images.shape
    shifts = torch.randint(-pixels, pixels + 1, (2, count, 1), device=images.device)
    rows = (torch.arange(height, device=images.device) + shifts[0]).clamp(0, height - 1)
    columns = (torch.arange(width, device=images.device) + shifts[1]).clamp(0, width - 1)
    first = height * torch.arange(count, device=images.device)[:, None]
    places = (first + rows)[:, :, None] * width + columns[:, None]
    return images.flatten(0, 2).index_select(0, places.flatten()).view_as(images)


def spatial_softmax(maps: Tensor) -> Tensor:  # [B, C, H, W] -> [B, 2 C]
    """Where each channel is strongest, as an expected x and y in ±1 (Levine et al., 2016)."""
    ys, xs = (torch.linspace(-1, 1, size, device=maps.device) for size in maps.shape[2:])
    places = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=2).flatten(0, 1)
    with torch.autocast("cpu" if maps.is_meta else maps.device.type, enabled=False):
        return (maps.flatten(2).float().softmax(2) @ places).flatten(1)  # finer than a pixel


class ImageEncoder(nn.Module):
    """Convolutions, then all their outputs or a spatial softmax. Stacked frames are channels."""

    mean: Tensor
    scale: Tensor

    def __init__(
        self,
        part: PackedPart,
        channels: Sequence[int],
        shift: int = 0,
        pooling: Pooling = "flatten",
        backbone: str | None = None,
    ) -> None:
        super().__init__()
        self.columns, self.shift, self.pooling = part.columns, shift, pooling
        shape, self.is_depth = part.shape, part.space.dtype != np.uint8
        if len(shape) == 2 or shape[-1] >= shape[-3]:  # no channels, or channels first
            shape = (math.prod(shape[:-2]), *shape[-2:], 1)
        self.shape = (1, *shape)[-4:]  # planes, height, width, channels
        planes, height, width, depth = self.shape
        self.convolutions = (
            Backbone(backbone, planes * depth, channels[-1])
            if backbone
            else _convolutions(planes * depth, channels, min(height, width), pooling)
        )
        self.register_buffer("mean", torch.zeros(math.prod(self.shape)))
        self.register_buffer("scale", torch.tensor(1 / 255))
        with torch.no_grad():
            self.size = self.eval()._encode(torch.zeros(1, planes * depth, height, width)).shape[1]
        self.train()

    def fit(self, mean: np.ndarray, std: np.ndarray, prefer_bounds: bool = False) -> None:
        mean, std = mean[self.columns], std[self.columns]
        if isinstance(self.convolutions, Backbone):  # it has its own statistics, for 0 to 1
            self.scale.fill_(1 / (float((mean + std).max()) or 1) if self.is_depth else 1 / 255)
            return
        # Without the static background, the few pixels that move stand out.
        self.mean.copy_(torch.from_numpy(mean))
        spread = float(np.sqrt(np.square(std).mean())) or 1  # a depth may be in any unit
        self.scale.fill_(1 / spread if self.is_depth else 1 / 32)

    def forward(self, rows: Tensor) -> Tensor:
        if rows.is_cpu and torch.is_grad_enabled() and len(rows) > CACHED_IMAGES:
            return torch.cat([self.forward(piece) for piece in rows.split(CACHED_IMAGES)])
        images = self._images(rows[:, self.columns])
        if self.shift and self.training and torch.is_grad_enabled():
            images = random_shift(images, self.shift)
        images = images.to(self.mean.dtype, copy=True).sub_(self._images(self.mean[None]))
        # Laid out channels-last, which is faster on a CPU.
        return self._encode(images.mul_(self.scale).permute(0, 3, 1, 2))

    def _images(self, rows: Tensor) -> Tensor:  # [B, H, W, C]
        return torch.cat(rows.unflatten(1, self.shape).unbind(1), dim=3)  # quicker than a permute

    def _encode(self, images: Tensor) -> Tensor:
        maps = self.convolutions(images)
        if self.pooling == "spatial-softmax":
            return spatial_softmax(maps)
        return maps.permute(0, 2, 3, 1).flatten(1)


class StridedConv2d(nn.Conv2d):
    """Tensor cores want many channels. So a GPU moves each stride × stride patch into the channels,
    of the images and of the kernel alike, which gives the same sums."""

    def forward(self, input: Tensor) -> Tensor:
        stride = self.stride[0]
        tiled = not any(size % stride for size in (*input.shape[2:], *self.kernel_size))
        if not (input.is_cuda and tiled and self.padding == (0, 0)):
            return super().forward(input)

        def patches(x: Tensor) -> Tensor:  # [B, C, H, W] -> [B, C s², H / s, W / s], channels last
            x = x.unflatten(3, (-1, stride)).unflatten(2, (-1, stride))
            return x.permute(0, 2, 4, 1, 3, 5).flatten(3).permute(0, 3, 1, 2)

        if torch.is_autocast_enabled("cuda"):  # so that half the bytes are moved
            input = input.to(torch.get_autocast_dtype("cuda"))
        return F.conv2d(patches(input), patches(self.weight), self.bias)


def _convolutions(depth: int, widths: Sequence[int], side: int, pooling: Pooling) -> nn.Sequential:
    if pooling == "spatial-softmax":  # keeps a fine map; (kernel, stride, padding, dilation)
        first = (6, 4, 1, 1) if side >= 64 else (3, 1, 1, 1)
        shapes = [first, (3, 1, 1, 1), (3, 1, 2, 2)]
    elif side >= 36:  # as in the DQN paper
        shapes = [(8, 4, 0, 1), (4, 2, 0, 1), (3, 1, 0, 1)]
    else:
        shapes = [(3, 1, 1, 1), (3, 2, 1, 1)]
    layers: list[nn.Module] = []
    for width, shape in zip(widths, shapes, strict=False):
        kind = nn.Conv2d if layers else StridedConv2d
        layers += [kind(depth, width, *shape), nn.ReLU(inplace=True)]
        depth = width
    return nn.Sequential(*layers[: -1 if pooling == "spatial-softmax" else None])


class Backbone(nn.Module):
    """A timm network's last feature map, narrowed to `width` channels. Takes values from 0 to 1.

    It is built without its pretrained weights, so that loading a stored policy downloads nothing.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, depth: int, width: int) -> None:
        super().__init__()
        self.name, self.depth = name, depth
        self.network = self._create(pretrained=False)
        self.narrow = nn.Conv2d(self.network.feature_info.channels()[-1], width, 1)
        for statistic in ("mean", "std"):
            values = torch.tensor(self.network.pretrained_cfg[statistic])
            values = values.mean().expand(depth) if depth % len(values) else values
            self.register_buffer(statistic, values.repeat(depth // len(values))[:, None, None])

    def load_pretrained(self) -> None:
        self.network.load_state_dict(self._create(pretrained=True).state_dict())

    def forward(self, images: Tensor) -> Tensor:
        # Its batch statistics stay as pretrained, so that training and acting see the same network.
        maps = self.network.eval()((images - self.mean) / self.std)[-1]
        channels_last = getattr(self.network, "output_fmt", None) == "NHWC"
        return self.narrow(maps.permute(0, 3, 1, 2) if channels_last else maps)

    def _create(self, pretrained: bool) -> Any:
        try:
            import timm  # pyright: ignore[reportMissingImports]
        except ImportError as error:
            raise missing_extra("A backbone", "timm") from error
        try:
            return timm.create_model(self.name, pretrained, features_only=True, in_chans=self.depth)
        except Exception as error:  # an unknown name, or any failure of the download
            raise InputError(f"timm cannot give the backbone '{self.name}': {error}") from error


def load_backbones(network: nn.Module) -> None:
    """Call once, before training."""
    for module in network.modules():
        if isinstance(module, Backbone):
            module.load_pretrained()
