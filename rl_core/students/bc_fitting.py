"""What `bc` and `flow-matching` do with the demos before they train."""

import math
from typing import Any

import numpy as np

from ..base.monitor import warn
from ..base.packing import key_of
from ..base.scales import clip_outliers
from ..data.normalisers import fitted_steps
from ..data.pauses import find_pauses
from ..data.training_data import TrainingData
from ..nets.chunks import seen_to_wrap
from .chunk_config import ChunkConfig

MIN_LATER_PAUSE = 8  # steps


def leave_out_pauses(config: ChunkConfig, data: TrainingData) -> None:
    """Later than the start, only for chunks: a controller that holds a steady state means to."""
    # A wait that fits in the history or in the executed part of a chunk can be learned as it is.
    later = max(MIN_LATER_PAUSE, config.history, config.executed) if config.horizon > 1 else None
    data.leave_out(
        find_pauses(data, later), "they are pauses that no change in the observation ended"
    )


def chunking(config: ChunkConfig, data: TrainingData) -> dict[str, Any]:
    """Where an action wraps round, each observed column that does so too is among the `angles`."""
    packer, steps = data.vector_packer, fitted_steps(data)
    anchors = packer.columns_of(config.relative_to) if config.relative_to else []
    actions = data.columns["actions"][steps].reshape(len(steps), -1)
    if config.encoder or len(anchors) != actions.shape[1]:
        return config.chunking
    vectors = data.vectors(steps)
    inliers = clip_outliers(vectors)
    low, high, clean = inliers.min(0), inliers.max(0), (vectors == inliers).all(1)
    # These reach both ends of ±π, or of 0 to 2π.
    ends = [np.abs([low - start, high - start - math.tau]).max(0) < 0.1 for start in (-math.pi, 0)]
    wraps = np.any(ends, axis=0)
    named = {column for name in config.angles for column in packer.columns_of(name)}
    found = [
        f"{key_of(part.path)}[{index}]"
        for part in packer.parts
        for index, column in enumerate(range(packer.size)[part.columns])
        if wraps[column] and column not in named
    ]
    if not found or not any(
        wraps[anchor] and (anchor in named or seen_to_wrap(action[clean], vectors[clean, anchor]))
        for action, anchor in zip(actions.T, anchors, strict=True)
    ):
        return config.chunking
    warn(f"Added to `angles` what is observed to wrap round at 2π: {', '.join(found)}.")
    return config.chunking | {"angles": (*config.angles, *found)}
