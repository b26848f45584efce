import copy

import numpy as np
import pytest

from demoflow.rl_core.data import replay as replay_module
from demoflow.rl_core.data.replay import Replay, Ring, Transitions


def filled(steps, capacity=100, terminated_at=None, truncated_at=None):
    """Env 0 observes t and pays 4 (t + 1). Env 1 is a decoy that pays 1000 and never ends."""
    replay = Replay(capacity, num_envs=2, gamma=0.5, n_step=3)
    for t in range(steps):
        observations = np.float32([[t], [-50]])
        replay.store(
            Transitions(
                observations,
                np.array([t, -1]),
                np.float32([4 * (t + 1), 1000]),
                observations + 0.5,
                np.array([t == terminated_at, False]),
                np.array([t in (terminated_at, truncated_at), False]),
            )
        )
    return replay


def sample_at(replay, t):
    """Env 0's observation, action, summed reward, next observation and discount."""
    return [c.item() for c in replay.gather(np.array([2 * t]), np.random.default_rng(0))]


@pytest.mark.parametrize(
    ("end", "expected"),
    [
        ({}, [4 + 8 / 2 + 12 / 4, 2.5, 0.125]),
        ({"terminated_at": 0}, [4, 0.5, 0]),
        ({"terminated_at": 1}, [4 + 8 / 2, 1.5, 0]),
        ({"terminated_at": 2}, [11, 2.5, 0]),
        ({"terminated_at": 3}, [11, 2.5, 0.125]),
        ({"truncated_at": 0}, [4, 0.5, 0.5]),
        ({"truncated_at": 1}, [4 + 8 / 2, 1.5, 0.25]),
    ],
)
def test_n_step_sums_stop_at_an_end_and_time_limits_bootstrap(end, expected):
    assert sample_at(filled(6, **end), 0) == [0, 0, *expected]


def test_sums_cross_the_wrap_but_not_into_the_oldest_steps():
    replay = filled(6, capacity=8)  # holds steps 4, 5, 2, 3
    assert sample_at(replay, 3) == [3, 3, 16 + 20 / 2 + 24 / 4, 5.5, 0.125]
    assert sample_at(replay, 4) == [4, 4, 20 + 24 / 2, 5.5, 0.25]
    assert sample_at(replay, 5) == [5, 5, 24, 5.5, 0.5]


@pytest.mark.parametrize(("steps", "held"), [(2, {0, 1}), (7, {3, 4, 5, 6})])
def test_samples_come_from_all_that_is_held_and_nothing_else(steps, held):
    batches = filled(steps, capacity=9).sample(np.random.default_rng(0), 3, 100, "cpu")
    assert [len(batch.actions) for batch in batches] == [100] * 3
    assert set(batches[0].actions.tolist()) == held | {-1}


def test_a_blocks_version_changes_exactly_when_its_rows_do(monkeypatch):
    monkeypatch.setattr(replay_module, "BLOCK_BYTES", 4 * 8)
    ring, before = Ring(10), []
    for start in range(1, 40, 3):
        ring.add(x=np.arange(start, start + 3))
        state = copy.deepcopy(ring.state_dict())
        for old, new in zip(before, state["columns"]["x"], strict=False):
            assert (old.version == new.version) == np.array_equal(old.array, new.array)
        before = state["columns"]["x"]
    assert len(before) == 3
    restored = Ring(10)
    restored.load_state_dict(state)
    assert restored.get("x", np.arange(29, 39)).tolist() == list(range(30, 40))
