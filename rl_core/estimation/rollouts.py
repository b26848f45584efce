"""Model-based off-policy evaluation: a policy's return in a simulator learned from the logs.

The policy is rolled out as in an env, with its memory, from the logs' own first states. So a loop
that it never leaves costs what it would, which a bootstrapped value function smooths over.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..base.alignment import Alignment
from ..base.episode import EpisodeTable
from ..base.errors import InputError, StageError
from ..base.language import TASK, language_of, require_known
from ..base.monitor import Monitor
from ..base.policy import Policy
from ..base.spaces import take, text_paths
from ..base.statistics import t_critical
from ..rollout.adapter import AlignedPolicy
from .aligning import align_logs
from .config import MAX_OOD_SHARE, Estimate, EstimateConfig
from .instructions import LoggedInstructions, ToldPolicy
from .logs import CONTINUES, NoEstimate, read_logs
from .model import Model
from .networks import LAGS, history
from .support import PROBES

STEPS, MIN_EPISODES, MAX_EPISODES = 20_000, 10, 2_000  # that each member simulates
MAX_INSTRUCTIONS = 100  # each is a category of the model's


class Rollouts(NamedTuple):
    returns: np.ndarray  # [K, E]
    states: np.ndarray  # [B, F] of a random sample of the steps
    actions: np.ndarray  # [B, A]
    last_states: np.ndarray  # [B', F] of the episodes that ended


def roll_out(policy: Policy, model: Model, segments: np.ndarray) -> Rollouts:
    """From the first states of these segments [K, E]. Every policy gets the same random numbers,
    so that two estimates can be paired.
    """
    logs, generator = model.logs, np.random.default_rng(0)
    observations = take(logs.first_observations, segments.ravel())
    states = logs.observed.encode(observations).reshape(*segments.shape, -1)
    actions = np.zeros((*segments.shape, logs.acted.size), np.float32)
    change, sums = np.zeros_like(states), np.zeros((*segments.shape, model.networks.width))
    returns, running = np.zeros(segments.shape), np.ones(segments.shape, bool)
    steps, draws = np.zeros((0, logs.observed.size + logs.acted.size), np.float32), np.zeros(0)
    recent, total = [np.zeros_like(actions)] * LAGS, np.zeros_like(actions)
    policy.reset(None, range(segments.size))
    for step in range(logs.horizon):
        envs = np.flatnonzero(running).tolist()
        time = np.full(segments.shape, step / logs.sizes.max())
        past = history(time, recent, total / max(step, 1), change)
        chosen = policy.act(observations, envs)
        actions[running] = logs.acted.encode(chosen)
        if np.isnan(actions).any():
            raise StageError("The policy chose a NaN action.")
        is_cut = logs.cut_at[segments] == step
        next_states, rewards, kinds = model.step(
            states, actions, past, sums, is_cut, running, generator
        )
        policy.observe(chosen, rewards[running], envs)
        returns += rewards * running
        recent, total = [actions.copy(), *recent[:-1]], total + actions

        # The steps with the lowest draws so far are a uniform sample.
        steps = np.concatenate([steps, np.concatenate([states, actions], axis=2)[running]])
        draws = np.concatenate([draws, generator.random(running.shape)[running]])
        if len(draws) > 2 * PROBES:
            kept = draws.argsort()[:PROBES]
            steps, draws = steps[kept], draws[kept]

        running &= kinds == CONTINUES
        if not running.any():
            break
        observations = logs.observed.decode(next_states[running])
        next_states = logs.observed.encode(observations)
        change[running], states[running] = next_states - states[running], next_states
    sample = np.split(steps[draws.argsort()[:PROBES]], [logs.observed.size], axis=1)
    return Rollouts(returns, sample[0], sample[1], states[~running][:PROBES])


def _estimate(policy: Policy, model: Model) -> Estimate:
    logs, generator = model.logs, np.random.default_rng(0)
    episodes = int(np.clip(STEPS // logs.sizes.max(), MIN_EPISODES, MAX_EPISODES))
    starts = [logs.starts[half[logs.starts]] for half in model.held_out]
    segments = np.stack([np.resize(generator.permutation(own), episodes) for own in starts])
    returns, *steps = roll_out(policy, model, segments)
    members = returns.mean(1)
    value, ood = float(members.mean()), model.support.ood_share(*steps)
    # A member is a draw of the whole estimate, so their spread is not divided by their number.
    half = t_critical(len(members) - 1, 0.95) * float(members.std(ddof=1))
    # What is out of distribution may get any return that the logged rewards allow (Manski, 1990).
    worst, best = logs.reward_bounds.sum(0)
    down, up = (float(ood * max(0, room)) for room in (value - worst, best - value))
    trusted = ood <= MAX_OOD_SHARE
    estimate: Estimate = {
        "value": value,
        "low": value - half - down if trusted else None,
        "high": value + half + up if trusted else None,
        "members": members.tolist(),
        "straying": ood,
        "bias": [down, up],
        "logged": logs.mean_return(logs.starts),
        "logged_members": [logs.mean_return(own) for own in starts],
        "horizon": logs.horizon,
    }
    if logs.left_out:
        estimate["left_out"] = logs.left_out
    return estimate


def estimate_returns(
    policies: Mapping[str, Policy], table: EpisodeTable, config: EstimateConfig, monitor: Monitor
) -> list[Estimate]:
    """In one model of the steps that all of them can observe. A refusal uses their keys."""
    alignments = [align_logs(table, policy, name) for name, policy in policies.items()]
    instructions = _instructions(policies, table, alignments)
    model = Model(read_logs(table, config, alignments, instructions), config, monitor)
    aligned = map(AlignedPolicy, policies.values(), alignments)
    return [_estimate(ToldPolicy(p, instructions) if instructions else p, model) for p in aligned]


def _instructions(
    policies: Mapping[str, Policy], table: EpisodeTable, alignments: Sequence[Alignment]
) -> LoggedInstructions | None:
    """Those of the logs, if there is any text to tell. Each policy must know them all."""
    languages = [language_of(policy.observation_space) for policy in policies.values()]
    if not (text_paths(table.observation_space) or any(TASK in each.inputs for each in languages)):
        return None
    logged = LoggedInstructions.of(table)
    if len(logged.tasks) > MAX_INSTRUCTIONS:
        raise NoEstimate(
            f"It cannot simulate more than {MAX_INSTRUCTIONS} instructions, and this dataset has "
            f"{len(logged.tasks):,}. Score the students in an [env]."
        )
    for language, alignment in zip(languages, alignments, strict=True):
        parts = (c for c in alignment.observation_parts if c.target.kind == "text")
        sentences = {c.target.path: logged.texts[c.source.path] for c in parts}
        try:
            for source, each in (sentences | {TASK: logged.tasks}).items():
                if source is not TASK or language.needs_tasks:
                    require_known(language.inputs[source], each.tolist())
        except InputError as error:
            raise NoEstimate(str(error)) from None
    return logged
