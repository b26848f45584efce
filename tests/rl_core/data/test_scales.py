"""Outliers, units and constant columns do not change what a student learns."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given, settings
from hypothesis import strategies as st
from small_runs import train_student, validated_once

from demoflow.rl_core import Encoder, InputError, fit
from demoflow.rl_core.data.arrays import as_table
from demoflow.rl_core.nets.moments import Moments

pytestmark = pytest.mark.filterwarnings("ignore:Left out", "ignore:Clipped")
seeded = settings(derandomize=True, max_examples=10, deadline=None, database=None)
ROWS = 2000
PROBES = np.random.default_rng(1).uniform(-0.9, 0.9, (200, 2))
QUICK = {
    "updates": 200,
    "hidden": [32],
    "lr": 1e-2,
    "progress": False,
    "validation": {"every": 200},
}


def right(observations):
    return np.stack([observations[:, 0] - observations[:, 1], observations[:, 1]], axis=1) / 2


def demos():
    observations = np.random.default_rng(0).uniform(-1, 1, (ROWS, 2))
    return {
        "observations": observations,
        "actions": right(observations),
        "rewards": observations[:, 0].copy(),
        "timeouts": np.arange(ROWS) % 50 == 49,
    }


def error(actions):
    return np.abs(actions - right(PROBES)).mean()


@seeded
@given(
    column=st.sampled_from(["observations", "actions"]),
    outlier=st.sampled_from([65535, -9999, 300, 1e30]),
    rows=st.lists(st.integers(0, ROWS - 1), min_size=1, max_size=2),
    setting=st.sampled_from([{}, {"loss": "mse"}, {"relative_to": "[0:2]"}]),
)
def test_an_outlier_changes_little(column, outlier, rows, setting):
    spoiled = demos()
    spoiled[column][rows, 0] = outlier
    clean, dirty = (fit("bc", each, **QUICK, **setting) for each in (demos(), spoiled))
    assert error(dirty.act(PROBES)) < 3 * error(clean.act(PROBES))


def test_a_sensor_may_often_give_no_reading_and_the_run_says_so():
    spoiled = demos()
    spoiled["actions"][7::25, 1] = 65535
    bounds = Box(spoiled["actions"].min(0), spoiled["actions"].max(0), dtype=np.float64)
    with pytest.warns(UserWarning, match="Left out 80 of .* step 7 of episode 0"):
        policy = fit("bc", spoiled, action_space=bounds, loss="mse", **QUICK)
    assert error(policy.act(PROBES)) < 0.01


@pytest.mark.parametrize("algo", ["bc", "flow-matching", "dt", "iql", "cql", "td3bc"])
def test_outliers_on_both_sides_of_the_split_leave_each_students_figures(algo):
    spoiled = demos()
    for offset, name in enumerate(("observations", "actions", "rewards")):
        spoiled[name][10 + offset :: 400] = 65535
    config = validated_once(algo, updates=40, validation={"fraction": 0.5})
    clean, dirty = (train_student(config, as_table(each), 0) for each in (demos(), spoiled))
    assert {span.episode for span in dirty.held_out[0]} & {0, 8, 16, 24, 32}
    for name in ("held_out_loss", "held_out_action_error"):
        assert dirty.metrics[name] < 2 * clean.metrics[name]


@seeded
@given(
    unit=st.sampled_from([1e-6, 1e-3, 1, 1e4]),
    shift=st.sampled_from([0, 1e3, 1e5]),
    action_unit=st.sampled_from([1e-9, 1, 1e3]),
    setting=st.sampled_from([{}, {"history": 2}]),
)
def test_a_unit_may_be_rescaled_and_shifted(unit, shift, action_unit, setting):
    def converted(observations):
        return (observations + np.array([0, shift])) * [1, unit]

    changed = demos()
    changed["observations"] = converted(changed["observations"])
    changed["actions"] *= [1, action_unit]
    policy = fit("bc", changed, **QUICK, **setting)
    assert error(policy.act(converted(PROBES)) / [1, action_unit]) < 0.01


@seeded
@given(
    value=st.sampled_from([0, 1.57, 101325]),
    noise=st.sampled_from([0, 1e-8, 1e-6, 1e-4]),
    setting=st.sampled_from([{}, {"history": 2, "differences": True}]),
)
def test_a_constant_column_may_read_a_little_differently_later(value, noise, setting):
    size, wider = max(value, 1), demos()
    for name in ("observations", "actions"):
        last_digits = np.random.default_rng(len(name)).normal(0, noise * size, ROWS)
        wider[name] = np.c_[wider[name], value + last_digits]
    later = np.c_[PROBES, np.full(len(PROBES), value + 0.005 * size)]
    actions = fit("bc", wider, **QUICK, **setting).act(later)
    assert error(actions[:, :2]) < 0.01
    assert np.abs(actions[:, 2] - value).max() < size * (1e-6 + 10 * noise)


@pytest.mark.parametrize("noise", [0, 1e-4])
def test_a_gripper_that_is_rarely_closed_keeps_its_meaning(noise):
    generator, closed = np.random.default_rng(0), np.arange(ROWS) % 100 == 50
    seen, gripper = (closed + generator.normal(0, noise, ROWS) for _ in range(2))
    arrays = demos() | {"observations": seen[:, None], "actions": 255 * gripper[:, None]}
    assert fit("bc", arrays, **QUICK).act([[0], [1]])[:, 0] == pytest.approx([0, 255], abs=5)


@pytest.mark.parametrize("offset", [5.4e6, -1.7e9])
@pytest.mark.parametrize("column", ["observations", "actions"])
def test_a_column_that_float32_cannot_hold_is_refused(column, offset):
    far = demos()
    far[column][:, 1] += offset
    with pytest.raises(InputError, match=rf"{column[:-1]}\[1\] varies .* Subtract an offset"):
        fit("bc", far, **QUICK)


def rewarded(rewards):
    """The DT's default target is the best return that it learned from."""
    arrays = demos() | {"rewards": rewards}
    arrays["terminals"] = arrays.pop("timeouts")
    policy = fit("dt", arrays, updates=1, validation={"fraction": 0}, progress=False)
    return policy.settings["default_return"]


@pytest.mark.parametrize(
    ("cost", "steps"), [(0, [20]), (0.1, [49]), (0.001, range(20, ROWS, 200))], ids=str
)
def test_a_sparse_reward_is_no_outlier(cost, steps):
    rewards = -cost * np.random.default_rng(0).random(ROWS)
    rewards[list(steps)] = 100
    assert rewarded(rewards) == pytest.approx(rewards.reshape(-1, 50).sum(1).max())


@pytest.mark.parametrize("step", [20, 49])
@pytest.mark.parametrize("paid", [np.ones(50), np.eye(50)[49], np.linspace(0, 1, 50)])
def test_an_outlier_among_rewards_is_clipped_and_the_run_says_so(paid, step):
    rewards = np.tile(paid, ROWS // 50)
    rewards[100 + step] = 65535
    with pytest.warns(UserWarning, match=f"step {step} of episode 2, is 65535"):
        assert rewarded(rewards) == pytest.approx(paid.sum(), abs=1)


@pytest.mark.parametrize("loss", [-998, -999, -1e6])
def test_a_rare_loss_is_kept(loss):
    rewards = np.random.default_rng(0).normal(1, 0.1, ROWS)
    rewards[:50] += 1  # the best episode, but for its loss
    rewards[[20, 320, 620, 920]] = loss
    assert rewarded(rewards) == pytest.approx(rewards.reshape(-1, 50).sum(1).max())


def test_an_expert_does_not_scale_by_bounds_that_the_values_break():
    encoder, values = Encoder(Box(-1, 1, (2,))), np.float32([[100, 0], [300, 0.5]])
    encoder.fit(Moments().add(values), prefer_bounds=True)
    assert encoder(torch.from_numpy(values)).tolist() == [[-1, 0], [1, 0.5]]
