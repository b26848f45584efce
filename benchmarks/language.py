"""Sentences that the demos never used: rewordings, other requests, and new combinations of words.

Each task has its own action, and only the sentence says which. Give models' names to try others.
"""

import sys
import tomllib
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, MultiDiscrete
from measuring import print_heading, print_row

from demoflow.rl_core import Episode, InputError, fit

SEEDS = (1, 2, 3)
STILL = np.zeros((1, 2), np.float32)
COLOURS, THINGS = ["red", "blue", "green", "grey", "pink"], ["ball", "box", "key", "cup", "pen"]


def train(actions, seed, text_encoder=None):
    """`actions` has a list of discrete ones for each sentence."""
    generator = np.random.default_rng(seed)
    episodes = [
        Episode(generator.normal(size=(10, 2)), np.tile(action, (10, 1)), None, task=sentence)
        for sentence, action in list(actions.items()) * 5
    ]
    space = MultiDiscrete(np.max(list(actions.values()), axis=0) + 1)
    spaces = {"observation_space": Box(-9, 9, (2,)), "action_space": space}
    settings = {"updates": 300, "seed": seed, "text_encoder": text_encoder}
    return fit("bc", episodes, progress=False, **spaces, **settings)


def outcome(policy, sentence, wanted=None):
    try:
        return "right" if policy.act(STILL, tasks=sentence)[0].tolist() == wanted else "wrong"
    except InputError:
        return "refused"


def rewordings(sentences, text_encoder):
    """Means over the seeds."""
    actions = {task: [number] for number, task in enumerate(sentences["rewordings"])}
    counts = Counter()
    for seed in SEEDS:
        policy = train(actions, seed, text_encoder)
        for task, reworded in sentences["rewordings"].items():
            counts.update(outcome(policy, sentence, actions[task]) for sentence in reworded)
        for kind in ("unrelated", "similar"):
            counts[kind] += [outcome(policy, s) for s in sentences[kind]].count("refused")
    columns = ("right", "wrong", "refused", "unrelated", "similar")
    return [f"{counts[name] / len(SEEDS):g}" for name in columns]


def combinations(count):
    """The demos have every pair of so many colours and things, but one."""
    counts = Counter()
    for seed, left_out in product(SEEDS, range(2)):
        pairs = product(range(count), repeat=2)
        actions = {f"go to the {COLOURS[a]} {THINGS[b]}": [a, b] for a, b in pairs}
        sentence = f"go to the {COLOURS[left_out]} {THINGS[0]}"
        wanted = actions.pop(sentence)
        counts[outcome(train(actions, seed), sentence, wanted)] += 1
    return [counts[name] for name in ("right", "wrong", "refused")]


if __name__ == "__main__":
    sets = tomllib.loads(Path(__file__).with_name("language_sentences.toml").read_text())
    models = sys.argv[1:] or ["sentence-transformers/all-MiniLM-L6-v2"]
    refused = "Of 20 unrelated, refused", "Of 10 similar, refused"
    print_heading("Set", "Reads with", "Of 50 rewordings, right", "Wrong", "Refused", *refused)
    for name, model in product(sets, [None, *models]):
        print_row(name, model or "learned words", *rewordings(sets[name], model))
    print_heading("Colours × things", "Of 6 new sentences, right", "Wrong", "Refused")
    for count in (2, 3, 5):
        print_row(f"{count} × {count}", *combinations(count))
