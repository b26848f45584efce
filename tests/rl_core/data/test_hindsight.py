import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from small_runs import mean_return, small, train_expert

from demoflow.rl_core import BitFlip, InputError, Transitions
from demoflow.rl_core.data.hindsight import HindsightReplay
from demoflow.rl_core.data.hindsight_config import Hindsight
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.goals import Goals

GENERATOR = np.random.default_rng(0)


def replay_of(episodes, strategy, capacity=100, fraction=1, n_bits=3):
    """Each episode is its states, its goal, and whether it ended. Bits are written as numbers."""

    def row(state, goal):  # achieved_goal, desired_goal, observation
        bits = [[int(bit) for bit in f"{number:0{n_bits}b}"] for number in (state, goal, state)]
        return np.array(bits, np.float32).reshape(1, -1)

    config = Hindsight(strategy=strategy, fraction=fraction)
    replay = HindsightReplay(capacity, 1, 0.5, config, Goals(BitFlip(n_bits)))
    for states, goal, ends in episodes:
        for t in range(1, len(states)):
            won = np.array([states[t] == goal])
            ended = np.array([ends and t == len(states) - 1])
            step = row(states[t - 1], goal), np.zeros(1, int), won * 1.0, row(states[t], goal)
            replay.store(Transitions(*step, won, ended))
    return replay


def outcomes(replay, row):
    """Every (goal, reward, discount) that sampling this row gives."""
    before, _, rewards, after, discounts = replay.gather(np.full(300, row), GENERATOR)
    goals = before[:, replay.goals.desired]
    np.testing.assert_equal(goals, after[:, replay.goals.desired])
    numbers = goals @ 2 ** np.arange(goals.shape[1])[::-1]
    return set(zip(numbers.tolist(), rewards.tolist(), discounts.tolist(), strict=True))


def test_termination_is_recomputed_with_the_reward():
    replay = replay_of([([0b000, 0b100, 0b110], 0b110, True)], "episode")
    assert outcomes(replay, 0) == {(0b100, 1, 0), (0b110, 0, 0.5)}
    assert outcomes(replay, 1) == {(0b100, 0, 0.5), (0b110, 1, 0)}  # a success, given another goal


def test_the_final_goal_is_the_last_state_even_of_one_step():
    replay = replay_of([([0, 1, 2, 3], 7, True), ([4, 5], 7, True)], "final")
    assert outcomes(replay, 0) == {(3, 0, 0.5)}
    assert outcomes(replay, 3) == {(5, 1, 0)}


@pytest.mark.parametrize("strategy", ["future", "episode", "final"])
def test_goals_stay_in_their_episode_once_the_buffer_wraps(strategy):
    episodes = [(range(11), 31, True), (range(11, 22), 31, True), (range(22, 25), 31, False)]
    replay = replay_of(episodes, strategy, capacity=15, n_bits=5)
    reached = [[8, 9, 10], list(range(12, 22)), [23, 24]]  # by the rows that are still held
    rows = iter(range(7, 22))
    for states in reached:
        for t in range(len(states)):
            expected = {"future": states[t:], "episode": states, "final": states[-1:]}[strategy]
            assert {goal for goal, _, _ in outcomes(replay, next(rows))} == set(expected)


def test_goals_come_from_the_same_env():
    replay = HindsightReplay(9, 3, 0.5, Hindsight(strategy="episode"), Goals(BitFlip(1)))
    for t in range(5):
        rows, ended = np.zeros((3, 3), np.float32), np.array([t == 2, False, t == 3])
        replay.store(Transitions(rows, np.zeros(3), np.zeros(3), rows, ended & False, ended))
    found = [set(replay.goal_rows(np.full(99, row), GENERATOR).tolist()) for row in (6, 12, 7, 8)]
    assert found == [{6}, {9, 12}, {7, 10, 13}, {8, 11}]


def test_the_other_samples_keep_their_goal_and_all_get_the_offset():
    replay = replay_of([([0, 1], 7, True)], "final", fraction=0.5)
    replay.reward_offset = -1
    assert outcomes(replay, 0) == {(7, -1, 0.5), (1, 0, 0)}


@pytest.mark.parametrize(("her", "low", "high"), [(True, 0.9, 1), (False, 0, 0.2)])
def test_only_hindsight_solves_ten_bits(her, low, high):
    env = EnvConfig(id="BitFlip", kwargs={"n_bits": 10})
    settings = {"max_steps": 8_000, "hidden": (128,), "batch_size": 128, "replay_size": 8_000}
    settings |= {"lr": 3e-3, "gap": 0, "reward_offset": -1, "updates_per_round": 5}
    expert = train_expert(small("dqn", her=her, **settings), env, seed=0)
    assert low <= mean_return(env, expert.policy, 200) <= high


def test_an_env_without_the_goal_interface_is_refused():
    with pytest.raises(InputError, match="achieved_goal"):
        Goals(gym.make("CartPole-v1"))


def test_bit_flip_keeps_its_rules():
    check_env(gym.make("BitFlip", n_bits=4).unwrapped, skip_render_check=True)
    env = BitFlip(2)
    for seed in range(20):
        seen, _ = env.reset(seed=seed)
        *others, last = np.flatnonzero(seen["observation"] != seen["desired_goal"])
        assert all(env.step(bit)[1:] == (0, False, False, {"is_success": False}) for bit in others)
        assert env.step(last)[1:] == (1, True, False, {"is_success": True})
    env = BitFlip(20)
    env.reset(seed=0)
    assert [env.step(0)[3] for _ in range(20)] == [False] * 19 + [True]


class Cliff(BitFlip):
    """Flipping the last bit is a crash, which its goal methods know nothing of."""

    def step(self, action):
        seen, reward, terminated, truncated, info = super().step(action)
        crashed = action == self.n_bits - 1
        return seen, reward - 5 * crashed, terminated or crashed, truncated, info


def test_an_expert_learns_what_a_crash_costs_from_new_goals_alone():
    gym.register("Cliff-v0", lambda: Cliff(2), max_episode_steps=2)
    config = small("dqn", her={"fraction": 1, "strategy": "final"}, max_steps=1600, gap=0)
    expert = train_expert(config, EnvConfig(id="Cliff-v0"), seed=0)
    expert.policy.load_state_dict(expert.snapshots[-1]["weights"])
    seen = {"achieved_goal": [[0, 0]], "observation": [[0, 0]], "desired_goal": [[0, 1]]}
    rows = expert.policy.to_rows({name: np.array(bits, np.int8) for name, bits in seen.items()})
    assert expert.policy(rows)[0, 1].item() == pytest.approx(1 - 5, abs=0.2)


@pytest.mark.parametrize("change", [{"clip_rewards": True}, {"return_ends_at": "reward"}])
def test_hindsight_refuses_settings_that_rewrite_rewards_or_endings(change):
    with pytest.raises(ValueError, match=f"leave out {min(change)}"):
        small("dqn", her=True, **change)
