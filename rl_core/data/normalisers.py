"""A policy's scales of observations and actions, fitted on the training steps."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..base.scales import check_precision, is_constant, mean_and_scale
from ..base.schema import Part
from ..base.spaces import leaf_at
from ..base.student_config import Window
from ..nets.chunks import ChunkPolicy
from ..nets.encoders import OwnEncoder
from ..nets.features import FeatureEncoder
from ..nets.images import load_backbones
from ..nets.moments import Moments
from ..nets.network_policy import NetworkPolicy
from .angles import centred_angles, fit_anchors, require_radians
from .sampling import spread

if TYPE_CHECKING:
    from .training_data import TrainingData

MAX_FITTED_VALUES = 2**26  # observed numbers that a normaliser is fitted on
MAX_FITTED_WINDOWS = 20_000


def fit_policy(policy: NetworkPolicy, data: "TrainingData", normalize: bool) -> None:
    actions = data.columns["actions"]
    if isinstance(policy, ChunkPolicy):
        fit_anchors(policy, data)
        actions = centred_angles(actions, policy)
    _fit_action_scale(policy, data, actions)
    if isinstance(policy, ChunkPolicy) and not policy.action_codec.logits:
        # For each step of a chunk apart, as later ones lie further from the anchor.
        offsets = chunk_offsets(policy, data)
        policy.chunk_mean.copy_(offsets.mean(0))
        policy.chunk_scale.copy_(offsets.std(0, correction=0).clamp(min=1e-6))
    fit_encoder(policy.encoder, data, normalize)
    load_backbones(policy)


def fit_encoder(encoder: Any, data: "TrainingData", normalize: bool) -> None:
    if isinstance(encoder, FeatureEncoder):
        require_radians(data, encoder.angles)
        if normalize and data.vector_packer.size:
            steps = data.normalizer_steps(MAX_FITTED_WINDOWS)
            mean, scale = mean_and_scale(features(encoder, data, steps), targets(data, steps))
            encoder.set_scales(mean, scale)
        if normalize:
            encoder.fit_images(image_moments(data))
    elif normalize and not isinstance(encoder, OwnEncoder):
        encoder.fit(data.observation_moments)


# Observations.


@torch.no_grad()
def features(encoder: FeatureEncoder, data: "TrainingData", steps: np.ndarray) -> np.ndarray:
    history, _ = data.window(steps, Window(before=encoder.history - 1))
    return encoder.features(encoder.mean.new_tensor(data.vectors(history))).cpu().numpy()


def targets(data: "TrainingData", steps: np.ndarray) -> np.ndarray:  # [N] -> [N, T]
    """What an observed column may help to predict: the action, the reward, or their product."""
    actions = data.columns["actions"][steps].reshape(len(steps), -1)
    if data.table.rewards is None:
        return actions
    rewards = data.table.rewards[steps, None]
    return np.hstack([actions, rewards, (actions - actions.mean(0)) * (rewards - rewards.mean())])


def require_precision(data: "TrainingData") -> None:
    """Of the table's own numbers, as all that a student reads is float32 already."""
    table, steps = data.table, spread(data.normalizer_steps(), 5000)
    for parts, tree, rows, related in (
        (vector_parts(data), table.observations, data.rows(steps), targets(data, steps)),
        (data.schema.actions, table.actions, steps, data.vectors(steps)),
    ):
        for part in parts:
            values = leaf_at(tree, part.path)[rows].reshape(len(rows), -1)
            check_precision(values, element_names([part]), related)


def vector_parts(data: "TrainingData") -> list[Part]:
    paths = {part.path for part in data.vector_packer.parts}
    return [part for part in data.schema.observations if part.path in paths]


def element_names(parts: Iterable[Part]) -> list[str]:
    return [
        f"'{part.names[i]}'" if part.names else f"{part.name}[{i}]"
        for part in parts
        for i in range(math.prod(part.shape))
    ]


def image_moments(data: "TrainingData") -> Moments:
    size, moments = max(1, data.image_packer.size), Moments()
    steps = data.normalizer_steps(max(1000, MAX_FITTED_VALUES // size))
    for piece in np.array_split(steps, min(len(steps), 1 + len(steps) * size // 2**22)):
        moments.add(data.images(piece))
    return moments


def observation_moments(data: "TrainingData") -> Moments:
    """Of packed rows: the plain moments of pixels, and the robust ones of other columns."""
    parts, steps = data.packer.parts, data.normalizer_steps()
    pixels = np.repeat([p.is_image for p in parts], [p.size for p in parts]).astype(bool)
    moments = Moments()
    moments.count = len(data.training_steps)
    moments.mean, moments.variance = np.zeros((2, len(pixels)))
    mean, scale = mean_and_scale(data.vectors(steps), targets(data, steps))
    moments.mean[~pixels], moments.variance[~pixels] = mean, scale**2
    if pixels.any():
        images = image_moments(data)
        moments.mean[pixels], moments.variance[pixels] = images.mean, images.variance
    return moments


# Actions.


def chunk_offsets(policy: ChunkPolicy, data: "TrainingData") -> Tensor:  # [N, horizon, action_size]
    steps = data.normalizer_steps(MAX_FITTED_WINDOWS)
    chunks, _ = data.window(steps, Window(after=policy.horizon - 1))
    actions, vectors = data.columns["actions"][chunks], data.vectors(steps[:, None])
    return policy.offsets(torch.from_numpy(actions), torch.from_numpy(vectors))


def _fit_action_scale(policy: NetworkPolicy, data: "TrainingData", actions: np.ndarray) -> None:
    """By the demos' `actions`, where there are no bounds, or the actions use little of them."""
    codec, actions = data.action_codec, actions.reshape(len(actions), -1)
    trained = actions[data.training_steps].astype(np.float64)
    low, high, mean, std = trained.min(0), trained.max(0), trained.mean(0), trained.std(0)
    half_range = np.where(high > low, (high - low) / 2, np.minimum(codec.scale, 1))
    centre = np.where(codec.bounded, (high + low) / 2, mean)
    scale = np.where(codec.bounded, half_range, np.where(high > low, std, 1e-6))
    narrow = high - low < codec.scale  # under half of their range
    fitted = codec.continuous & (narrow | ~codec.bounded)
    if data.config.imitates:  # to a student that learns values, even random actions matter
        # The noise of a locked joint must not weigh in the loss as another joint's motion does.
        steps = data.normalizer_steps()
        locked = codec.continuous & (high > low) & is_constant(actions[steps], data.vectors(steps))
        scale, fitted = np.where(locked, 100 * std, scale), fitted | locked
    policy.action_centre.copy_(torch.from_numpy(np.where(fitted, centre, codec.centre)))
    policy.action_scale.copy_(torch.from_numpy(np.where(fitted, scale, codec.scale)))
