"""From the last few observations to one vector, for the policies that predict chunks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Discrete, MultiDiscrete
from torch import Tensor, nn

from ..base.errors import InputError
from ..base.packing import PackedPart, Packer
from ..base.scales import CLIP, mean_and_scale
from ..base.spaces import Tree, bounds, build_tree
from ..usercode.references import load_reference, user_line
from .encoders import OneHotEncoder, OwnEncoder, image_settings
from .images import ImageEncoder


class HistoryEncoder(nn.Module):
    """Vectors [B, history, size] and pictures [B, picture_history, bytes] to [B, size]."""

    mean: Tensor
    scale: Tensor
    limit: Tensor
    plain_columns: Tensor
    angle_columns: Tensor

    def __init__(self, space: Space, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.space, self.differences = space, settings["differences"]
        self.jitter = settings.get("jitter", 0)
        self.vectors, self.pictures = Packer(space, "vectors"), Packer(space, "pictures")
        self.angles = [i for name in settings["angles"] for i in self.vectors.columns_of(name)]
        choices = [p for p in self.vectors.parts if isinstance(p.space, Discrete | MultiDiscrete)]
        self.one_hots = nn.ModuleList(OneHotEncoder(part) for part in choices)
        replaced = {
            *self.angles,
            *(i for p in choices for i in range(p.columns.start, p.columns.stop)),
        }
        plain = [i for i in range(self.vectors.size) if i not in replaced]
        # As tensors: a list would be sent from the host at each use, which no CUDA graph can hold.
        for name, columns in (("plain_columns", plain), ("angle_columns", self.angles)):
            self.register_buffer(name, torch.tensor(columns, dtype=torch.long), persistent=False)
        self.function = settings["feature_function"] and self._checked(settings["feature_function"])
        self.cameras = nn.ModuleList(
            ImageEncoder(_stacked(part, settings["picture_history"]), **image_settings(settings))
            for part in self.pictures.parts
        )
        count = self.features(self._some_rows(settings["history"])[None]).shape[1]
        self.size = count + sum(camera.size for camera in self._cameras)
        self.register_buffer("mean", torch.zeros(count))
        self.register_buffer("scale", torch.ones(count))
        self.register_buffer("limit", torch.tensor(torch.finfo(torch.float32).max))

    def _some_rows(self, count: int) -> Tensor:
        """Rows that the space holds, to learn sizes from."""
        zeros = [np.clip(0, *bounds(part.space)).ravel() for part in self.vectors.parts]
        return torch.tensor(np.concatenate([[], *zeros]), dtype=torch.float32).repeat(count, 1)

    def features(self, vectors: Tensor) -> Tensor:  # [B, history, size] -> [B, features]
        rows = vectors.flatten(0, 1)
        parts = [rows[:, self.plain_columns], *(one_hot(rows) for one_hot in self.one_hots)]
        if self.angles:
            angles = rows[:, self.angle_columns]
            parts += [angles.sin(), angles.cos()]
        if self.function:
            parts.append(self.function(self._tree(rows)).float())
        steps = torch.cat(parts, dim=1).unflatten(0, vectors.shape[:2])
        if self.differences:
            steps = torch.cat([steps[:, :-1] - steps[:, -1:], steps[:, -1:]], dim=1)
        return steps.flatten(1)

    @torch.no_grad()
    def fit_history(self, vectors: Tensor, targets: np.ndarray, mean_pictures: np.ndarray) -> None:
        if self.vectors.size:
            mean, scale = mean_and_scale(self.features(vectors).numpy(), targets)
            self.mean.copy_(torch.from_numpy(mean))
            self.scale.copy_(torch.from_numpy(1 / scale))
            self.limit.fill_(CLIP)
        for camera, part in zip(self._cameras, self.pictures.parts, strict=True):
            stack = np.resize(mean_pictures[part.columns], len(camera.mean))
            camera.fit(stack, stack, prefer_bounds=False)

    def forward(self, vectors: Tensor, pictures: Tensor) -> Tensor:
        features = []
        if self.vectors.size:
            standard = (self.features(vectors) - self.mean) * self.scale
            if self.training and self.jitter:
                standard = standard + self.jitter * torch.randn_like(standard)
            features.append(standard.clamp(-self.limit, self.limit))
        for camera, part in zip(self._cameras, self.pictures.parts, strict=True):
            features.append(camera(pictures[:, :, part.columns].flatten(1)))
        return torch.cat(features, dim=1)

    @property
    def _cameras(self) -> Sequence[Any]:
        return list(self.cameras)

    def _tree(self, rows: Tensor) -> Tree:
        """As the env's observations, with None for each picture."""
        views = {p.path: rows[:, p.columns].reshape(-1, *p.shape) for p in self.vectors.parts}
        return build_tree(self.space, views.get)

    def _checked(self, reference: str) -> Any:
        function = load_reference(reference)
        try:
            result = function(self._tree(self._some_rows(2)))
        except Exception as error:
            raise InputError(
                f"The feature function {reference} raised {error!r}{user_line(error)}."
            ) from error
        if not isinstance(result, Tensor) or result.dim() != 2 or len(result) != 2:
            raise InputError(
                f"The feature function {reference} should give a tensor [batch, features]."
            )
        return function


class OwnHistoryEncoder(OwnEncoder):
    """The user's module, on each of the last observations."""

    def __init__(self, space: Space, settings: Mapping[str, Any]) -> None:
        super().__init__(space, settings["encoder"])
        self.vectors, self.pictures = Packer(space, "vectors"), Packer(space, "pictures")
        self.size *= settings["history"]

    def fit_history(self, vectors: Tensor, targets: np.ndarray, mean_pictures: np.ndarray) -> None:
        """It scales its inputs itself."""

    def forward(self, rows: Tensor, pictures: Tensor | None = None) -> Tensor:
        if pictures is None:  # whole rows, as when it is first tried
            return super().forward(rows)
        sources = ((self.vectors, rows), (self.pictures, pictures))
        parts = {p.path: x[:, :, p.columns].float() for own, x in sources for p in own.parts}
        whole = torch.cat([parts[part.path] for part in self.packer.parts], dim=2)
        return super().forward(whole.flatten(0, 1)).reshape(-1, self.size)


def _stacked(part: PackedPart, steps: int) -> PackedPart:
    """One camera's pictures of several steps, as one stack of frames."""
    shape, size = part.shape, steps * part.size
    shape = (steps * shape[0], *shape[1:]) if len(shape) == 4 else (steps, *shape)
    return replace(part, shape=shape, columns=slice(0, size))
