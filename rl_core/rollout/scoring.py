"""Score a policy by the evaluation's protocol."""

import numpy as np

from ..base.monitor import Monitor
from ..base.policy import Policy
from ..base.statistics import mean_interval
from ..envs.independence import check_independence
from ..envs.making import env_details
from ..envs.pool import EnvPool
from .adapter import adapt
from .evaluation_config import EvaluationConfig
from .rollouts import evaluate
from .score_document import ScoreDocument


def score(
    pool: EnvPool, policy: Policy, config: EvaluationConfig, monitor: Monitor
) -> ScoreDocument:
    adapt(pool, policy)  # refuses before the env is examined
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
    if (target_return := getattr(policy, "target_return", None)) is not None:
        document["target_return"] = float(target_return)
    if getattr(policy, "asks_for_the_best", False):
        document["asks_for_the_best"] = True
    return document
