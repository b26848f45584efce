"""A policy's score, as it is stored and printed."""

from typing import Any

import numpy as np

from ..base.errors import InputError
from ..base.monitor import Monitor
from ..base.policy import Policy
from ..base.spaces import bounds, leaves, shape_of
from ..base.statistics import t_interval
from ..envs.making import env_details
from ..envs.pool import EnvPool
from .evaluation_config import EvaluationConfig
from .rollouts import evaluate


def check_fit(policy: Policy, pool: EnvPool) -> None:
    """Observations need the same structure, and actions the same bounds as well."""

    def layout(holder: Policy | EnvPool) -> Any:
        observations = [(path, shape_of(leaf)) for path, leaf in leaves(holder.observation_space)]
        ((_, actions),) = leaves(holder.action_space)
        limits = [bound.astype(np.float32).tolist() for bound in bounds(actions)]
        return observations, limits

    if layout(policy) != layout(pool):
        raise InputError(
            f"The policy does not fit '{pool.config.id}'. It maps {policy.observation_space} to "
            f"{policy.action_space}; the env has {pool.observation_space} and {pool.action_space}."
        )


def score(
    pool: EnvPool, policy: Policy, config: EvaluationConfig, monitor: Monitor
) -> dict[str, Any]:
    check_fit(policy, pool)
    outcomes = evaluate(
        pool,
        policy,
        range(config.seed, config.seed + config.episodes),
        config.num_envs,
        lambda done: monitor.progress(done, config.episodes),
        config.score,
    )
    score_interval = t_interval(outcomes.scores)
    interval = t_interval(outcomes.returns)
    details, asked = env_details(pool.env), getattr(policy, "target_return", None)
    return {
        "mean_return": float(np.mean(outcomes.returns)),
        "interval": interval and list(interval),  # 95%, over episodes
        "returns": outcomes.returns,
        "score_name": config.score,
        "mean_score": float(np.mean(outcomes.scores)),
        "score_interval": score_interval and list(score_interval),
        "scores": outcomes.scores,
        "success_rate": outcomes.success_rate,
        "mean_length": float(np.mean(outcomes.lengths)),
        "episodes": config.episodes,
        **({"env_details": details} if details else {}),
        **({} if asked is None else {"target_return": float(asked)}),
    }
