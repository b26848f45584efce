"""A policy's scales of observations and actions, fitted on the training steps."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from ..base.scales import check_precision, is_constant, mean_and_scale
from ..base.spaces import is_image, leaf_at, leaves
from ..nets.moments import Moments
from ..nets.network_policy import NetworkPolicy

if TYPE_CHECKING:
    from .training_data import TrainingData

MAX_FITTED_VALUES = 2**26  # observed numbers that a normaliser is fitted on
MAX_FITTED_VECTORS = 2**22  # of those, the numbers that are no pixels: all are held at once


def spread(steps: np.ndarray, most: int) -> np.ndarray:
    """At most so many of the steps, evenly spaced."""
    return steps if len(steps) <= most else steps[np.linspace(0, len(steps) - 1, most).astype(int)]


def fitted_steps(data: "TrainingData") -> np.ndarray:
    most = MAX_FITTED_VECTORS // max(1, data.vector_packer.size)
    return spread(data.training_steps, max(1000, most))


def targets(data: "TrainingData", steps: np.ndarray) -> np.ndarray:  # [N] -> [N, T]
    """What an observed column may help to predict: the action, the reward, or which action pays."""
    actions = data.columns["actions"][steps].reshape(len(steps), -1)
    if data.rewards is None:
        return actions
    rewards = data.rewards[steps, None]
    return np.hstack([actions, rewards, (actions - actions.mean(0)) * (rewards - rewards.mean())])


def require_precision(data: "TrainingData") -> None:
    """Of the table's own numbers, as all that a student reads is float32 already."""
    table, steps = data.table, spread(fitted_steps(data), 5000)
    for name, tree, rows, space, related in (
        ("observations", table.observations, data.rows(steps), table.observation_space, targets),
        ("actions", table.actions, steps, table.action_space, type(data).vectors),
    ):
        for path, leaf in leaves(space):
            if not is_image(leaf):
                values = np.asarray(leaf_at(tree, path)[rows]).reshape(len(rows), -1)
                part = name + "".join(f"[{key!r}]" for key in path)
                names = [f"Column {column} of {part}" for column in range(values.shape[1])]
                check_precision(values, names, related(data, steps))


def image_moments(data: "TrainingData") -> Moments:
    size, moments = max(1, data.image_packer.size), Moments()
    steps = spread(data.training_steps, max(1000, MAX_FITTED_VALUES // size))
    for piece in np.array_split(steps, min(len(steps), 1 + len(steps) * size // 2**22)):
        moments.add(data.pictures(piece))
    return moments


def observation_moments(data: "TrainingData") -> Moments:
    """Of packed rows: the plain moments of pixels, and the robust ones of other columns."""
    parts, steps = data.packers["observations"].parts, fitted_steps(data)
    pixels = np.repeat([is_image(p.space) for p in parts], [p.size for p in parts]).astype(bool)
    moments = Moments()
    moments.count = len(data.training_steps)
    moments.mean, moments.variance = np.zeros((2, len(pixels)))
    mean, scale = mean_and_scale(data.vectors(steps), targets(data, steps))
    moments.mean[~pixels], moments.variance[~pixels] = mean, scale**2
    if pixels.any():
        pictures = image_moments(data)
        moments.mean[pixels], moments.variance[pixels] = pictures.mean, pictures.variance
    return moments


def fit_action_scale(policy: NetworkPolicy, data: "TrainingData", actions: np.ndarray) -> None:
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
