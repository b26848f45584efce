import gymnasium as gym
import numpy as np
import pytest
from small_runs import small, train_expert

from demoflow.rl_core import Transitions
from demoflow.rl_core.base.policy import RandomPolicy
from demoflow.rl_core.data.frame_replay import FrameReplay
from demoflow.rl_core.data.replay import Replay
from demoflow.rl_core.envs.atari import Atari, area_weights
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.making import env_details, make_env
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.experts.dqn import QPolicy
from demoflow.rl_core.rollout.rollouts import evaluate
from demoflow.rl_core.training.collector import Collector

ACTIONS = np.random.default_rng(0).integers(6, size=150)


def test_frames_ram_and_rewards_are_those_of_ales_own_env():
    ours = Atari(
        "pong", noop_max=0, observe=["pixels", "ram"], ram_bytes=[49, 54], ram_differences=1
    )
    theirs = gym.make("PongNoFrameskip-v4", obs_type="grayscale")
    theirs.reset(seed=0)
    before, total = ours.reset(seed=0)[0], 0
    assert (before["pixels"] == before["pixels"][0]).all()
    for action in ACTIONS:
        seen, reward, *_ = ours.step(action)
        frames = [theirs.step(action) for _ in range(4)]
        # 210 × 160 to 84 × 84 by area: each new pixel covers 5 × 40 of a 420 × 3360 picture.
        fine = np.maximum(frames[2][0], frames[3][0]).repeat(2, 0).reshape(84, 5, 160).mean(1)
        expected = fine.repeat(21, 1).reshape(84, 84, 40).mean(2)
        assert np.abs(seen["pixels"][-1] - expected).max() <= 0.502
        np.testing.assert_equal(seen["pixels"][:-1], before["pixels"][1:])
        ram = theirs.unwrapped.ale.getRAM()[[49, 54]]
        np.testing.assert_equal(seen["ram"], [*ram, *(ram - before["ram"][:2]).clip(-24, 24)])
        assert reward == sum(frame[1] for frame in frames)
        before, total = seen, total + reward
    assert total < 0 and np.allclose(area_weights(160).sum(1), 1)


def test_a_seed_repeats_its_game_and_sticky_actions_vary_it():
    env = Atari("pong", noop_max=0, repeat_action_probability=0.25, observe=["ram"])

    def game(seed):
        env.reset(seed=seed)
        return np.array([env.step(action)[0]["ram"] for action in ACTIONS[:60]])

    first, other = game(1), game(2)
    assert np.array_equal(first, game(1)) and not np.array_equal(first, other)


@pytest.mark.parametrize(("name", "sticky"), [("PongNoFrameskip-v4", 0), ("ALE/Pong-v5", 0.25)])
def test_the_protocol_is_stated(name, sticky):
    env = make_env(EnvConfig(id=name))
    details = env_details(env)
    assert (details["repeat_action_probability"], details["frameskip"]) == (sticky, 4)
    assert details["rom_md5"] == "60e0ea3cbe0913d39803477945e9e5ec"
    assert (env.observation_space.shape, env.action_space.n) == ((4, 84, 84), 6)


def test_breakout_is_scored_by_whole_games_and_learned_life_by_life():
    with EnvPool(EnvConfig(id="BreakoutNoFrameskip-v4", observe="ram")) as pool:
        spaces = pool.observation_space, pool.action_space
        twice = evaluate(pool, RandomPolicy(*spaces), [3, 3], num_envs=1)
        assert twice.returns[0] == twice.returns[1] and twice.lengths[0] == twice.lengths[1]
        assert pool.env.unwrapped.ale.lives() == 0

        config = small("dqn", num_envs=1, return_ends_at="life", clip_rewards=True)
        collector = Collector(pool, QPolicy(*spaces, (), (), False), config, seed=0)
        endings, returns = 0, []
        while not returns:
            step, returns = collector.step(np.ones(1, int))  # serve, and stand still
            endings += step.terminated[0]
        assert endings == 5


@pytest.mark.parametrize("algo", ["dqn", "ppo"])
def test_a_pixel_expert_trains_on_breakout(algo):
    env = EnvConfig(id="ALE/Breakout-v5", max_episode_steps=30)
    settings = {"max_steps": 96, "num_envs": 2, "batch_size": 8, "channels": (4, 4, 4)}
    settings |= {"return_ends_at": "life", "validation": {"episodes": 1, "confirm_episodes": 1}}
    first, last = train_expert(small(algo, **settings), env, seed=0).snapshots
    name = "encoder.parts.0.convolutions.0.weight"
    assert not first["weights"][name].equal(last["weights"][name])


@pytest.mark.parametrize("longest", [1, 3, 12])
def test_a_replay_of_single_frames_gives_what_a_replay_of_stacks_gives(longest):
    generator = np.random.default_rng(longest)
    frames, stacks = FrameReplay(40, 2, 0.5, 3, stack=4), Replay(100, 2, 0.5, 3)

    def pictures(count):
        return generator.integers(256, size=(2, count * 9), dtype=np.uint8)

    before = pictures(4)
    for _ in range(80):
        after = np.concatenate([before[:, 9:], pictures(1)], axis=1)
        over = generator.random(2) < 1 / longest
        cut = over | (generator.random(2) < 0.1)  # a lost life, after which the frames go on
        for replay in (frames, stacks):
            replay.store(Transitions(before, np.arange(2), np.ones(2), after, cut, cut))
        before = np.where(over[:, None], pictures(4), after)

        restored = FrameReplay(40, 2, 0.5, 3, stack=4)
        restored.load_state_dict(frames.state_dict())
        rows = restored.draw(generator, 50)
        np.testing.assert_equal(restored.gather(rows, generator), stacks.gather(rows, generator))
    assert frames.columns["frames"].shape == (48, 9) and "observations" not in frames.columns


def test_each_game_draws_its_stickiness_from_a_list():
    kwargs = {"repeat_action_probability": [0, 0.25]}
    env = make_env(EnvConfig(id="PongNoFrameskip-v4", kwargs=kwargs))
    drawn = [env.reset(seed=seed) and env.sticky for seed in (*range(6), *range(6))]
    assert set(drawn) == {0, 0.25} and drawn[:6] == drawn[6:]
