"""From arrays to an acting policy."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from demoflow.artifacts import DatasetWriter, load_policy, open_dataset, save_policy
from demoflow.rl_core import Episode, InputError, fit
from demoflow.rl_core.data.arrays import as_table

SEEN = np.random.default_rng(0).normal(size=(300, 2))
QUICK = {"updates": 150, "lr": 1e-2, "hidden": [16], "progress": False}


def test_two_arrays_are_enough_and_the_policy_can_be_stored(tmp_path, capsys):
    demos = {"observations": SEEN, "actions": (SEEN[:, 0] > 0).astype(int)}
    save_policy(fit("bc", demos, **QUICK | {"progress": True}), tmp_path / "policy")
    assert load_policy(tmp_path / "policy").act([[2, 0], [-2, 0]]).tolist() == [1, 0]
    assert "100%" in capsys.readouterr().err


def test_a_dataset_its_episodes_and_its_flat_arrays_give_the_same_policy(tmp_path):
    spaces = Box(-np.inf, np.inf, (2,)), Discrete(2)
    episodes = [Episode(x, (x[:, 0] > 0) * 1, x[:, 1], "truncated") for x in np.split(SEEN, 3)]
    with DatasetWriter(tmp_path / "demos", *spaces) as writer:
        for episode in episodes:
            writer.add(episode)
    flat = {"observations": SEEN, "actions": (SEEN[:, 0] > 0) * 1, "rewards": SEEN[:, 1]}
    flat["timeouts"] = np.arange(300) % 100 == 99
    first, *others = (
        fit("dt", demos, updates=3, width=8, target_return=7, progress=False)
        for demos in (open_dataset(tmp_path / "demos"), episodes, flat)
    )
    for other in others:
        torch.testing.assert_close(other.state_dict(), first.state_dict())
    assert first.target_return == 7


def test_flat_arrays_are_cut_at_their_flags():
    flags = {"terminals": [0, 1.0, 0, 0, 0], "timeouts": [[0], [1], [0], [1], [0]]}
    steps = {
        "observations": SEEN[:5],
        "next_observations": SEEN[[1, 6, 3, 8, 9]],
        "actions": SEEN[:5],
    }
    table = as_table(steps | flags)
    assert table.endings.tolist() == ["terminated", "truncated", "unknown"]
    assert table.observations.tolist() == SEEN[[0, 1, 6, 2, 3, 8, 4, 9]].tolist()


@pytest.mark.parametrize(
    ("algo", "demos", "settings", "message"),
    [
        ("bc", {"obs": SEEN, "actions": SEEN}, {}, "lack 'observations'. They have: obs"),
        ("bc", {"observations": SEEN, "actions": SEEN[1:]}, {}, "one row for each step"),
        ("bc", {"observations": SEEN * np.nan, "actions": SEEN}, {}, "row 0 holds NaN"),
        ("bc", {"observations": SEEN, "actions": SEEN}, {"lrr": 1}, "Did you mean 'lr'"),
        ("dt", {"observations": SEEN, "actions": SEEN}, {}, "needs rewards"),
        ("flow-matching", {"observations": SEEN, "actions": [1] * 300}, {}, "'bc' does"),
        ("dagger", [], {}, "needs an expert"),
        ("bc", [], {"datasets": ["a", "a"]}, "datasets: should name each dataset once"),
        ("bc", [], {"datasets": {"a": 0}}, "datasets.a: should be greater than 0"),
        ("bc", [], {"datasets": {"a": np.inf}}, "datasets.a: should be a finite number"),
        ("bc", [], {"datasets": 3}, "datasets: should be a list"),
        ("bc", [], {}, "with some steps"),
    ],
)
def test_wrong_input_is_named(algo, demos, settings, message):
    with pytest.raises(InputError, match=message):
        fit(algo, demos, progress=False, **settings)


def test_the_error_does_not_grow_with_bounds_that_the_actions_never_use():
    # Few actions lie near ±1, where the narrowest bounds would help by clipping.
    demos, errors = {"observations": SEEN, "actions": SEEN / abs(SEEN).max(0)}, []
    for bound in (1, 100, 10_000):
        policy = fit("bc", demos, action_space=Box(-bound, bound, (2,)), **QUICK)
        errors.append(abs(policy.act(SEEN) - demos["actions"]).mean())
    assert max(errors) < 1.2 * errors[0] < 0.05


@pytest.mark.parametrize(
    ("seen", "given", "message"),
    [
        (np.zeros((4, 8, 8), np.uint8), np.full((1, 8, 8), 0.5), "Images are bytes"),
        (np.zeros((4, 8, 8), np.uint8), np.full((1, 8, 8), 300), "holds 300"),
        (SEEN[:4], [[0, np.nan]], "holds NaN"),
        (SEEN[:4], [["1", "2"]], "not numeric"),
    ],
)
def test_acting_refuses_observations_of_another_kind(seen, given, message):
    policy = fit("bc", {"observations": seen, "actions": [0, 1, 0, 1]}, updates=1, progress=False)
    with pytest.raises(InputError, match=message):
        policy.act(given)


def test_a_transformer_does_not_grow_with_the_longest_episode():
    def size(steps):
        demos = dict.fromkeys(("observations", "actions", "rewards"), np.ones(steps))
        return sum(p.numel() for p in fit("dt", demos, updates=1, progress=False).parameters())

    assert size(50_000) == size(10_000)


def test_averaged_weights_are_kept_and_lag_the_trained_ones():
    demos = {"observations": np.zeros((8, 1)), "actions": np.full((8, 1), 1.0)}
    steady = {"hidden": [], "lr": 1e-3, "schedule": "constant", "action_space": Box(-1e7, 1e7)}

    def bias(updates, **settings):
        policy = fit("bc", demos, updates=updates, progress=False, **steady, **settings)
        return policy.network.layers[0].bias.item()

    step = (bias(200) - bias(100)) / 100  # Adam on an L1 loss moves by its rate
    assert abs(step) == pytest.approx(1e-3, rel=0.01)
    assert bias(200, average_weights=0.2) == pytest.approx(bias(200) - 4 * step, abs=1e-5)
