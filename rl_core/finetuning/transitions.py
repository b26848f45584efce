"""An episode as the rows of a replay. A row's action is the chunk that starts at its step."""

from typing import NamedTuple

import numpy as np
import torch

from .residual import Residual, ResidualChunkPolicy


class Trajectory(NamedTuple):
    """T steps, in the policy's layout."""

    observations: np.ndarray  # [T + 1, row size] packed
    actions: np.ndarray  # [T, ...] flat
    rewards: np.ndarray  # [T]
    terminated: bool

    def rewarded_for(self, successes: np.ndarray, gamma: float) -> "Trajectory":  # [T] bool
        """With values in [0, 1], whether or not a success ends the episode.

        A successful step pays 1 - gamma. If it is the last, it also pays for all later ones.
        """
        rewards = np.append((1 - gamma) * successes[:-1], successes[-1])
        return self._replace(rewards=rewards, terminated=self.terminated or bool(successes[-1]))


def n_step_targets(
    rewards: np.ndarray, terminated: bool, gamma: float, n: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:  # [T] -> each [T]
    """The discounted sum of up to n rewards, the step after them, and its value's discount."""
    steps = np.arange(len(rewards))
    later = np.minimum(steps + n, len(rewards))
    sums = np.correlate(np.pad(rewards, (0, n - 1)), gamma ** np.arange(n))
    discounts = gamma ** (later - steps) * ~(terminated & (later == len(rewards)))
    return sums.astype(np.float32), later, discounts.astype(np.float32)


@torch.no_grad()
def transitions(
    policy: Residual, episode: Trajectory, gamma: float, n_step: int
) -> dict[str, np.ndarray]:
    """The base is frozen, so its features and proposals are computed only here."""
    codec, actor, device = policy.action_codec, policy.actor, policy.action_scale.device
    rows, length = torch.from_numpy(episode.observations).to(device), len(episode.actions)
    features, proposals = policy.proposals(rows)

    chunks = np.arange(length)[:, None] + np.arange(actor.steps)  # [T, steps]
    flat = torch.from_numpy(episode.actions[np.minimum(chunks, length - 1)]).to(device)
    if isinstance(policy, ResidualChunkPolicy) and policy.anchor:
        actions = policy.offsets(flat, policy.rows.split(rows[:-1, None])[0])
    else:
        actions = codec.features(policy.from_env(flat))
    taken = torch.from_numpy(chunks < length).to(device)[..., None]
    actions = actions.where(taken, codec.features(codec.best(actor.bounded(proposals[:-1]))))

    ending = episode.rewards, episode.terminated, gamma
    rewards, later, discounts = n_step_targets(*ending, n_step * actor.steps)
    returns, _, return_discounts = n_step_targets(*ending, length)
    features, proposals = features.cpu().numpy(), proposals.cpu().numpy()
    return {
        "features": features[:-1],  # [T, features]
        "proposals": proposals[:-1],  # [T, steps, size]
        "actions": actions.cpu().numpy(),  # [T, steps, size], with discrete ones one-hot
        "rewards": rewards,
        "next_features": features[later],
        "next_proposals": proposals[later],
        "discounts": discounts,
        "returns": returns,  # to the episode's end
        "return_discounts": return_discounts,
    }
