"""Episodes whose actions are not what the other episodes predict.

Three regressions each predict an episode's actions, having been fitted without that episode:

- a policy, from the state and its last change, finds a demonstrator who acts otherwise;
- inverse dynamics, which also sees the next change, finds actions that are not the ones that moved
  the robot: late, scaled, or from another recording;
- an autoregression, from the last two actions, finds noise, even where the state says little.

Each is a ridge regression on its inputs and on random features of them, so it takes one solve.
"""

import math
from collections.abc import Iterator

import numpy as np

from .signals import Finding, Signals

FOLDS = 5
ROUNDS = 3  # each trusts the episodes that the last one doubted less
RANDOM_FEATURES = 256
MAX_WIDTH = 64  # of the state; a wider one is projected
MAX_STEPS = 200  # of an episode
MAX_ROWS = 100_000
MAX_FIT_ROWS = 25_000
EXACT = 0.01  # an error, in deviations of the action, below which all are equally good
DETAILS = (
    "the others act otherwise in these states",
    "they do not match the movement",
    "they are less smooth",
)


def find_disagreement(signals: Signals) -> Iterator[Finding]:
    if not signals.groups:
        return
    rng = np.random.default_rng(0)
    episodes, rows = _sample(signals, rng)  # [N], [4, N, columns]
    states, actions = (
        _standard(signals, rows, c, rng) for c in (~signals.is_action, signals.is_action)
    )
    _, before, now, after = states
    tasks = {task: code for code, task in enumerate(dict.fromkeys(t.task for t in signals.tracks))}
    task = _embedded(np.array([tasks[track.task] for track in signals.tracks])[episodes, None], rng)
    seen = [now, now - before, task]
    inputs = (seen, [*seen, after - now], [actions[1], actions[1] - actions[0], task])
    ratios = np.array([_error_ratios(signals, np.hstack(x), actions[2], episodes) for x in inputs])
    severities = np.array([_severities(signals, each) for each in ratios])
    severities[2] *= 0.8  # a good demonstrator may be brisk, so this counts for less
    for index, model in enumerate(severities.argmax(0).tolist()):
        if (severity := severities[model, index]) >= 1:
            doubt = ", or its task is mislabelled" if len(tasks) > 1 else ""
            detail = f"{DETAILS[model]}{doubt} ({ratios[model, index]:.1f} times the usual error)"
            yield Finding(index, severity, "actions disagree", detail)
        else:
            yield Finding(index, severity)


def _sample(signals: Signals, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Steps' episodes, and their rows from two steps before to one after."""
    budget = MAX_ROWS * MAX_WIDTH // max(MAX_WIDTH, len(signals.names))
    most, rows = max(1, min(MAX_STEPS, budget // len(signals.tracks))), []
    for track in signals.tracks:
        last = len(track.values) - 1
        steps = np.arange(1, last) if last > 1 else np.zeros(1, int)
        steps = rng.permutation(steps)[:most]
        rows.append(track.values[(steps + np.arange(-2, 2)[:, None]).clip(0, last)])
    episodes = np.repeat(np.arange(len(rows)), [each.shape[1] for each in rows])
    return episodes, np.concatenate(rows, axis=1)


def _standard(
    signals: Signals, rows: np.ndarray, columns: np.ndarray, rng: np.random.Generator
) -> np.ndarray:  # [4, N, columns] -> [4, N, width]
    categories = _embedded(rows[..., columns & ~signals.is_continuous], rng)
    values = np.concatenate([rows[..., columns & signals.is_continuous], categories], axis=-1)
    values = _scaled(values.reshape(4 * rows.shape[1], -1)).reshape(values.shape)
    if (width := np.size(values, -1)) > MAX_WIDTH:
        return values @ rng.standard_normal((width, MAX_WIDTH), np.float32)
    return values


def _embedded(codes: np.ndarray, rng: np.random.Generator) -> np.ndarray:  # [..., C] -> [..., W]
    """The sum of a random vector for each column's category."""
    columns = [np.unique(column, return_inverse=True) for column in np.moveaxis(codes, -1, 0)]
    width = min(sum(len(distinct) - 1 for distinct, _ in columns), 16 * len(columns), MAX_WIDTH)
    total = np.zeros((*codes.shape[:-1], width), np.float32)
    for distinct, places in columns:
        total += rng.standard_normal((len(distinct), width), np.float32)[places]
    return total


def _scaled(values: np.ndarray) -> np.ndarray:  # [N, C]
    """Standardised, by statistics that a few wild values do not set."""
    sample = values[:: 1 + len(values) // 20_000]
    inliers = sample.clip(*np.quantile(sample, [0.005, 0.995], axis=0)) if sample.size else sample
    std = np.where(inliers.std(0) > 0, inliers.std(0), sample.std(0))
    return ((values - inliers.mean(0)) / np.where(std > 0, std, 1)).clip(-20, 20).astype(np.float32)


def _error_ratios(
    signals: Signals, inputs: np.ndarray, targets: np.ndarray, episodes: np.ndarray
) -> np.ndarray:  # [N, I], [N, A], [N] -> [E]
    """Each episode's error, over that of the median episode of its task."""
    rng, inputs, counts = np.random.default_rng(0), _scaled(inputs), np.bincount(episodes)
    width = inputs.shape[1]
    mixing = rng.standard_normal((width, RANDOM_FEATURES), np.float32) / math.sqrt(max(1, width))
    offsets = rng.standard_normal(RANDOM_FEATURES, np.float32)
    features = np.hstack(
        [np.ones((len(inputs), 1), np.float32), inputs, np.tanh(1.5 * inputs @ mixing + offsets)]
    )
    # The linear terms are all but free, as an action is often a sum of the state and its change.
    penalty = np.diag([1e-2] * (1 + width) + [10.0] * RANDOM_FEATURES)
    folds = rng.permutation(len(counts))[episodes] % FOLDS
    held_out = [np.flatnonzero(folds == fold) for fold in range(FOLDS)]
    ratios, residuals = np.ones(len(counts)), np.zeros_like(targets)
    for _ in range(ROUNDS):
        weights = np.maximum(ratios / 1.5, 1)[episodes, None] ** -2
        grams, moments = [], []
        for rows in held_out:
            rows = rows[:: math.ceil(len(inputs) / MAX_FIT_ROWS)]
            weighted = features[rows] * weights[rows]
            grams.append(weighted.T @ weighted)
            moments.append(weighted.T @ (targets[rows] * weights[rows]))
        for rows, gram, moment in zip(held_out, grams, moments, strict=True):
            solution = np.linalg.solve(sum(grams) - gram + penalty, sum(moments) - moment)
            residuals[rows] = targets[rows] - features[rows] @ solution.astype(np.float32)
        # Each number of the action counts by how well it can be predicted.
        by_episode = (
            np.add.reduceat(np.abs(residuals), np.cumsum(counts) - counts) / counts[:, None]
        )
        relative = (by_episode + EXACT) / (signals.usual(by_episode, 0.5) + EXACT)
        errors = np.sqrt((relative**2).sum(1) / max(1, targets.shape[1])) + 1e-9
        ratios = errors / signals.usual(errors, 0.5)
    return ratios


def _severities(signals: Signals, ratios: np.ndarray) -> np.ndarray:  # [E] -> [E]
    """1 at four deviations of the log ratio among the peers, and no sooner than at twice."""
    logs = np.log(ratios)
    deviation = 1.48 * signals.usual(np.abs(logs), 0.5)
    return np.maximum(logs, 0) / np.maximum(4 * deviation, math.log(2)) / signals.margin
