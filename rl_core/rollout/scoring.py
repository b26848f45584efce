"""Score a policy by the evaluation's protocol."""

from typing import Any

import numpy as np
from gymnasium import Space

from ..base.errors import InputError
from ..base.monitor import Monitor
from ..base.policy import Policy
from ..base.spaces import bounds, is_masked, leaves, shape_of
from ..base.statistics import mean_interval
from ..envs.independence import check_independence
from ..envs.making import env_details
from ..envs.pool import EnvPool
from .evaluation_config import EvaluationConfig
from .rollouts import evaluate
from .score_document import ScoreDocument


def check_spaces(policy: Policy, pool: EnvPool) -> None:
    """Observations need the same structure, and actions the same bounds as well."""

    def layout(observations: Space, actions: Space) -> Any:
        shapes = [(path, shape_of(leaf)) for path, leaf in leaves(observations)]
        limits = [
            (path, [bound.astype(np.float32).tolist() for bound in bounds(leaf)])
            for path, leaf in leaves(actions)
        ]
        return shapes, limits

    masked = is_masked(policy.observation_space)
    shown = pool.observation_space if masked else pool.own_space
    if layout(policy.observation_space, policy.action_space) != layout(shown, pool.action_space):
        hint = " It needs env.action_mask = true." * (masked and not pool.config.action_mask)
        raise InputError(
            f"The policy does not fit '{pool.config.id}'. It maps {policy.observation_space} to "
            f"{policy.action_space}; the env has {shown} and {pool.action_space}.{hint}"
        )


def score(
    pool: EnvPool, policy: Policy, config: EvaluationConfig, monitor: Monitor
) -> ScoreDocument:
    check_spaces(policy, pool)
    check_independence(pool.config)
    outcomes = evaluate(
        pool,
        policy,
        range(config.seed, config.seed + config.episodes),
        config.num_envs,
        lambda done: monitor.progress(done, config.episodes),
        config.score,
    )
    score_interval = mean_interval(outcomes.scores)
    interval = mean_interval(outcomes.returns)
    document: ScoreDocument = {
        "mean_return": float(np.mean(outcomes.returns)),
        "interval": interval and list(interval),
        "returns": outcomes.returns,
        "score_name": config.score,
        "mean_score": float(np.mean(outcomes.scores)),
        "score_interval": score_interval and list(score_interval),
        "scores": outcomes.scores,
        "success_rate": outcomes.success_rate,
        "mean_length": float(np.mean(outcomes.lengths)),
        "episodes": config.episodes,
    }
    if details := env_details(pool.env):
        document["env_details"] = details
    if (asked := getattr(policy, "target_return", None)) is not None:
        document["target_return"] = float(asked)
    if getattr(policy, "asks_for_the_best", False):
        document["asks_for_the_best"] = True
    return document
