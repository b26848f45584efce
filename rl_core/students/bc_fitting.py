"""What `bc` and `flow-matching` do with the demos before they train."""

import math
from typing import Any

import numpy as np
import torch

from ..base.errors import InputError
from ..base.monitor import warn
from ..base.scales import clip_outliers
from ..data.normalisers import fit_action_scale, fitted_steps, image_moments, spread, targets
from ..data.pauses import find_pauses
from ..data.training_data import TrainingData
from ..nets.chunks import ChunkPolicy, seen_to_wrap
from ..nets.images import load_backbones
from .chunk_config import ChunkConfig

MAX_FITTED_SAMPLES = 20_000
MIN_LATER_PAUSE = 8  # steps


def leave_out_pauses(config: ChunkConfig, data: TrainingData) -> None:
    """Later than the start, only for chunks: a controller that holds a steady state means to."""
    # A wait that fits in the history or in the played part of a chunk can be learned as it is.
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
        f"{'.'.join(map(str, part.path))}[{index}]"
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


def fit_chunk_policy(policy: ChunkPolicy, data: TrainingData, normalize: bool) -> None:
    """As `data.fit`, for features and chunks that span several steps."""
    _require_radians(policy, data)
    if policy.anchor:
        everywhere = np.arange(len(data.episode_of))
        pieces = np.array_split(everywhere, 1 + len(everywhere) * policy.vectors.size // 2**22)
        anchors = np.concatenate([data.vectors(piece)[:, policy.anchor] for piece in pieces])
        outliers = np.flatnonzero((anchors != clip_outliers(anchors)).any(1))
        data.leave_out(outliers, "the numbers that relative_to names hold an outlier")
        policy.fit_angles(*(np.delete(x, outliers, 0) for x in (data.columns["actions"], anchors)))
    fit_action_scale(policy, data, _centred_angles(data.columns["actions"], policy))
    steps = spread(data.training_steps, MAX_FITTED_SAMPLES)
    vectors, actions = (torch.from_numpy(data.read(n, steps)) for n in ("observations", "actions"))
    if normalize:
        policy.encoder.fit_history(vectors, targets(data, steps), image_moments(data).mean)
    if not policy.action_codec.logits:
        policy.fit_chunks(actions, vectors)
    load_backbones(policy)
    policy.to(data.device)


def _centred_angles(actions: np.ndarray, policy: ChunkPolicy) -> np.ndarray:
    """Within half a turn of their circular mean, so that ±π spreads them no more than 0 does."""
    actions = actions.copy()
    for column in policy.wrapped_actions:
        mean = np.angle(np.exp(1j * actions[:, column]).mean())
        actions[:, column] -= math.tau * np.round((actions[:, column] - mean) / math.tau)
    return actions


def _require_radians(policy: ChunkPolicy, data: TrainingData) -> None:
    if columns := getattr(policy.encoder, "angles", None):
        steps = fitted_steps(data)
        following = np.minimum(steps + 1, data.table.step_offsets[data.episode_of[steps] + 1] - 1)
        now, then = (clip_outliers(data.vectors(s)[:, columns]) for s in (steps, following))
        if (jump := np.abs(then - now).max()) > 10 * math.tau:
            raise InputError(
                f"angles must be in radians, but one of them changes by {jump:.4g} in one step. "
                "Convert it, or give its sine and cosine through feature_function."
            )
