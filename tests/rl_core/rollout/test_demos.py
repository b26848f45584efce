from itertools import chain

import numpy as np
import psutil
import pytest
from small_runs import probe, small

from demoflow.rl_core.base import seeds
from demoflow.rl_core.base.errors import DemoflowError, StageError
from demoflow.rl_core.base.packing import Packer
from demoflow.rl_core.base.policy import RandomPolicy
from demoflow.rl_core.base.spaces import concatenate
from demoflow.rl_core.envs import pool as pools
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.nets.actor_critic import ActorCritic
from demoflow.rl_core.rollout.demos import Recorder, nearest_snapshot, record
from demoflow.rl_core.rollout.demos_config import DemosConfig
from demoflow.rl_core.rollout.replaying import Replayer
from demoflow.rl_core.training.collector import Collector


class Always(RandomPolicy):
    def __init__(self, pool, action):
        super().__init__(pool.observation_space, pool.action_space)
        self.action, self.told = np.asarray(action, pool.action_space.dtype), []

    def act(self, observations, envs=None):
        return np.stack([self.action] * len(observations))

    def observe(self, actions, rewards, envs=None):
        self.told += actions.tolist()


def recorded(pool, teacher, seed=0, **settings):
    recorder = Recorder(pool, teacher, DemosConfig(**settings), seed)
    return [episode for batch in recorder.batches() for episode in batch]


def network(pool):
    return ActorCritic(pool.observation_space, pool.action_space, (), (), "tanh")


def test_a_pendulum_episode_is_truncated_and_keeps_its_last_observation():
    with EnvPool(EnvConfig(id="Pendulum-v1")) as pool:
        (episode,) = record(pool, Always(pool, [1]), [3])
        pool.reset([0], [3])
        steps = [pool.step([0], action[None]) for action in episode.actions]
    assert (len(episode.observations), len(episode.rewards), episode.seed) == (201, 200, 3)
    assert (episode.truncated, episode.terminated) == (True, False)
    assert np.array_equal(episode.observations[1:], [step.observations[0] for step in steps])


def test_episodes_of_different_lengths_side_by_side_stay_whole():
    with EnvPool(probe("Counter", lengths=(3, 5))) as pool:
        episodes = record(pool, Always(pool, 1), [0, 1, 2])
    for episode, length in zip(episodes, [3, 5, 3], strict=True):
        assert episode.observations[:, 0].tolist() == list(range(length + 1))
        assert episode.rewards.tolist() == list(range(1, length + 1))
        assert episode.terminated


def test_an_experts_restarts_make_no_false_transition():
    with EnvPool(probe("Counter", lengths=(3, 5), max_episode_steps=4)) as pool:
        collector = Collector(pool, network(pool), small("ppo", num_envs=4), seed=0)
        transitions, returns = zip(
            *[collector.step(np.zeros(4, int)) for _ in range(20)], strict=True
        )
    before, _, _, after, terminated, ended = map(np.concatenate, zip(*transitions, strict=True))
    assert np.array_equal(after, before + 1)
    assert set(after[terminated, 0]) == {3}
    assert set(after[ended & ~terminated, 0]) == {4}
    assert {value for values in returns for value in values} == {1 + 2 + 3, 1 + 2 + 3 + 4}


def test_each_level_records_just_enough_whole_episodes_for_its_share():
    with EnvPool(probe("Counter", lengths=(3, 5))) as pool:
        mix = [{"share": 3}, {"checkpoint": 0}]
        episodes = recorded(
            pool, lambda level: Always(pool, 1 + level.checkpoint), steps=200, mix=mix
        )
    for action, quota in [(2, 150), (1, 50)]:
        lengths = [len(episode) for episode in episodes if episode.actions[0] == action]
        assert sum(lengths[:-1]) < quota <= sum(lengths)
    assert len({episode.seed for episode in episodes}) == len(episodes)
    assert all(episode.seed in seeds.DEMOS and not episode.extras for episode in episodes)


def test_discrete_noise_replaces_actions_and_the_intended_ones_are_kept():
    with EnvPool(probe("Counter", lengths=(50,))) as pool:
        teacher = Always(pool, 2)
        episodes = recorded(pool, lambda _: teacher, steps=4000, mix=[{}, {"noise": 0.6}])
    actions = np.concatenate([episode.actions for episode in episodes])
    assert set(actions[:2000]) == {2}
    assert np.bincount(actions[2000:]) / 2000 == pytest.approx([0, 0.2, 0.6, 0.2], abs=0.04)
    assert all((episode.extras["intended_actions"] == 2).all() for episode in episodes)
    assert sorted(teacher.told) == sorted(actions)  # a DT teacher must hear what was played


def test_continuous_noise_is_in_half_ranges_and_stays_in_bounds():
    with EnvPool(probe("Counter", lengths=(50,), continuous=True)) as pool:
        episodes = recorded(pool, lambda _: Always(pool, [0, 2]), steps=2000, mix=[{"noise": 0.1}])
    actions = np.concatenate([episode.actions for episode in episodes])
    assert actions[:, 0].std() == pytest.approx(0.2, abs=0.02)
    assert actions[:, 1].min() < actions[:, 1].max() == 2
    assert all((episode.extras["intended_actions"] == [0, 2]).all() for episode in episodes)


def test_a_teachers_columns_belong_to_the_observation_it_acted_on():
    with EnvPool(probe("Counter")) as pool:
        teacher = network(pool)
        episodes = recorded(pool, lambda _: teacher, steps=20)
    for episode in episodes:
        expected = teacher.teach(episode.observations[:-1])
        for name in ("logits", "values"):
            np.testing.assert_allclose(episode.extras[name], expected[name], atol=1e-6)


@pytest.mark.parametrize(("checkpoint", "index"), [(0, 1), (0.45, 2), (1, 0)])
def test_a_checkpoint_is_a_share_of_the_way_from_worst_to_best(checkpoint, index):
    assert nearest_snapshot([-200, -1200, -700], -150, checkpoint) == index


def played_at_random(pool, count):
    policy = RandomPolicy(pool.observation_space, pool.action_space)
    episodes = record(pool, policy, range(count))
    return episodes, {
        "seeds": np.arange(count),
        "lengths": np.array([len(episode) for episode in episodes]),
        "returns": np.array([episode.total_reward for episode in episodes]),
        "actions": Packer(pool.action_space).pack(concatenate([e.actions for e in episodes])),
    }


@pytest.mark.parametrize(("steps", "count"), [(None, 5), (8, 2), (9, 3)])
def test_a_replay_gives_the_first_episodes_as_they_were_played(steps, count):
    with EnvPool(probe("Panel").model_copy(update={"action_mask": True})) as pool:
        episodes, played = played_at_random(pool, 5)
        again = list(chain(*Replayer(pool, played, 2, steps).batches()))
    np.testing.assert_equal(list(map(vars, again)), list(map(vars, episodes[:count])))


@pytest.mark.parametrize(
    ("column", "change", "message"),
    [
        ("returns", 1, "seed 0 had a return of 7 in 3 steps, and now has 6 in 3"),
        ("seeds", 1, "seed 1 had a return of 6 in 3 steps, and now has 15 in 5"),
    ],
)
def test_an_env_that_does_not_repeat_gives_no_replay(column, change, message):
    with EnvPool(probe("Counter")) as pool:
        played = played_at_random(pool, 2)[1]
        played[column] += change
        with pytest.raises(StageError, match=message):
            list(Replayer(pool, played, 16).batches())


class Sloppy(RandomPolicy):
    """Right on Cue when the episode's seed is a multiple of `period`."""

    def __init__(self, pool, period):
        super().__init__(pool.observation_space, pool.action_space)
        self.period = period

    def reset(self, envs=None, seeds=None):
        self.wrong = np.array(seeds) % self.period > 0

    def act(self, observations, envs=None):
        return ((observations[:, 0] > 0) ^ self.wrong[envs]).astype(int)


def test_episodes_are_split_exactly_and_say_how_they_went():
    mix = [{}, {"checkpoint": 0.5, "share": 2}]
    with EnvPool(probe("Cue")) as pool:
        episodes = recorded(pool, lambda _: Sloppy(pool, 2), episodes=20, mix=mix, num_envs=4)
    assert [e.source for e in episodes] == ["policy"] * 7 + ["policy, checkpoint = 0.5"] * 13
    assert [e.success for e in episodes] == [e.seed % 2 == 0 for e in episodes]


@pytest.mark.parametrize("amount", [{"episodes": 9}, {"steps": 17}])
def test_only_successful_episodes_count(amount):
    with EnvPool(probe("Cue")) as pool:
        episodes = recorded(pool, lambda _: Sloppy(pool, 5), successful=True, **amount)
    assert [(e.success, e.total_reward) for e in episodes] == [(True, 1)] * 9


@pytest.mark.parametrize(
    ("env", "message"),
    [("Cue", r"Only 0 of 1\d\d episodes succeeded"), ("Tally", "gave neither in")],
)
def test_a_recording_that_would_never_end_is_stopped(env, message):
    with EnvPool(probe(env)) as pool, pytest.raises(DemoflowError, match=message):
        recorded(pool, lambda _: Sloppy(pool, 2**31), successful=True)


def test_an_env_that_reports_no_success_records_none():
    with EnvPool(probe("Tally")) as pool:
        assert record(pool, Always(pool, 1), [0])[0].success is None


def test_a_long_recording_moves_to_subprocesses_and_stays_the_same(monkeypatch):
    monkeypatch.setattr(pools, "SLOW_STEP_SECONDS", 0)
    monkeypatch.setattr(pools, "usable_cores", lambda: 2)
    with EnvPool(EnvConfig(id="Pendulum-v1", max_episode_steps=5)) as pool:
        here, before = record(pool, Always(pool, [1]), range(3)), psutil.Process().children()
        pool.use_spare_cores(10**9)
        elsewhere = record(pool, Always(pool, [1]), range(3))
        assert len(set(psutil.Process().children()) - set(before)) == 2
    np.testing.assert_equal(list(map(vars, elsewhere)), list(map(vars, here)))
