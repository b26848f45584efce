"""A policy's scales of observations and actions, fitted on the training steps."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..base.errors import InputError
from ..base.packing import Packer
from ..base.scales import check_precision, clip_outliers, is_constant, mean_and_scale
from ..base.spaces import leaf_at
from ..base.student_config import Window
from ..nets.chunks import ChunkPolicy
from ..nets.encoders import OwnEncoder
from ..nets.features import FeatureEncoder
from ..nets.images import load_backbones
from ..nets.moments import Moments
from ..nets.network_policy import NetworkPolicy
from .sampling import spread
from .steps import Steps

if TYPE_CHECKING:
    from .training_data import TrainingData

MAX_FITTED_VALUES = 2**26  # observed numbers that a normaliser is fitted on
MAX_FITTED_VECTORS = 2**22  # of those, the numbers that are no pixels: all are held at once
MAX_FITTED_WINDOWS = 20_000


def fit_policy(policy: NetworkPolicy, data: "TrainingData", normalize: bool) -> None:
    actions = data.columns["actions"]
    if isinstance(policy, ChunkPolicy):
        fit_anchors(policy, data)
        actions = _centred_angles(actions, policy)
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
        require_radians(encoder, data)
        if normalize and data.vector_packer.size:
            steps = data.sample(MAX_FITTED_WINDOWS)
            encoder.set_scales(
                *mean_and_scale(features(encoder, data, steps), targets(data, steps))
            )
        if normalize:
            images = image_moments(data)
            encoder.fit_images(images.mean, images.std)
    elif normalize and not isinstance(encoder, OwnEncoder):
        encoder.fit(data.observation_moments)


# Observations.


def fitted_steps(data: Steps) -> np.ndarray:
    return data.sample(max(1000, MAX_FITTED_VECTORS // max(1, data.vector_packer.size)))


@torch.no_grad()
def features(encoder: FeatureEncoder, data: Steps, steps: np.ndarray) -> np.ndarray:
    history, _ = data.window(steps, Window(before=encoder.history - 1))
    return encoder.features(encoder.mean.new_tensor(data.vectors(history))).cpu().numpy()


def targets(data: Steps, steps: np.ndarray) -> np.ndarray:  # [N] -> [N, T]
    """What an observed column may help to predict: the action, the reward, or their product."""
    actions = data.columns["actions"][steps].reshape(len(steps), -1)
    if data.rewards is None:
        return actions
    rewards = data.rewards[steps, None]
    return np.hstack([actions, rewards, (actions - actions.mean(0)) * (rewards - rewards.mean())])


def require_precision(data: Steps) -> None:
    """Of the table's own numbers, as all that a student reads is float32 already."""
    table, steps = data.table, spread(fitted_steps(data), 5000)
    actions = Packer(table.action_space)
    for name, packer, tree, rows, related in (
        ("observations", data.vector_packer, table.observations, data.rows(steps), targets),
        ("actions", actions, table.actions, steps, Steps.vectors),
    ):
        for part in packer.parts:
            values = np.asarray(leaf_at(tree, part.path)[rows]).reshape(len(rows), -1)
            place = name + "".join(f"[{key!r}]" for key in part.path)
            names = [f"Column {column} of {place}" for column in range(part.size)]
            check_precision(values, names, related(data, steps))


def require_radians(encoder: FeatureEncoder, data: Steps) -> None:
    if encoder.angles:
        pairs, _ = data.window(fitted_steps(data), Window(after=1))
        now, then = (clip_outliers(data.vectors(steps)[:, encoder.angles]) for steps in pairs.T)
        if (jump := np.abs(then - now).max()) > 10 * math.tau:
            raise InputError(
                f"angles must be in radians, but one of them changes by {jump:.4g} in one step. "
                "Convert it, or give its sine and cosine through feature_function."
            )


def image_moments(data: Steps) -> Moments:
    size, moments = max(1, data.image_packer.size), Moments()
    steps = data.sample(max(1000, MAX_FITTED_VALUES // size))
    for piece in np.array_split(steps, min(len(steps), 1 + len(steps) * size // 2**22)):
        moments.add(data.images(piece))
    return moments


def observation_moments(data: Steps) -> Moments:
    """Of packed rows: the plain moments of pixels, and the robust ones of other columns."""
    parts, steps = data.packer.parts, fitted_steps(data)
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


def fit_anchors(policy: ChunkPolicy, data: Steps) -> None:
    """Leaves out outliers of the numbers that `relative_to` names, and finds which are angles."""
    if not policy.anchor:
        return
    everywhere = np.arange(len(data.episode_of))
    pieces = np.array_split(everywhere, 1 + len(everywhere) * policy.vectors.size // 2**22)
    anchors = np.concatenate([data.vectors(piece)[:, policy.anchor] for piece in pieces])
    outliers = np.flatnonzero((anchors != clip_outliers(anchors)).any(1))
    data.leave_out(outliers, "the numbers that relative_to names hold an outlier")
    policy.fit_angles(*(np.delete(x, outliers, 0) for x in (data.columns["actions"], anchors)))


def chunk_offsets(policy: ChunkPolicy, data: Steps) -> Tensor:  # [N, horizon, action_size]
    steps = data.sample(MAX_FITTED_WINDOWS)
    chunks, _ = data.window(steps, Window(after=policy.horizon - 1))
    actions, vectors = data.columns["actions"][chunks], data.vectors(steps[:, None])
    return policy.offsets(torch.from_numpy(actions), torch.from_numpy(vectors))


def _centred_angles(actions: np.ndarray, policy: ChunkPolicy) -> np.ndarray:
    """Within half a turn of their circular mean, so that ±π spreads them no more than 0 does."""
    actions = actions.copy()
    for column in policy.wrapped_actions:
        mean = np.angle(np.exp(1j * actions[:, column]).mean())
        actions[:, column] -= math.tau * np.round((actions[:, column] - mean) / math.tau)
    return actions


def _fit_action_scale(policy: NetworkPolicy, data: Steps, actions: np.ndarray) -> None:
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
        steps = fitted_steps(data)
        locked = codec.continuous & (high > low) & is_constant(actions[steps], data.vectors(steps))
        scale, fitted = np.where(locked, 100 * std, scale), fitted | locked
    policy.action_centre.copy_(torch.from_numpy(np.where(fitted, centre, codec.centre)))
    policy.action_scale.copy_(torch.from_numpy(np.where(fitted, scale, codec.scale)))
