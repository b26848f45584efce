"""The features of a source that `observation_keys` chooses, with their images as bytes."""

from collections.abc import Callable
from functools import partial

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete

from ....rl_core.base.errors import InputError
from ....rl_core.base.space_guess import as_space, guess_observation_space
from ....rl_core.base.spaces import (
    MASK_KEY,
    Leaf,
    Tree,
    bounds,
    build_tree,
    is_image,
    leaves,
    map_tree,
)
from ...datasets.frames import Frames
from ...datasets.stills import resized
from ...datasets.stream import Values, blocks_of, map_rows
from .features import as_observation, by_name, choose, named
from .images import as_bytes, byte_scale, is_image_shape
from .labels import labelled, labels_of
from .source import Request, Source

Transform = Callable[[Values], Values]


class Selection:
    """Called on an episode's observations. The `first` episode's show what is to be done."""

    def __init__(self, source: Source, first: Tree, request: Request, env: Space | None) -> None:
        self._source, self._masked, self._size = source, request.masked, request.options.resize
        specs = () if source.chosen else request.options.observation_keys or ()
        stated = source.schema.observations if source.schema else ()
        self.features = by_name(choose(named(first), specs, "observation_keys"), stated)
        # Floats may be images if the env shows images, or if nothing says that they are floats.
        self._known_images = env is not None and any(is_image(leaf) for _, leaf in leaves(env))
        self._finds_images = self._known_images or (
            env is None and source.observation_space is None
        )

        labels = self._picked(labelled(first, stated))
        self._resizes = False
        self._transforms = map_tree(self._image_transforms, self._picked(first), labels)
        if self._size and not self._resizes:
            raise InputError("resize: its observations hold no image.")
        self.sample = self(first)
        self.labels = map_tree(_resized_labels, labels, self.sample)

    def __call__(self, observations: Tree) -> Tree:
        def transformed(values: Values, transforms: list[Transform]) -> Values:
            for transform in transforms:
                values = transform(values)
            return values

        return map_tree(transformed, self._picked(observations), self._transforms)

    def recorded_space(self) -> Space | None:
        """The file's own space. What is done to the features is done to their bounds too."""
        if (space := self._source.observation_space) is None or not (self.features or self._size):
            return space
        spaces = dict(leaves(space))
        limits = {path: _limits(leaf) for path, leaf in spaces.items()}

        def space_of(rows: np.ndarray) -> Space:
            unchanged = [spaces[path] for path in limits if limits[path] is rows]
            return unchanged[0] if unchanged else Box(*rows, dtype=rows.dtype)

        return as_space(self.alone(map_tree(space_of, self(build_tree(space, limits.get)))))

    def guessed_space(self) -> Space:
        def guess(values: Values, labels: np.ndarray) -> Space:
            categories = labels.flat[0].part.categories if labels.size == 1 else None
            return Discrete(len(categories)) if categories else guess_observation_space(values)

        return as_space(self.alone(map_tree(guess, self.sample, self.labels)))

    def _picked(self, observations: Tree) -> Tree:
        if not self.features:
            return observations
        parts = named(observations)
        mask = {MASK_KEY: parts[MASK_KEY]} if self._masked and MASK_KEY in parts else {}
        return mask | as_observation(self.features, parts)

    def alone(self, tree: Tree) -> Tree:
        """One chosen key gives that array alone."""
        return next(iter(tree.values())) if self.features and len(tree) == 1 else tree

    def _image_transforms(self, values: Values, labels: np.ndarray) -> list[Transform]:
        is_depth, scale = labels.flat[0].part.kind == "depth", None
        if self._finds_images and values.dtype.kind == "f" and not is_depth:
            scale = byte_scale(next(iter(blocks_of(values))), self._known_images)
        transforms: list[Transform] = []
        if scale:
            transforms.append(partial(map_rows, partial(as_bytes, scale=scale)))
        if self._size and (scale or is_depth or is_image_shape(values.shape[1:], values.dtype)):
            transforms.append(partial(_resized, size=self._size))
            self._resizes = True
        return transforms


def _resized(values: Values, size: tuple[int, int]) -> Values:
    """Encoded images stay as they are, and are resized whenever they are decoded."""
    if isinstance(values, Frames):
        return values.resized(size)
    return map_rows(partial(resized, size=size), values)


def _limits(leaf: Leaf) -> np.ndarray:  # [2, ...]
    limits = (leaf.low, leaf.high) if isinstance(leaf, Box) else bounds(leaf)
    return np.stack(limits).astype(leaf.dtype)


def _resized_labels(labels: np.ndarray, values: Values) -> np.ndarray:
    shape = values.shape[1:]
    return labels if labels.shape[1:] == shape else labels_of(labels.flat[0].part, shape)
