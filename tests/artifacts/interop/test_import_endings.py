"""Time-outs that a log flags as terminations, or not at all, in imports and in `fit`."""

import foreign_files as files
import gymnasium as gym
import numpy as np
import pytest
from foreign_files import imported, refused

from demoflow.rl_core import fit
from demoflow.rl_core.data.arrays import as_table

LENGTHS = [30, 12, 30, 30, 7, 30, 21, 30]
ENDINGS = ["truncated" if length == 30 else "terminated" for length in LENGTHS]


def flagged(lengths):
    return np.isin(np.arange(sum(lengths)), np.cumsum(lengths) - 1)


def one_flag(path, lengths, **changes):
    columns = {"terminals": flagged(lengths), "timeouts": None, "rewards": np.ones(sum(lengths))}
    return files.d4rl(path, lengths, **columns | changes)


def with_next(path, lengths, **changes):
    return one_flag(path, lengths, next_observations=files.counting(lengths) + 1, **changes)


def both_flags(path, lengths):
    return one_flag(path, lengths, timeouts=flagged(lengths))


def d3rlpy(path, lengths):
    return files.d3rlpy(path, lengths, **{f"terminated_{i}": True for i in range(len(lengths))})


@pytest.mark.parametrize("write", [one_flag, with_next, both_flags, d3rlpy])
def test_flags_that_pile_up_at_the_longest_length_are_time_outs(tmp_path, write):
    source = write(tmp_path / "a", LENGTHS)
    dataset = imported(source)
    assert (dataset.lengths.tolist(), dataset.endings.tolist()) == (LENGTHS, ENDINGS)
    assert "5 of its flags come after exactly 30 steps" in dataset.stderr
    assert dataset.provenance["sources"][0]["time_limit"] == 30
    assert set(imported(source, "--max-episode-steps", 31).endings) == {"terminated"}


@pytest.mark.parametrize(
    "lengths", [[1] * 20, [9, 10] * 20, [30, 40, 50] * 10, [8, 9, 10, 11] * 9, list(range(5, 40))]
)
def test_lengths_that_a_task_gives_by_itself_show_no_limit(tmp_path, lengths):
    assert set(imported(with_next(tmp_path / "a", lengths)).endings) == {"terminated"}


def test_episodes_with_a_final_reward_terminate_there(tmp_path):
    lengths = [10] * 30
    rewards = 5.0 * flagged(lengths) * (np.arange(300) < 50)  # few of them succeed
    source = with_next(tmp_path / "a", lengths, rewards=rewards)
    assert set(imported(source).endings) == {"terminated"}
    assert set(imported(with_next(tmp_path / "b", lengths)).endings) == {"truncated"}


def test_small_sources_show_their_limit_together(tmp_path):
    paths = [
        with_next(tmp_path / str(i), [length], rewards=np.full(length, i))
        for i, length in enumerate(LENGTHS)
    ]
    assert imported(paths).endings.tolist() == ENDINGS


@pytest.mark.parametrize("write", [files.imitation, files.stable_baselines])
@pytest.mark.parametrize("lengths", [[500, 20], [200, 20, 200, 200]])
def test_the_envs_limit_or_a_shorter_one_tells_time_outs(tmp_path, write, lengths):
    rows = sum(lengths) + len(lengths) * (write is files.imitation)
    starts = np.roll(flagged(lengths), 1)
    source = write(tmp_path / "a.npz", lengths, obs=np.zeros((rows, 4)), episode_starts=starts)
    endings = imported(source, "--env", "CartPole-v1").endings.tolist()
    assert endings == ["terminated" if length == 20 else "truncated" for length in lengths]


def test_d4rl_with_no_trace_of_its_time_outs_is_refused(tmp_path):
    source = one_flag(tmp_path / "a", LENGTHS, terminals=flagged(LENGTHS) & (np.arange(190) < 50))
    assert "--max-episode-steps" in refused(source, status=2)


def test_fit_values_a_timed_out_task_as_if_it_had_been_told():
    steps = sum(LENGTHS)
    seen = np.random.default_rng(0).normal(size=(steps, 2))
    arrays = {"observations": seen, "actions": seen / 9, "rewards": np.ones(steps)}
    timeouts = flagged(LENGTHS) & np.repeat(np.array(LENGTHS) == 30, LENGTHS)

    def actions(**flags):
        return fit("iql", arrays | flags, updates=5, hidden=[8], progress=False).act(seen).tolist()

    told = actions(terminals=flagged(LENGTHS) & ~timeouts, timeouts=timeouts)
    with pytest.warns(match="exactly 30 steps"):
        assert actions(terminals=flagged(LENGTHS)) == told
    assert actions(terminals=flagged(LENGTHS), timeouts=np.zeros(steps)) != told


def test_flat_arrays_with_no_timeouts_are_cut_at_the_resets():
    env, rows = gym.make("Pendulum-v1"), []
    env.action_space.seed(0)
    for seed in range(6):
        seen = env.reset(seed=seed)[0]
        for _ in range(200):
            following = env.step(action := env.action_space.sample())[0]
            rows.append((seen, action, following, False))
            seen = following
    names = ("observations", "actions", "next_observations", "terminals")
    arrays = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    cuts = list(range(0, 1201, 200))
    assert as_table(arrays).step_offsets.tolist() == cuts
    del arrays["next_observations"]
    with pytest.warns(match="every 200 steps"):
        table = as_table(arrays)
    assert (table.step_offsets.tolist(), set(table.endings)) == (cuts, {"truncated"})
    first = {name: values[:200] for name, values in arrays.items()}
    assert as_table(first).endings.tolist() == ["unknown"]


def test_flat_arrays_that_stay_at_a_goal_are_cut_at_their_timeouts():
    step = np.arange(90) % 30
    arrays = {"observations": step[:, None], "actions": step / 30, "terminals": step > 9}
    with pytest.warns(match="stays set"):
        assert as_table(arrays | {"timeouts": step == 29}).step_offsets.tolist() == [0, 30, 60, 90]
