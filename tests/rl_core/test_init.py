"""`fit(…, init=…)`: the student starts as its init acts, and goes on to learn the new demos."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from small_runs import SETTINGS, Checkpoints, cue_demos, probe, small, train_expert, train_student

from demoflow.artifacts import load_policy, save_policy
from demoflow.rl_core import Episode, InputError, Schema, fit
from demoflow.rl_core.algorithms import policy_kind
from demoflow.rl_core.data.init import Init
from demoflow.rl_core.data.mixture import Demos

SEEN = np.random.default_rng(0).uniform(-1, 1, (400, 2)).astype(np.float32)
FROZEN = {"updates": 2, "lr": 1e-12, "progress": False, "validation": {"every": 2}}
QUICK = {"updates": 300, "lr": 1e-2, "batch_size": 32, "progress": False}
QUICK |= {"validation": {"every": 300}}
BRIEF = QUICK | {"updates": 20, "validation": {"every": 20}}
OWN = """
from torch import nn
from demoflow.rl_core import MLPPolicy, Supervised, SupervisedConfig, imitation_metrics

def encoder(space):
    return nn.Linear(space.shape[0], 5)

class Cloning(Supervised):
    class Config(SupervisedConfig):
        hidden: tuple[int, ...] = (3,)
        fits: bool = True

    def __init__(self, config, data):
        policy = MLPPolicy(data.observation_space, data.action_space, config.hidden)
        if config.fits:
            data.fit(policy)
        super().__init__(config, policy)

    def losses(self, batch):
        return imitation_metrics(self.policy, self.policy(batch["observations"]), batch)
"""


def arrays(seen=SEEN, actions=SEEN / 2, reward=1.0):
    timeouts = np.arange(len(seen)) % 20 == 19
    rewards = reward * (1 + SEEN[:, 0])
    return {"observations": seen, "actions": actions, "rewards": rewards, "timeouts": timeouts}


def named(seen, actions, names, **known):
    spaces = Box(-np.inf, np.inf, seen.shape[1:]), Box(-1, 1, (2,))
    schema = Schema.of(*spaces, names=names, **known)
    pieces = zip(np.split(seen, 20), np.split(actions, 20), strict=True)
    return [Episode(*piece, None, schema=schema) for piece in pieces]


def first_actions(policy, seen=SEEN[:16]):
    policy.reset(None, range(len(seen)))
    return policy.act(seen)


def start_from(policy, critics=None):
    return Init(policy, policy_kind(policy), True, critics or {})


@pytest.mark.parametrize(
    ("first", "settings", "then"),
    [
        ("bc", {"hidden": [8], "activation": "tanh"}, "bc"),
        ("bc", {"history": 3, "horizon": 4, "execute": 2, "relative_to": "[0:2]"}, "bc"),
        (
            "flow-matching",
            {"width": 8, "blocks": 1, "horizon": 2, "flow_steps": 2},
            "flow-matching",
        ),
        ("dt", {"width": 8, "context": 2, "best_return": False}, "dt"),
        ("bc", {"hidden": [8], "angles": "[0]"}, "iql"),
        ("iql", {"hidden": [8], "angles": "[0]"}, "bc"),
        ("bc", {"hidden": [8]}, "td3bc"),
        ("td3bc", {"hidden": [8]}, "cql"),
    ],
)
def test_it_starts_as_its_init_acts_and_leaves_that_unchanged(first, settings, then):
    init = fit(first, arrays(), **BRIEF, **settings)
    before, shifted = copy.deepcopy(init.state_dict()), arrays(SEEN / 2 + 0.4, SEEN / 4)
    frozen = FROZEN | ({"actor_lr": 1e-12} if then == "cql" else {})
    still = fit(then, shifted, init=init, **frozen)
    still.target_return = init.target_return = 20  # a DT's default follows its demos
    assert first_actions(still) == pytest.approx(first_actions(init), abs=1e-5)
    moved = fit(then, shifted, init=init, **BRIEF)
    assert first_actions(moved) != pytest.approx(first_actions(init), abs=1e-3)
    torch.testing.assert_close(init.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("expert", "continuous", "algo"),
    [
        ("dqn", False, "cql"),
        ("ppo", False, "distill"),
        ("ppo", True, "dagger"),
        ("sac", True, "cql"),
    ],
)
def test_it_starts_from_an_expert(expert, continuous, algo):
    env, demos = probe("Cue", continuous=continuous), cue_demos(continuous)
    teacher = train_expert(small(expert, max_steps=128), env, 0).policy
    own = {"actor_lr": 1e-12} if continuous and algo == "cql" else {}
    own |= {"rounds": 1, "labels_per_round": 8} if algo == "dagger" else {}
    config = type(small(algo))(updates=2, lr=1e-12, **own)
    student = train_student(config, demos, 0, env, expert=teacher, init=start_from(teacher)).policy
    seen = demos.observations[:16]
    assert first_actions(student, seen) == pytest.approx(first_actions(teacher, seen), abs=1e-5)


@pytest.mark.parametrize(
    ("first", "settings", "then", "given", "message"),
    [
        ("bc", {"hidden": [8]}, "bc", {"hidden": [128, 128]}, r"hidden: .* has \(8,\). Remove"),
        ("bc", {}, "bc", {"horizon": 4}, "horizon: .* no such setting"),
        ("bc", {"horizon": 2}, "bc", {"execute": 3}, r"at most horizon \(2\)"),
        ("bc", {"horizon": 2}, "iql", {}, "only feed-forward .* several steps"),
        ("bc", {}, "dt", {}, "'dt' trains only dt policies"),
        ("bc", {}, "cql", {}, "squash = true"),
        ("bc", {}, "bc", {"normalize": False}, "normalisers come with the init"),
    ],
)
def test_what_does_not_suit_the_init_is_refused(first, settings, then, given, message):
    init = fit(first, arrays(), **FROZEN, **settings)
    with pytest.raises(InputError, match=message):
        fit(then, arrays(), init=init, **FROZEN, **given)


def test_demos_are_aligned_to_the_init_by_name_or_refused():
    names = {"observation": ["x", "y"], "action": ["u", "v"]}
    init = fit("bc", named(SEEN, SEEN / 2, names, rate=30), **FROZEN)
    reverse = {part: order[::-1] for part, order in names.items()}
    ours, theirs = (
        fit("bc", demos, init=init, **BRIEF | {"validation": {"fraction": 0}})
        for demos in (
            named(SEEN, SEEN / 2, names),
            named(SEEN[:, ::-1], SEEN[:, ::-1] / 2, reverse),
        )
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert theirs.schema == init.schema
    with pytest.raises(InputError, match="The init has y, but the dataset 'demos' has only: x, z"):
        fit("bc", named(SEEN, SEEN / 2, names | {"observation": ["x", "z"]}), init=init, **FROZEN)
    with pytest.raises(InputError, match="10 Hz, and the init at 30 Hz"):
        fit("bc", named(SEEN, SEEN / 2, names, rate=10), init=init, **FROZEN)


def test_a_discrete_action_that_the_init_lacks_is_refused():
    init = fit("bc", arrays(actions=np.arange(400) % 2), action_space=Discrete(2), **FROZEN)
    with pytest.raises(InputError, match=r"'action' holds 2, .* Discrete\(2\).* without init"):
        fit("bc", arrays(actions=np.arange(400) % 3), action_space=Discrete(3), init=init, **FROZEN)


@pytest.mark.parametrize("settings", [{}, {"horizon": 2}, {"squash": True}], ids=str)
def test_it_learns_actions_beyond_the_inits_bounds_and_scale(settings):
    locked = SEEN * [0.1, 0]
    init = fit("bc", arrays(actions=locked), action_space=Box(-0.1, 0.1, (2,)), **QUICK, **settings)
    with pytest.warns(UserWarning, match="beyond the init's reach"):
        policy = fit("bc", arrays(actions=SEEN * 30), init=init, **QUICK)
    assert np.abs(first_actions(policy) - SEEN[:16] * 30).mean() < 2


def test_offsets_stay_as_they_were_in_another_region():
    settings = {"horizon": 2, "relative_to": "[0:2]", "normalize": False}
    init = fit("bc", arrays(SEEN, SEEN + 0.1 * SEEN[::-1]), **FROZEN, **settings)
    still = fit("bc", arrays(SEEN + 9, SEEN + 9 + 0.1 * SEEN[::-1]), init=init, **FROZEN)
    assert first_actions(still) == pytest.approx(first_actions(init), abs=1e-5)


@pytest.mark.parametrize("unit", [1e-4, 1e3])
def test_it_learns_from_an_input_that_was_constant(unit):
    init = fit("bc", arrays(SEEN * [1, 0]), **BRIEF)
    new = arrays(SEEN * [1, unit])
    old_seen, still = SEEN[:16] * [1, 0], fit("bc", new, init=init, **FROZEN)
    assert still.act(old_seen) == pytest.approx(init.act(old_seen), abs=1e-5)
    assert np.abs(fit("bc", new, init=init, **QUICK).act(SEEN * [1, unit]) - SEEN / 2).mean() < 0.02


def test_inputs_far_from_the_inits_are_not_clipped_away():
    init, shifted = fit("bc", arrays(), **BRIEF), SEEN * np.float32([30, 1])
    with pytest.warns(UserWarning, match=r"observation\[0\] lies 5\d deviations"):
        policy = fit("bc", arrays(shifted), init=init, **QUICK)
    assert np.abs(policy.act(shifted) - SEEN / 2).mean() < 0.04  # clipped, it is 0.08 at best
    with pytest.raises(InputError, match=r"Convert .* to the init's unit"):
        fit("bc", arrays(SEEN * 1000), init=init, **FROZEN)


@pytest.mark.parametrize("factor", [np.pi / 180, 180 / np.pi])
def test_another_unit_is_refused_and_narrower_demos_are_not(factor):
    init = fit("bc", arrays(SEEN + 0.5), history=2, **FROZEN)
    with pytest.raises(InputError, match="degrees and the other radians"):
        fit("bc", arrays((SEEN + 0.5) * factor), init=init, **FROZEN)
    fit("bc", arrays(SEEN / 57 + 0.5), init=init, **FROZEN)


@pytest.mark.filterwarnings("ignore:.*beyond the init's reach")
def test_it_learns_a_joint_that_was_locked_with_its_command():
    locked, free = (np.float32(SEEN * [1, spread] + [0, 50]) for spread in (3e-5, 10))
    init = fit("bc", arrays(locked, locked), **FROZEN)
    policy = fit("bc", arrays(free, free), init=init, **QUICK)
    assert np.abs(policy.act(free) - free).mean() < 0.3


def test_a_transformer_aims_for_the_new_returns():
    init = fit("dt", arrays(), width=8, **FROZEN)
    policy = fit("dt", arrays(reward=2), init=init, **FROZEN)
    assert policy.target_return == pytest.approx(2 * init.target_return)
    assert policy.return_scale == init.return_scale
    with pytest.warns(UserWarning, match="exceed the init's return_scale"):
        policy = fit("dt", arrays(reward=100), init=init, **FROZEN)
    assert policy.return_scale == pytest.approx(100 * init.return_scale)


@pytest.mark.parametrize("algo", ["iql", "td3bc", "cql"])
def test_critics_go_on_in_their_own_reward_scale(algo):
    demos = cue_demos(continuous=True)
    first = train_student(small(algo, updates=5, jitter=0.1), demos, 0)
    own = {"actor_lr": 1e-12} if algo == "cql" else {}
    config = type(small(algo))(updates=1, lr=1e-12, tau=0, gamma=SETTINGS[algo]["gamma"], **own)
    init = start_from(first.policy, first.critics)
    second = train_student(config, replace(demos, rewards=2 * demos.rewards), 1, init=init)
    torch.testing.assert_close(second.critics, first.critics)
    with pytest.warns(UserWarning, match="critics are for another algorithm, size of rewards"):
        train_student(config, replace(demos, rewards=99 * demos.rewards), 1, init=init)


def test_a_folder_brings_its_code_if_that_is_trusted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(OWN)
    init = fit("bc", arrays(), encoder="mine.py:encoder", **FROZEN)
    save_policy(init, "first")
    (tmp_path / "mine.py").unlink()
    with pytest.raises(InputError, match="runs code of its own"):
        fit("iql", arrays(), init="first", **FROZEN)
    save_policy(fit("iql", arrays(), init=tmp_path / "first", trust=True, **FROZEN), "second")
    assert load_policy("second", trust=True).act(SEEN) == pytest.approx(init.act(SEEN), abs=1e-5)


def test_a_users_learner_starts_from_it_through_data_fit(tmp_path):
    (tmp_path / "cloning.py").write_text(OWN)
    algo, init = f"{tmp_path}/cloning.py:Cloning", fit("bc", arrays(), hidden=[8], **FROZEN)
    assert fit(algo, arrays(), init=init, **FROZEN).act(SEEN) == pytest.approx(init.act(SEEN))
    with pytest.raises(InputError, match=r"must call `data\.fit"):
        fit(algo, arrays(), init=init, fits=False, **FROZEN)
    with pytest.raises(InputError, match="Give it the same settings"):
        fit(algo, arrays(), init=fit("bc", arrays(), activation="tanh", **FROZEN), **FROZEN)


def test_a_resume_is_exact_with_shares_and_an_inits_critics():
    first = train_student(small("iql", updates=5), cue_demos(), 0)
    datasets = [Demos(cue_demos(), "old", 0.77), Demos(cue_demos(swapped=True), "new", 0.23)]

    def train(monitor):
        init = start_from(first.policy, first.critics)
        student = train_student(small("iql", updates=20), datasets, 1, monitor=monitor, init=init)
        return student.policy.state_dict(), student.critics

    unbroken = train(monitor := Checkpoints(save_at=7))
    torch.testing.assert_close(train(Checkpoints(state=monitor.state)), unbroken, rtol=0, atol=0)
