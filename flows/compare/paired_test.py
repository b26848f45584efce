"""Play a candidate and a champion on the same episodes, and say whether its gain is real."""

import contextlib
import math
from pathlib import Path

import numpy as np

from ...artifacts.loading import load_policy, policy_folder, stored_env
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.text import flatten
from ...rl_core.base.comparison import score_difference, sign_interval
from ...rl_core.base.errors import InputError
from ...rl_core.base.monitor import Monitor
from ...rl_core.envs.config import VIEW_SETTINGS, EnvConfig
from ...rl_core.rollout.evaluation_config import EvaluationConfig
from ...rl_core.rollout.score_document import ScoreDocument
from ..settings.promotion_config import PromotionConfig
from ..terminal.documents import PairedTest
from ..terminal.monitor import like_a_stage
from ..terminal.scored_env import scored_env

DEFAULT_MARGIN = 0.01  # of the champion's mean score


def play_both(
    uris: tuple[str, str],  # the candidate's, and the champion's
    evaluation: EvaluationConfig,
    workspace: Workspace,
    trust: bool,
    monitor: Monitor,
) -> tuple[ScoreDocument, ScoreDocument] | None:
    """None if neither has an env."""
    from ...rl_core.envs.pool import EnvPool
    from ...rl_core.rollout.scoring import score

    with contextlib.ExitStack() as stack:
        folders = [stack.enter_context(policy_folder(uri, workspace)) for uri in uris]
        if not (envs := _same_game(*(stored_env(f, workspace, trust) for f in folders))):
            return None
        game, scores = stack.enter_context(scored_env(folders[0], envs[0], workspace)), []
        for uri, folder, env in zip(uris, folders, envs, strict=True):
            with like_a_stage(uri, monitor), EnvPool(env.within(game.base)) as pool:
                policy = load_policy(folder, workspace=workspace.root, trust=trust)
                scores.append(score(pool, policy, evaluation, monitor))
    return scores[0], scores[1]


def least_gain_wanted(champion_score: float, config: PromotionConfig) -> float:
    return DEFAULT_MARGIN * abs(champion_score) if config.margin is None else config.margin


def check_power(candidate: ScoreDocument, champion: ScoreDocument, confidence: float) -> None:
    """Refuse an exact test that a win in every episode would not pass."""
    needed = math.floor(-math.log2(1 - confidence)) + 1
    scores = np.array([candidate["scores"]]), np.array([champion["scores"]])
    if candidate["episodes"] < needed and sign_interval(*scores, confidence):
        raise InputError(
            f"Each episode is only won, lost or tied, so {candidate['episodes']} cannot show a "
            f"gain with {100 * confidence:g}% confidence. Raise promotion.episodes, or "
            f"--episodes, to at least {needed}."
        )


def judge(
    candidate: ScoreDocument, champion: ScoreDocument, first_seed: int, config: PromotionConfig
) -> tuple[bool, str, PairedTest]:
    """Whether the candidate's scores beat the champion's on the same episodes, and why."""
    # The lower end of this two-sided interval is the one-sided bound.
    gain, interval = score_difference(
        np.array([candidate["scores"]]), np.array([champion["scores"]]), 2 * config.confidence - 1
    )
    assert interval
    ours, theirs, least = candidate["mean_score"], champion["mean_score"], interval[0]
    margin = least_gain_wanted(theirs, config)
    bound = f"at least {least:.4g} with {100 * config.confidence:g}% confidence"
    if gain <= 0:
        why = "no gain"
    elif least <= 0:
        why = f"a gain of {gain:.4g} that may be luck ({bound})"
    else:
        side = "is below" if gain < margin else "meets"
        why = f"a gain of {gain:.4g} ({bound}), which {side} the margin of {margin:.4g}"
    measure, episodes = candidate["score_name"], candidate["episodes"]
    by = f", by {measure}" * (measure != "return")
    reason = f"It scored {ours:.4g} against {theirs:.4g} on {episodes} fresh episodes{by}: {why}."
    test: PairedTest = {
        "score_name": measure,
        "candidate_score": ours,
        "champion_score": theirs,
        "candidate_return": candidate["mean_return"],
        "champion_return": champion["mean_return"],
        "gain": gain,
        "least_gain": least,
        "margin": margin,
        "confidence": config.confidence,
        "episodes": episodes,
        "seed": first_seed,
    }
    return least > 0 and gain >= margin, reason, test


def _same_game(candidate: EnvConfig | None, champion: EnvConfig | None) -> list[EnvConfig]:
    """Both play in the candidate's env, whose code may be newer, each with its own view of it."""
    if candidate is None and champion is None:
        return []
    if candidate is None:
        raise InputError(
            "A model with no env cannot be tested against a champion that has one. "
            "Set the alias in MLflow."
        )
    if champion is None:
        return [candidate, candidate]
    ours, theirs = (
        flatten(env.model_dump(mode="json", exclude={*VIEW_SETTINGS}) | {"id": Path(env.id).name})
        for env in (candidate, champion)
    )
    if changed := sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
        changes = "; ".join(f"env.{n} is {ours.get(n)}, not {theirs.get(n)}" for n in changed)
        raise InputError(
            f"The candidate is for another env than the champion ({changes}). "
            "Delete the champion alias in MLflow to start afresh."
        )
    view = {name: value for name, value in champion if name in VIEW_SETTINGS}
    return [candidate, candidate.model_copy(update=view)]
