"""Further features of observations, and the choice of the encoder that every policy gets."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from ..base.language import language_of
from ..base.packing import PackedPart, Packer, image_size_in, packer_for
from ..base.shrinking import shrunk_space
from ..base.spaces import bounds
from ..usercode.references import load_reference
from .encoders import (
    Encoder,
    OneHotEncoder,
    OwnEncoder,
    SplitRows,
    Standardiser,
    count_features,
    is_categorical,
)
from .grid import GridEncoder
from .images import ImageEncoder
from .moments import Moments
from .text import TextEncoder


def make_encoder(
    space: Space, settings: Mapping[str, Any], history: int = 1, image_history: int = 1
) -> "Encoder | FeatureEncoder | OwnEncoder":
    """Each takes packed rows [B, row size], and gives features [B, size].

    Those that can see a history also take its vectors [B, history, size] and images apart.
    """
    depth_images = settings.get("depth_images", ())
    if image_size_in(settings):
        space = shrunk_space(space, {p.path: p.shape for p in packer_for(space, settings).parts})
    if settings.get("encoder"):
        return OwnEncoder(SplitRows(space, depth_images), settings["encoder"], history)
    images = {"channels": settings.get("channels", (32, 64, 64)), **settings.get("pictures", {})}
    images.pop("image_size", None)
    if settings.get("goal_difference") or settings.keys() >= {"angles", "feature_function"}:
        rows = SplitRows(space, depth_images)
        return FeatureEncoder(rows, settings, history, image_history, images)
    return Encoder(space, depth_images=depth_images, **images)


def text_columns(encoder: Any) -> range:
    """Of its features: those of the instruction."""
    return range(encoder.size - encoder.text_size, encoder.size)


class FeatureEncoder(Standardiser):
    """Sees angles' sines and cosines, goals' differences, a feature function, grids and history."""

    plain_columns: Tensor
    angle_columns: Tensor

    def __init__(
        self,
        rows: SplitRows,
        settings: Mapping[str, Any],
        history: int,
        image_history: int,
        image_settings: Mapping[str, Any],
    ) -> None:
        super().__init__()
        self.rows, self.history, vectors = rows, history, rows.vectors
        self.differences, self.jitter = settings.get("differences"), settings.get("jitter", 0)
        self.angles = [i for name in settings.get("angles", ()) for i in vectors.columns_of(name)]
        cell_features = settings.get("cell_features", 0)
        categories = list(filter(is_categorical, vectors.parts))
        grids = [part for part in categories if cell_features and len(part.shape) >= 3]
        self.one_hots = nn.ModuleList(OneHotEncoder(p) for p in categories if p not in grids)
        plain = [column for column in numeric_columns(vectors) if column not in self.angles]
        # As tensors: a list would be sent from the host at each use, which no CUDA graph can hold.
        for name, columns in (("plain_columns", plain), ("angle_columns", self.angles)):
            self.register_buffer(name, torch.tensor(columns, dtype=torch.long), persistent=False)
        goals = ("desired_goal", "achieved_goal") if settings.get("goal_difference") else ()
        self.goals = [next(p.columns for p in vectors.parts if p.path == (key,)) for key in goals]
        function = settings.get("feature_function")
        self.function = self._checked(function) if function else None
        self.image_encoders = [
            ImageEncoder(_stacked(part, image_history), **image_settings)
            for part in rows.images.parts
        ]
        self.cameras = nn.ModuleList(self.image_encoders)
        count = self.features(self._some_rows(history)[None]).shape[1]
        self.text = TextEncoder(language_of(rows.whole.space))
        self.text_size = self.text.size
        self.grid_encoders = [GridEncoder(part, cell_features, self.text_size) for part in grids]
        self.grids = nn.ModuleList(self.grid_encoders)
        self.size = count + sum(camera.size for camera in self.image_encoders) + self.text_size
        self.size += history * sum(grid.size for grid in self.grid_encoders)
        self.register_scales(count)

    def features(self, vectors: Tensor) -> Tensor:  # [B, history, size] -> [B, features]
        rows = vectors.flatten(0, 1)
        parts = [rows[:, self.plain_columns], *(one_hot(rows) for one_hot in self.one_hots)]
        if self.angles:
            angles = rows[:, self.angle_columns]
            parts += [angles.sin(), angles.cos()]
        if self.goals:
            desired, achieved = (rows[:, columns] for columns in self.goals)
            parts += [desired - achieved, (desired - achieved).abs()]
        if self.function:
            parts.append(self.function(self.rows.vectors.unpack(rows)).float())
        steps = torch.cat(parts, dim=1).unflatten(0, vectors.shape[:2])
        if self.differences:
            steps = torch.cat([steps[:, :-1] - steps[:, -1:], steps[:, -1:]], dim=1)
        return steps.flatten(1)

    def fit_images(self, moments: Moments) -> None:  # of one step's
        mean, std = moments.mean, moments.std
        for camera, part in zip(self.image_encoders, self.rows.images.parts, strict=True):
            size = len(camera.mean)
            camera.fit(np.resize(mean[part.columns], size), np.resize(std[part.columns], size))

    def forward(self, vectors: Tensor, images: Tensor | None = None) -> Tensor:
        if images is None:
            vectors, images = self.rows.split(vectors[:, None])
        features = [self.standardise(self.features(vectors))] if self.rows.vectors.size else []
        for camera, part in zip(self.image_encoders, self.rows.images.parts, strict=True):
            features.append(camera(images[:, :, part.columns].flatten(1)))
        text = self.text(vectors[:, -1])
        features += [grid(vectors, text) for grid in self.grid_encoders]
        return torch.cat([*features, text] if self.text_size else features, dim=1)

    def _some_rows(self, count: int) -> Tensor:
        """Vectors that the space holds, to learn sizes from."""
        zeros = [np.clip(0, *bounds(part.space)).ravel() for part in self.rows.vectors.parts]
        return torch.tensor(np.concatenate([[], *zeros]), dtype=torch.float32).repeat(count, 1)

    def _checked(self, reference: str) -> Any:
        function = load_reference(reference)
        observations = self.rows.vectors.unpack(self._some_rows(2))
        count_features(lambda: function(observations), f"The feature function {reference}")
        return function


def numeric_columns(vectors: Packer) -> list[int]:
    """Those that hold no category."""
    parts = (part for part in vectors.parts if not is_categorical(part))
    return [column for part in parts for column in range(part.columns.start, part.columns.stop)]


def _stacked(part: PackedPart, steps: int) -> PackedPart:
    """One camera's images of several steps, as one stack of frames."""
    shape, size = part.shape, steps * part.size
    shape = (steps * shape[0], *shape[1:]) if len(shape) == 4 else (steps, *shape)
    return replace(part, shape=shape, columns=slice(0, size))
