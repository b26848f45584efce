"""`cell_features` and `residual`: networks whose computation the instruction changes."""

import numpy as np
import pytest
from gymnasium.spaces import Discrete, MultiDiscrete

from demoflow.rl_core import Episode, InputError, fit

COLOURS = np.array(["red", "green", "blue", "grey"])
GRID = MultiDiscrete(np.full((2, 2, 2), [3, 4]), start=np.full((2, 2, 2), [1, 0]))


def puzzles(count, seed):
    """Four cells, each with a shape and its own colour. The action is the named colour's cell."""
    generator = np.random.default_rng(seed)
    colours = generator.permuted(np.tile(np.arange(4), (count, 1)), axis=1)
    grids = np.stack([generator.integers(1, 4, (count, 4)), colours], -1).reshape(count, 2, 2, 2)
    cells = generator.integers(4, size=count)
    return grids, [f"go to {name}" for name in COLOURS[colours[np.arange(count), cells]]], cells


def train(told=True, **settings):
    episodes = [
        Episode(grid[None], cell[None], None, task=task if told else None)
        for grid, task, cell in zip(*puzzles(300, 0), strict=True)
    ]
    settings = {"updates": 100, "batch_size": 32, "lr": 5e-3, "progress": False} | settings
    return fit("bc", episodes, observation_space=GRID, action_space=Discrete(4), **settings)


@pytest.mark.parametrize(
    "network",
    [{"cell_features": 4, "hidden": []}, {"residual": True, "hidden": [64], "updates": 300}],
)
def test_it_finds_the_cell_that_the_instruction_names(network):
    policy, (grids, tasks, cells) = train(**network), puzzles(200, 1)
    assert np.mean(policy.act(grids, tasks=tasks) == cells) >= 0.95
    assert np.mean(policy.act(grids, tasks=tasks[::-1]) == cells) < 0.4


def test_the_control_that_only_adds_the_instruction_to_the_cells_cannot():
    grids, tasks, cells = puzzles(200, 1)
    assert np.mean(train(hidden=[]).act(grids, tasks=tasks) == cells) < 0.4


def test_an_init_that_was_told_nothing_acts_as_before_and_then_learns_the_words():
    grids, tasks, cells = puzzles(200, 1)
    init = train(told=False, cell_features=4, residual=True, recurrent=True, updates=5)
    same, tuned = train(init=init, updates=1, lr=1e-9), train(init=init)
    assert same.act(grids, tasks=tasks).tolist() == init.act(grids).tolist()
    assert np.mean(tuned.act(grids, tasks=tasks) == cells) >= 0.95


def test_residual_blocks_have_one_width():
    with pytest.raises(InputError, match="residual needs hidden layers of one width"):
        train(residual=True, hidden=[8, 4])
