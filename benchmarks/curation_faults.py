"""Ways to spoil an episode, for curation.py. Each takes it, another episode and a generator.

The checks were tuned on `TUNED`. `UNSEEN` was written afterwards.
"""

from dataclasses import replace

import numpy as np

from demoflow.rl_core.base.spaces import take


def with_steps(episode, steps):
    """The episode that is made of these steps of it."""
    rows = np.append(steps, steps[-1] + 1) if episode.has_last_observation else steps
    return replace(
        episode,
        observations=take(episode.observations, rows),
        actions=episode.actions[steps],
        rewards=None if episode.rewards is None else episode.rewards[steps],
        extras=take(dict(episode.extras), steps),
    )


def on_actions(change):
    return lambda episode, other, rng: replace(episode, actions=change(episode.actions, rng))


def on_steps(change):
    return lambda episode, other, rng: with_steps(episode, change(np.arange(len(episode)), rng))


def on_states(change):
    def spoil(episode, other, rng):
        return replace(episode, observations=change(episode.observations.copy(), rng))

    return spoil


def middle(rows, share=0.25):
    return slice(len(rows) // 3, len(rows) // 3 + round(share * len(rows)))


def held(values, column=slice(None)):
    values = values.copy()
    values[middle(values), column] = values[middle(values).start, column]
    return values


def near_copy(episode, other, rng):
    noise = rng.normal(size=other.observations.shape) * 0.005 * other.observations.std(0)
    return replace(other, observations=other.observations + noise)


TUNED = {
    "noisy actions": on_actions(lambda a, rng: a + rng.normal(size=a.shape) * 0.2 * a.std(0)),
    "late actions": on_actions(lambda a, rng: a[(np.arange(len(a)) - 3).clip(0)]),
    "reversed actions": on_actions(lambda a, rng: a[::-1]),
    "swapped axes": on_actions(lambda a, rng: np.roll(a, 1, axis=1)),
    "scaled actions": on_actions(lambda a, rng: a.mean(0) + 0.7 * (a - a.mean(0))),
    "offset actions": on_actions(lambda a, rng: a + 0.25 * a.std(0)),
    "shuffled actions": on_actions(lambda a, rng: rng.permutation(a)),
    "another's actions": lambda e, other, rng: replace(
        e, actions=other.actions[np.arange(len(e)) % len(other)]
    ),
    "frozen actions": on_actions(lambda a, rng: held(a)),
    "frozen state": on_states(lambda s, rng: held(s)),
    "stuck joint": on_states(lambda s, rng: held(s, 0)),
    "frozen stretch": on_steps(lambda steps, rng: held(steps[:, None])[:, 0]),
    "padded start": on_steps(lambda steps, rng: np.r_[[0] * 25, steps]),
    "padded end": on_steps(lambda steps, rng: np.r_[steps, [steps[-1]] * 25]),
    "cut-out stretch": on_steps(lambda steps, rng: np.delete(steps, middle(steps, 0.15))),
    "copy": lambda episode, other, rng: other,
    "near copy": near_copy,
}


def smoothed(actions, rng):
    padded = np.pad(actions, ((5, 5), (0, 0)), "edge")
    return np.lib.stride_tricks.sliding_window_view(padded, 11, axis=0).mean(-1)


def glitched(values, rng):
    values = values.copy()
    values[rng.choice(len(values), 3, replace=False)] += 2 * values.std(0)
    return values


def spliced(episode, other, rng):
    half = min(len(episode), len(other)) // 2
    return replace(
        other,
        observations=np.concatenate([episode.observations[:half], other.observations[half:]]),
        actions=np.concatenate([episode.actions[:half], other.actions[half:]]),
    )


def trembling_start(episode, other, rng):
    padded = with_steps(episode, np.r_[[0] * 20, : len(episode)])
    actions = padded.actions.copy()
    actions[:20] += rng.normal(size=actions[:20].shape) * 0.01 * actions.std(0)
    return replace(padded, actions=actions)


def played_backwards(episode, other, rng):
    return replace(episode, observations=episode.observations[::-1], actions=episode.actions[::-1])


UNSEEN = {
    "slight noise": on_actions(lambda a, rng: a + rng.normal(size=a.shape) * 0.07 * a.std(0)),
    "one step late": on_actions(lambda a, rng: np.r_[a[:1], a[:-1]]),
    "two steps early": on_actions(lambda a, rng: np.r_[a[2:], a[-1:], a[-1:]]),
    "drifting actions": on_actions(
        lambda a, rng: a + np.linspace(0, 0.3, len(a))[:, None] * a.std(0)
    ),
    "smoothed actions": on_actions(smoothed),
    "coarse actions": on_actions(lambda a, rng: np.round(a / a.std(0) * 2) * a.std(0) / 2),
    "clipped actions": on_actions(lambda a, rng: a.clip(*np.quantile(a, [0.2, 0.8], axis=0))),
    "actions at a fifth of the rate": on_actions(lambda a, rng: a[np.arange(len(a)) // 5 * 5]),
    "one axis mirrored": on_actions(lambda a, rng: np.c_[2 * a[:, 0].mean() - a[:, 0], a[:, 1:]]),
    "glitches in the actions": on_actions(glitched),
    "glitches in the state": on_states(glitched),
    "noisy state": on_states(lambda s, rng: s + rng.normal(size=s.shape) * 0.1 * s.std(0)),
    "late state": on_states(lambda s, rng: s[(np.arange(len(s)) - 4).clip(0)]),
    "dead sensor": on_states(lambda s, rng: np.c_[s[:, :1], s[[0] * len(s), 1], s[:, 2:]]),
    "double speed": on_steps(lambda steps, rng: steps[::2]),
    "a third of the steps lost": on_steps(lambda steps, rng: steps[rng.random(len(steps)) > 0.33]),
    "two episodes spliced": spliced,
    "trembling start": trembling_start,
    "played backwards": played_backwards,
    "trimmed copy": lambda e, other, rng: with_steps(other, np.arange(10, len(other) - 10)),
}
