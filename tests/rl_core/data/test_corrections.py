"""Students learn what a person did on taking over, and not what made them take over."""

import numpy as np
import pytest
from gymnasium.spaces import Box

from demoflow.rl_core import Episode, fit
from demoflow.rl_core.data.arrays import as_table
from demoflow.rl_core.data.mixture import Demos
from demoflow.rl_core.data.training_data import TrainingData
from demoflow.rl_core.students.bc_config import BCConfig
from demoflow.rl_core.students.iql_config import IQLConfig

pytestmark = pytest.mark.filterwarnings("ignore:.*Left out")
SPACES = {"observation_space": Box(-1, 1, (1,)), "action_space": Box(-1, 1, (1,))}
ALL = {"validation": {"fraction": 0}}


def rollout(marks, success=True, actions=None, seed=0):
    """`marks` has "p" for each of the person's steps. No observation tells the steps apart."""
    generator, taken_over = np.random.default_rng(seed), np.array([m == "p" for m in marks])
    seen = generator.uniform(-1, 1, (len(marks) + 1, 1))
    if actions is None:
        actions = np.where(taken_over, 0.5, -0.5)[:, None] + generator.normal(
            0, 0.01, seen[1:].shape
        )
    extras = {"intervention": taken_over}
    return Episode(seen, actions, np.ones(len(marks)), "truncated", None, extras, success=success)


def demo(steps, success=None):
    episode = rollout("p" * steps)
    return Episode(episode.observations, episode.actions, None, success=success)


def data_of(episodes, config=BCConfig, **settings):
    return TrainingData(as_table(episodes, **SPACES), config(**ALL, **settings), seed=0)


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("bc", {}),
        ("bc", {"horizon": 4}),
        ("bc", {"recurrent": True, "hidden": [16]}),
        ("flow-matching", {"horizon": 4, "width": 32, "blocks": 1, "average_weights": 0}),
        ("dt", {"context": 4, "width": 16, "blocks": 1, "warmup_updates": 0}),
        ("iql", {"hidden": [16]}),
    ],
    ids=str,
)
def test_every_student_learns_the_correction_where_mistakes_outnumber_it(algo, settings):
    episodes = [rollout("." * 15 + "p" * 4, seed=seed) for seed in range(8)]
    quick = {"updates": 100, "lr": 1e-2, "batch_size": 32, "progress": False}
    policy = fit(algo, episodes, **SPACES, **quick, **settings)
    policy.reset(None, range(20))
    assert np.median(policy.act(np.linspace(-1, 1, 20)[:, None])) > 0.3


def test_without_corrections_the_mistakes_are_learned():
    episodes = [rollout("." * 15 + "p" * 4, seed=seed) for seed in range(8)]
    policy = fit("bc", episodes, **SPACES, updates=100, corrections=False, progress=False)
    assert np.median(policy.act(np.linspace(-1, 1, 20)[:, None])) < -0.3


def test_mistakes_are_the_policys_last_steps_before_each_takeover_of_its_episode():
    data = data_of([rollout("....pp.p.."), rollout(".p.")], mistake_steps=2)
    assert data.training_steps.tolist() == [0, 1, 4, 5, 7, 8, 9, 11, 12]


def test_only_a_student_that_learns_from_rewards_keeps_rollouts_that_did_not_succeed():
    episodes = [
        rollout("..", True),
        rollout("..", False),
        rollout("..", None),
        rollout("p.", False),
    ]
    assert data_of(episodes).training_steps.tolist() == [0, 1, 6]
    assert len(data_of(episodes, IQLConfig).training_steps) == 8
    assert len(data_of([rollout("..", None)]).training_steps) == 2  # no outcome was recorded


def test_demonstrations_are_kept_whatever_their_outcome():
    episodes = [demo(2), demo(2, success=False), rollout("..", False)]
    assert data_of(episodes).training_steps.tolist() == [0, 1, 2, 3]


def test_a_chunk_ends_at_a_mistake():
    data = data_of([rollout("pp..pp")], horizon=6, mistake_steps=1)
    assert (data.gather(np.array([1]))["weights"] > 0).tolist() == [[1, 1, 0, 0, 0, 0]]


def test_corrections_are_half_of_their_datasets_share():
    recorded, others = [rollout("p" * 10 + "." * 90)], [rollout("." * 50)]
    datasets = [Demos(as_table(each, **SPACES), share=0.5) for each in (recorded, others)]
    batch = TrainingData(datasets, BCConfig(**ALL, batch_size=4000), seed=0).batch(0)
    assert (batch["actions"] > 0).float().mean() == pytest.approx(0.25, abs=0.03)


def test_a_stall_before_a_takeover_is_left_out_however_long_it_was():
    episodes = []
    for seed in range(10):
        moves = np.r_[np.zeros(40), np.full(20, 0.01 + seed / 1000)][:, None]
        extras = {"intervention": moves[:, 0] > 0}
        positions = np.r_[0, moves.cumsum()][:, None] + seed / 20
        episodes.append(Episode(positions, moves, None, extras=extras, success=True))
    with pytest.warns(UserWarning, match="Left out 400 .* the policy had stalled"):
        policy = fit("bc", episodes, **SPACES, **ALL, updates=100, progress=False)
    assert policy.act(np.array([[0.2]]))[0, 0] > 0.005
