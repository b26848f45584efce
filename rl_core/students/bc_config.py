"""Behaviour cloning's settings."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field

from ..base.config import Count, Fraction
from ..base.errors import InputError
from ..base.student_config import Window
from .chunk_config import ChunkConfig
from .supervised_config import MLPConfig

if TYPE_CHECKING:
    from gymnasium import Space

    from ..base.schema import Schema


class BCConfig(MLPConfig, ChunkConfig):
    starts_from: ClassVar[tuple[str, ...]] = ("chunked-mlp", "feed-forward")

    algo: str = "bc"
    updates: Count | None = None  # pyright: ignore[reportIncompatibleVariableOverride]
    """The budget, in gradient steps. Default: 10,000 for each number of a continuous action, up to
    30,000. It is 10,000 for other actions, and with images, `horizon`, `recurrent` or an `init`."""
    top_fraction: Annotated[Fraction, Field(gt=0)] = 1.0
    """Clone only this share of the episodes, those with the highest returns."""

    def for_schema(self, schema: "Schema", reordered: bool = False) -> Self:
        """Small errors in continuous actions add up over an episode, so those need a closer fit."""
        numbers = sum(math.prod(p.shape) for p in schema.actions if p.kind != "category")
        if schema.has_images or self.horizon > 1 or self.recurrent or self.init:
            numbers = 1
        updates = self.updates or 10_000 * min(max(numbers, 1), 3)
        return super().for_schema(schema, reordered).with_values(updates=updates)

    def column_windows(self, observation_space: "Space") -> Mapping[str, Window]:
        """Empty for single-step BC on a flat observation."""
        from ..base.spaces import is_image, leaves  # Gymnasium is slow to import

        mixed = len({is_image(leaf) for _, leaf in leaves(observation_space)}) > 1
        featured = self.relative_to or self.angles or self.feature_function or self.jitter
        plain = self.history == self.horizon == 1 and not (featured or mixed or self.recurrent)
        if self._init_kind:
            plain = self._init_kind != "chunked-mlp"
        return {} if plain else super().column_windows(observation_space)

    def require_columns(self, columns: Collection[str], endings: Any, owner: str) -> None:
        super().require_columns(columns, endings, owner)
        if self.top_fraction < 1 and "rewards" not in columns:
            raise InputError(f"top_fraction needs rewards, which {owner} does not record.")

    def choose_episodes(
        self, lengths: Sequence[int], returns: Sequence[float] | None
    ) -> Sequence[int]:
        episodes = range(len(lengths))
        if self.top_fraction == 1 or returns is None:
            return episodes
        best = sorted(episodes, key=lambda episode: -returns[episode])
        return sorted(best[: max(1, round(self.top_fraction * len(episodes)))])
