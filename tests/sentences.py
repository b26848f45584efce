"""Demos in which only the sentence says what to do."""

import numpy as np

from demoflow.rl_core import Episode

ORDERED = {"put the red ball by the blue box": -0.5, "put the blue ball by the red box": 0.5}
STILL = np.zeros((1, 2), np.float32)


def demos(actions, episodes=8, as_text=False, steps=6):
    """Each sentence has its action, which earns most. `as_text` puts it in the observation."""
    generator, made = np.random.default_rng(0), []
    for sentence, action in list(actions.items()) * episodes:
        seen = generator.normal(size=(steps + 1, 2)).astype(np.float32)
        errors = generator.normal(0, 0.05, (steps, 1)).astype(np.float32)
        observations = {"x": seen, "mission": np.full(steps + 1, sentence)} if as_text else seen
        task = None if as_text else sentence
        rewards = 1 - np.abs(errors[:, 0])
        made.append(Episode(observations, action + errors, rewards, "terminated", task=task))
    return made


def told(policy, sentences):
    """Its first action for each."""
    policy.reset()
    sentences = list(sentences)
    return policy.act(STILL.repeat(len(sentences), 0), tasks=sentences)[:, 0].tolist()
