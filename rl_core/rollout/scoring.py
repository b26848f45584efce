"""Score a policy by the evaluation's protocol."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..base.monitor import Monitor
from ..base.policy import Policy
from ..base.statistics import mean_interval
from ..envs.independence import check_independence
from ..envs.making import env_details
from ..envs.pool import EnvPool
from .evaluation_config import EvaluationConfig
from .instructing import instructed
from .rollouts import RollOut, evaluate, roll_out
from .score_document import ScoreDocument


def score(
    pool: EnvPool,
    policy: Policy,
    config: EvaluationConfig,
    monitor: Monitor,
    instructions: Sequence[str] = (),
    *,
    check_env: bool = True,
    roll_out: RollOut = roll_out,
) -> ScoreDocument:
    """In one env. Without `check_env`, its episodes are known to be independent."""
    acting = instructed(pool, policy, instructions)  # refuses before the env is examined
    if check_env:
        check_independence(pool.config)
    outcomes = evaluate(
        pool,
        acting,
        range(config.seed, config.seed + config.episodes),
        config.num_envs,
        lambda done: monitor.progress(done, config.episodes),
        config.score,
        roll_out,
    )
    length = float(np.mean(outcomes.lengths))
    document = _summary(
        outcomes.returns, config.score, outcomes.scores, outcomes.success_rate, length
    )
    if details := env_details(pool.env):
        document["env_details"] = details
    if (target_return := getattr(policy, "target_return", None)) is not None:
        document["target_return"] = float(target_return)
    if getattr(policy, "asks_for_the_best", False):
        document["asks_for_the_best"] = True
    return document


def combined_score(by_task: Mapping[str, ScoreDocument]) -> ScoreDocument:
    """One policy's, over its tasks. They have as many episodes each, so they weigh equally."""
    first, *_ = every = list(by_task.values())
    tasks = [name for name, each in by_task.items() for _ in each["scores"]]
    rates = [rate for each in every if (rate := each["success_rate"]) is not None]
    document = first | _summary(
        [value for each in every for value in each["returns"]],
        first["score_name"],
        [value for each in every for value in each["scores"]],
        float(np.mean(rates)) if len(rates) == len(every) else None,
        float(np.mean([each["mean_length"] for each in every])),
        tasks,
    )
    if any(each.get("env_details") != first.get("env_details") for each in every):
        document.pop("env_details", None)
    means = {name: each["mean_score"] for name, each in by_task.items()}
    document["tasks"] = dict(sorted(means.items(), key=lambda pair: pair[1]))
    document["episode_tasks"] = tasks
    return document


def _summary(
    returns: list[float],
    score_name: str,
    scores: list[float],
    success_rate: float | None,
    mean_length: float,
    tasks: list[str] | None = None,
) -> ScoreDocument:
    interval = mean_interval(returns, tasks=tasks)
    score_interval = mean_interval(scores, tasks=tasks)
    return {
        "mean_return": float(np.mean(returns)),
        "interval": interval and list(interval),
        "returns": returns,
        "score_name": score_name,
        "mean_score": float(np.mean(scores)),
        "score_interval": score_interval and list(score_interval),
        "scores": scores,
        "success_rate": success_rate,
        "mean_length": mean_length,
        "episodes": len(scores),
    }
