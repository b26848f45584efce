"""A policy's score, as it is stored and printed. Imports nothing heavy."""

from typing import Any, NotRequired, TypedDict


class ScoreDocument(TypedDict):
    """Older documents lack the four fields of the score, which there is the return."""

    mean_return: float
    interval: list[float] | None  # 95%, over episodes; None if too few to show their variance
    returns: list[float]  # in the order of the seeds
    score_name: str  # `evaluation.score`
    mean_score: float
    score_interval: list[float] | None
    scores: list[float]
    success_rate: float | None
    mean_length: float
    episodes: int  # of all tasks together
    # With tasks, the lists go task by task. Each has as many episodes, from the same reset seeds.
    tasks: NotRequired[dict[str, float]]  # each one's mean score, by name, the worst first
    episode_tasks: NotRequired[list[str]]  # the task's name, for each of `scores` and `returns`
    env_details: NotRequired[dict[str, Any]]  # such as Atari's protocol
    target_return: NotRequired[float]  # a Decision Transformer's
    asks_for_the_best: NotRequired[bool]  # of each state, with `target_return` as the most
