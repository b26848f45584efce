from functools import cache

import numpy as np
import pytest
import slider
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from small_runs import (
    Checkpoints,
    mean_return,
    probe,
    random_demos,
    small,
    train_expert,
    train_student,
    validated_once,
)

from demoflow.artifacts import load_policy, save_policy
from demoflow.artifacts.interop.onnx_export import export_onnx
from demoflow.rl_core.algorithms import EXPERTS, policy_kind
from demoflow.rl_core.base import seeds
from demoflow.rl_core.base.episode import EpisodeTable
from demoflow.rl_core.base.monitor import warnings_to
from demoflow.rl_core.base.policy import RandomPolicy
from demoflow.rl_core.base.spaces import take
from demoflow.rl_core.data.init import Init
from demoflow.rl_core.data.mixture import Demos
from demoflow.rl_core.data.training_data import TrainingData
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.finetuning.config import FinetuneConfig
from demoflow.rl_core.finetuning.critics import inherited_critics
from demoflow.rl_core.finetuning.loop import finetune
from demoflow.rl_core.finetuning.residual import with_residual
from demoflow.rl_core.finetuning.safeguards import CollapseGuard, is_better
from demoflow.rl_core.finetuning.transitions import Trajectory, n_step_targets
from demoflow.rl_core.rollout.demos import record
from demoflow.rl_core.rollout.rollouts import evaluate
from demoflow.rl_core.rollout.tasks import Task
from demoflow.rl_core.students.iql import IQL
from demoflow.rl_core.students.td3bc import TD3BC
from demoflow.rl_core.usercode.memo import memoized_lookups

QUICK = {"max_steps": 3000, "updates": 800, "batch_size": 64, "lr": 3e-3, "actor_lr": 1e-3}
QUICK |= {"actor_hidden": (32,), "critic_hidden": (32, 32), "gamma": 0.9, "tau": 0.1}
STARTS = {
    "plain": ("bc", {}),
    "chunked": ("bc", {"history": 2, "horizon": 3, "execute": 2}),
    "relative": ("bc", {"horizon": 2, "relative_to": "[0]"}),
    "recurrent": ("bc", {"recurrent": True, "lstm_size": 4}),
    "flow": ("flow-matching", {"updates": 300, "flow_steps": 2, "noise_scale": 0.3}),
    "discrete": ("bc", {}),
}


def slider_env(**kwargs):
    return EnvConfig(id=f"{slider.__file__}:Slider", kwargs=kwargs)


@memoized_lookups()
def demos_of(env, act):
    with EnvPool(env) as pool:
        spaces = pool.observation_space, pool.action_space
        teacher = RandomPolicy(*spaces)
        teacher.act = lambda seen, envs=None: np.array([act(row) for row in seen])
        return EpisodeTable.of(record(pool, teacher, range(100, 130)), *spaces)


@cache
def clone(name, act=None):
    algo, settings = STARTS[name]
    env = slider_env(discrete=name == "discrete")
    demos = demos_of(env, act or (slider.poor_discrete if name == "discrete" else slider.poor))
    return env, demos, train_student(validated_once(algo, **settings), demos, 0).policy


@memoized_lookups()
def tune(env, demos, start, monitor=None, score="success", critics=None, **changes):
    monitor = monitor or Checkpoints()
    init = Init(start, policy_kind(start), True, critics or {})
    config, datasets = FinetuneConfig(**QUICK | changes), [Demos(demos)] if demos else []
    with warnings_to(monitor):
        return finetune(config, init, datasets, [Task("", env)], 0, "cpu", monitor, score)


@cache
def tuned(name):
    return tune(*clone(name))


@memoized_lookups()
def success(env, policy):
    with EnvPool(env) as pool:
        return evaluate(pool, policy, range(200)).success_rate


@pytest.mark.parametrize("name", STARTS)
def test_each_kind_of_start_gets_better_than_its_demos(name):
    env, _, start = clone(name)
    assert success(env, start) < 0.7 and success(env, tuned(name).policy) > 0.9
    assert tuned(name).metrics["env_steps"] == 3000


def test_mixed_actions_improve_and_keep_to_their_mask():
    env = probe("Panel").model_copy(update={"action_mask": True})  # which raises at a masked one
    demos = random_demos(env, 20)
    start = train_student(validated_once("bc"), demos, 0).policy
    result = tune(env, demos, start, score="return", gamma=0, max_steps=2000, updates=400)
    assert mean_return(env, start) < 11 and mean_return(env, result.policy) > 14


CAMERA = Dict(image=Box(0, 255, (16, 16, 3), np.uint8), place=Box(-1, 1, (2,)))


@pytest.mark.parametrize(
    ("algo", "settings", "actions"),
    [
        ("bc", {"history": 2, "image_size": (8, 8), "channels": (2, 2, 2)}, MultiDiscrete([2, 3])),
        ("iql", {"channels": (2, 2, 2)}, Box(-np.inf, np.inf, (2,))),
        ("dqn", {"max_steps": 128, "channels": (2, 2, 2)}, Discrete(3, start=1)),
        ("ppo", {"max_steps": 128, "channels": (2, 2, 2)}, Box(2, 6, (1,))),
        ("sac", {"max_steps": 128}, Box(2, 6, (1,))),
    ],
)
def test_a_residual_starts_as_its_base_acts_and_trains_on_any_spaces(algo, settings, actions):
    seen = CAMERA["place"] if algo == "sac" else CAMERA
    env, config = (
        probe("AnySpaces", observation_space=seen, action_space=actions),
        small(algo, **settings),
    )
    demos = random_demos(env, 10)
    start = (
        train_expert(config, env, 0) if algo in EXPERTS else train_student(config, demos, 0)
    ).policy
    rows = take(demos.observations, np.arange(8))
    assert np.allclose(with_residual(start, policy_kind(start), (4,)).act(rows), start.act(rows))
    short = {"score": "return", "max_steps": 30, "updates": 8, "validation": {"episodes": 10}}
    assert tune(env, demos, start, **short).metrics["updates"] == 8


def test_it_learns_from_success_unless_the_score_is_the_return():
    """The env pays for each step, and a success ends it, as in Push-T."""
    env, start = slider_env(pay=1.0), clone("plain")[2]
    assert success(env, tune(env, None, start, score="max_reward").policy) > 0.9
    assert success(env, tune(env, None, start, score="return").policy) < success(env, start)


def test_it_learns_from_success_where_the_rewards_say_nothing():
    env = slider_env(pay=0.0)
    assert success(env, tune(env, None, clone("plain")[2], score="return").policy) > 0.9


def test_a_constant_in_the_rewards_does_not_stop_it():
    env = EnvConfig(id=f"{slider.__file__}:Endless", max_episode_steps=8)
    start = clone("plain")[2]
    result = tune(env, None, start, score="return", updates=400)
    assert mean_return(env, result.policy) > mean_return(env, start) + 0.5


def test_rewards_do_not_matter_where_it_learns_from_success():
    _, demos, start = clone("plain")
    other = tune(slider_env(pay=7.0), demos, start).policy.state_dict()
    torch.testing.assert_close(other, tuned("plain").policy.state_dict(), rtol=0, atol=0)


def test_a_training_that_goes_wrong_is_held_back_and_gives_its_start(monkeypatch):
    env, demos, start = clone("plain", slider.good)
    right = Trajectory.rewarded_for  # and now it is paid for failing
    monkeypatch.setattr(Trajectory, "rewarded_for", lambda self, s, g: right(self, ~s, g))

    def curve_and_result():
        result = tune(env, demos, start, monitor := Checkpoints())
        assert "so the start is kept" in monitor.warnings[0] and result.metrics["kept"] == "start"
        return [v for _, name, v in monitor.points if name == "training_success"], result

    guarded, result = curve_and_result()
    torch.testing.assert_close(result.policy.state_dict(), start.state_dict(), rtol=0, atol=0)
    assert result.metrics["lowest_training_success"] == min(guarded) and result.metrics["falls"]
    monkeypatch.setattr(CollapseGuard, "_is_below", lambda *_: False)
    unguarded, _ = curve_and_result()
    assert np.mean(unguarded[2:]) < 0.6 and min(guarded) > 0.7


def test_no_episode_of_the_evaluation_is_used_and_the_budget_is_kept(monkeypatch):
    resets, reset = [], EnvPool.reset
    monkeypatch.setattr(EnvPool, "reset", lambda *a: resets.extend(a[2]) or reset(*a))
    start = clone("plain")
    resets.clear()
    metrics = tune(*start, max_steps=101, updates=4).metrics
    assert all(seed in seeds.TRAINING or seed in seeds.VALIDATION for seed in resets)
    assert sum(seed in seeds.VALIDATION for seed in resets) == 2 * metrics["validation_episodes"]
    assert (metrics["env_steps"], metrics["updates"]) == (101, 4)


def test_a_worse_policy_is_rarely_taken_for_a_better_one():
    generator = np.random.default_rng(0)

    def kept(start, new):
        gains = 1.0 * (generator.random(100) < new) - (generator.random(100) < start)
        looks = (is_better(gains[:n], gains[:n], n == 100) for n in (20, 40, 80, 100))
        return next(verdict for verdict in looks if verdict is not None)

    assert sum(kept(0.6, 0.5) for _ in range(300)) <= 3
    assert sum(kept(0.6, 0.9) for _ in range(100)) == 100
    assert is_better([1, 1, 0, 1] * 5, [-0.2, -0.3] * 10, last_look=True) is False
    assert is_better([1, 1, 0, 1] * 5, [0.1, -0.09] * 10, last_look=False) is None


class SavesOnce(Checkpoints):
    def checkpoint_due(self):
        return self.state is None and self.done > 300


@pytest.mark.parametrize("name", ["flow", "discrete"])
def test_it_resumes_exactly(name):
    short = {"max_steps": 900, "updates": 300}
    unbroken = tune(*clone(name), first := SavesOnce(), **short)
    resumed = tune(*clone(name), second := Checkpoints(state=first.state), **short)
    step = resumed.metrics["resumed_from"]
    assert second.points == [point for point in first.points if point[0] > step] != []
    assert all(resumed.metrics[k] == v for k, v in unbroken.metrics.items() if k != "train_seconds")
    ours, theirs = resumed.policy.state_dict(), unbroken.policy.state_dict()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["flow", "discrete"])
def test_the_result_is_stored_and_exported_like_any_policy(name, tmp_path):
    env, policy = clone(name)[0], tuned(name).policy
    save_policy(policy, tmp_path / "policy")
    loaded = load_policy(tmp_path / "policy")
    assert policy_kind(loaded).startswith("residual")
    assert success(env, loaded) == success(env, policy)
    assert export_onnx(loaded, tmp_path / "policy.onnx")["largest_difference"] < 1e-4


def test_a_fine_tuned_policy_goes_on_from_its_residual():
    env, demos, _ = clone("plain")
    tune(env, demos, tuned("plain").policy, monitor := Checkpoints(), max_steps=1000, updates=200)
    assert min(value for _, name, value in monitor.points if name == "training_success") > 0.8


@pytest.mark.parametrize(
    ("learner", "settings"), [(TD3BC, {}), (TD3BC, {"layer_norm": True}), (IQL, {})]
)
def test_an_offline_students_critics_go_on_with_their_values(learner, settings):
    env, demos = slider_env(), random_demos(slider_env(), 20)
    config = small(learner.__name__.lower(), **settings)
    offline = learner(config, data := TrainingData(demos, config, 0))
    policy = with_residual(offline.policy, "mlp", (4,))
    rows, actions = (data.batch(0)[name] for name in ("observations", "actions"))
    q = offline.critic(offline.critic.encoder(rows), actions) - offline.critic.offset
    theirs = (q + offline.start_value) / offline.reward_scale
    critics = inherited_critics(policy, offline.kept_tensors())
    ours = critics(policy.actor, *policy.proposals(rows), actions[:, None])
    torch.testing.assert_close(ours, theirs)
    short = {"score": "return", "max_steps": 50, "updates": 2, "validation": {"episodes": 10}}
    result = tune(env, demos, offline.policy, critics=offline.kept_tensors(), **short)
    assert result.metrics["critics"] == "the init's"


def test_targets_sum_n_rewards_and_bootstrap_unless_terminated():
    rewards = np.array([1.0, 2, 4])
    sums, later, discounts = n_step_targets(rewards, False, 0.5, 2)
    assert [x.tolist() for x in (sums, later, discounts)] == [
        [2, 4, 4],
        [2, 3, 3],
        [0.25, 0.25, 0.5],
    ]
    assert n_step_targets(rewards, True, 0.5, 2)[2].tolist() == [0.25, 0, 0]


def test_a_success_is_worth_1_whether_it_ends_the_episode_or_is_held():
    def value(*successes):
        episode = Trajectory(None, None, None, False).rewarded_for(np.array(successes, bool), 0.5)
        return n_step_targets(episode.rewards, episode.terminated, 0.5, 9)[0][0]

    assert value(0, 1) == value(0, 1, 1, 1) == 0.5 and value(0, 1, 0, 0) == 0.25
