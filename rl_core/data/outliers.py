"""Labels without their outliers. Observations need no mending, as encoders clip them."""

import numpy as np

from ..base.episode import EpisodeTable
from ..base.monitor import warn
from ..base.scales import clip_outliers, clip_reward_outliers
from ..nets.codec import ActionCodec


def clean_actions(actions: np.ndarray, codec: ActionCodec) -> tuple[np.ndarray, np.ndarray]:
    """Flat actions with each outlier interpolated, as chunks span it; and the outliers' steps."""
    flat = actions.reshape(len(actions), -1).copy()
    outliers = (flat != clip_outliers(flat)) & codec.continuous
    for column in np.flatnonzero(outliers.any(0)):
        bad, good = np.flatnonzero(outliers[:, column]), np.flatnonzero(~outliers[:, column])
        flat[bad, column] = np.interp(bad, good, flat[good, column])
    return flat.reshape(actions.shape), np.flatnonzero(outliers.any(1))


def clean_rewards(table: EpisodeTable) -> np.ndarray | None:
    if table.rewards is None:
        return None
    final = np.zeros(len(table.rewards), bool)
    final[table.step_offsets[1:] - 1] = table.endings != "truncated"
    rewards = clip_reward_outliers(table.rewards.astype(np.float64), final)
    if len(changed := np.flatnonzero(rewards != table.rewards)):
        first = changed[0]
        episode = np.searchsorted(table.step_offsets, first, side="right") - 1
        warn(
            f"Clipped {len(changed):,} of the demos' rewards as outliers. The first, at step "
            f"{first - table.step_offsets[episode]} of episode {episode}, is "
            f"{table.rewards[first]:g}, and counts as {rewards[first]:g}."
        )
    return rewards
