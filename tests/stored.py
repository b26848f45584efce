"""What a stored policy does, as numbers that a later release must repeat."""

import numpy as np
import torch
from gymnasium.spaces import flatten

from demoflow.rl_core.base.spaces import bounds, build_tree, take


def behaviour(policy):
    """Its network's outputs along one made-up episode. Actions alone would hide small changes."""
    outputs, choose = [], policy.best_actions

    def noting(values):
        outputs.append(values.flatten().tolist())
        return choose(values)

    def made_up(part, step):
        low, high = (np.clip(bound, -255, 255) for bound in bounds(part.space))
        share = (np.sin(step + np.arange(low.size)).reshape(low.shape) + 1) / 2
        scale = 0.01 if part.space.dtype == np.float32 else 1
        return ((low + share * (high - low)) * scale).astype(part.space.dtype)[None]

    policy.best_actions = noting
    with torch.no_grad():
        for step in range(4):
            parts = {part.path: made_up(part, step) for part in policy.packer.parts}
            policy.observe(policy.act(build_tree(policy.observation_space, parts.get)), [1.0])
    return outputs


def replayed(policy, episode):
    """Its actions along a stored episode, as flat rows."""
    policy.reset(seeds=[0])
    rows = []
    for step in range(min(len(episode), 8)):
        actions = policy.act(take(episode.observations, [step]))
        policy.observe(take(episode.actions, [step]), episode.rewards[[step]])
        rows.append(flatten(policy.action_space, take(actions, 0)).tolist())
    return rows
