"""Angles in the demos: which numbers wrap round at 2π, and within which turn the actions stay."""

from math import pi, tau
from typing import TYPE_CHECKING, Any

import numpy as np

from ..base.errors import InputError
from ..base.monitor import warn
from ..base.packing import key_of
from ..base.scales import clip_outliers
from ..base.student_config import Window
from ..nets.chunks import ChunkPolicy

if TYPE_CHECKING:
    from .training_data import TrainingData


def require_radians(data: "TrainingData", columns: list[int]) -> None:
    if columns:
        pairs, _ = data.window(data.normalizer_steps(), Window(after=1))
        now, then = (clip_outliers(data.vectors(steps)[:, columns]) for steps in pairs.T)
        if (jump := np.abs(then - now).max()) > 10 * tau:
            raise InputError(
                f"angles must be in radians, but one of them changes by {jump:.4g} in one step. "
                "Convert it, or give its sine and cosine through feature_function."
            )


def with_found_angles(settings: dict[str, Any], data: "TrainingData") -> dict[str, Any]:
    """Where an action wraps round, each observed number that does so too joins the `angles`."""
    if not settings["relative_to"] or settings.get("encoder"):
        return settings
    packer, steps = data.vector_packer, data.normalizer_steps()
    anchors = packer.columns_of(settings["relative_to"])
    actions, vectors = data.columns["actions"][steps].reshape(len(steps), -1), data.vectors(steps)
    inliers = clip_outliers(vectors)
    low, high, clean = inliers.min(0), inliers.max(0), (vectors == inliers).all(1)
    # These reach both ends of ±π, or of 0 to 2π.
    wraps = (np.abs(low + pi) < 0.1) & (np.abs(high - pi) < 0.1)
    wraps |= (np.abs(low) < 0.1) & (np.abs(high - tau) < 0.1)
    named = {column for name in settings["angles"] for column in packer.columns_of(name)}
    found = [
        f"{key_of(part.path)}[{index}]"
        for part in packer.parts
        for index, column in enumerate(range(packer.size)[part.columns])
        if wraps[column] and column not in named
    ]
    if not found or not any(
        wraps[anchor] and (anchor in named or _seen_to_wrap(action[clean], vectors[clean, anchor]))
        for action, anchor in zip(actions.T, anchors, strict=False)
    ):
        return settings
    warn(f"Added to `angles` what is observed to wrap round at 2π: {', '.join(found)}.")
    return settings | {"angles": (*settings["angles"], *found)}


def fit_anchors(policy: ChunkPolicy, data: "TrainingData") -> None:
    """Leaves out outliers of the numbers that `relative_to` names, and finds which are angles."""
    if not policy.anchor:
        return
    everywhere = np.arange(len(data.episode_of))
    pieces = np.array_split(everywhere, 1 + len(everywhere) * policy.vectors.size // 2**22)
    anchors = np.concatenate([data.vectors(piece)[:, policy.anchor] for piece in pieces])
    outliers = (anchors != clip_outliers(anchors)).any(1)
    data.leave_out(np.flatnonzero(outliers), "the numbers that relative_to names hold an outlier")
    actions, anchors = data.columns["actions"][~outliers], anchors[~outliers]

    # Angles are kept within the turn that the demos' actions keep to, if there is one.
    wrapped, reach = dict(policy.wrapped_actions), pi + 1e-3
    for column, anchor in enumerate(policy.anchor):
        low, high = float(actions[:, column].min()), float(actions[:, column].max())
        candidates = (wrapped.get(column) or 0, 0, pi, (low + high) / 2)  # an init's first
        centres = [c for c in candidates if c - reach <= low <= high <= c + reach]
        wraps = centres or np.ptp(anchors[:, column]) <= 2 * reach  # or both count turns
        declared = column in wrapped or anchor in getattr(policy.encoder, "angles", ())
        if wraps and (declared or _seen_to_wrap(actions[:, column], anchors[:, column])):
            if not declared:
                warn(f"Action {column} is taken as an angle, as it wraps round at 2π.")
            wrapped[column] = centres[0] if centres else None
    policy.wrap_actions(wrapped)


def centred_angles(actions: np.ndarray, policy: ChunkPolicy) -> np.ndarray:
    """Within half a turn of their circular mean, so that ±π spreads them no more than 0 does."""
    actions = actions.copy()
    for column in policy.wrapped_actions:
        mean = np.angle(np.exp(1j * actions[:, column]).mean())
        actions[:, column] -= tau * np.round((actions[:, column] - mean) / tau)
    return actions


def _seen_to_wrap(actions: np.ndarray, anchors: np.ndarray) -> bool:  # [N], [N]
    """Whether each offset is near 0 or a whole turn, and both occur."""
    turns = np.abs(actions - anchors) / tau
    return set(turns.round()) == {0, 1} and bool(np.abs(turns - turns.round()).max() < 0.2)
