"""`demoflow data check`."""

from dataclasses import replace

import numpy as np
import pytest
from arm_demos import STEPS, arm_episode, as_video, in_radians, padded, with_steps, write
from gymnasium.spaces import Box, Discrete, Text
from projects import call

from demoflow.artifacts import DatasetWriter, open_dataset
from demoflow.rl_core.base.episode import Episode


def checked(path):
    outcome = call("data", "check", path, "--json")
    assert outcome.status == 0, outcome.stderr
    return outcome.json["episodes"]


def flags_of(path):
    return {episode["index"]: episode["flags"] for episode in checked(path) if episode["flags"]}


def held(episode, part, where):
    values = episode.observations[part].copy()
    values[where] = values[where][0]
    return replace(episode, observations=episode.observations | {part: values})


def acting(change):
    return lambda episode: replace(episode, actions=change(episode.actions))


def nudged(episode):
    noise = np.random.default_rng(0).normal(0, 0.002, (STEPS + 1, 3))
    return replace(episode, observations={"state": episode.observations["state"] + noise})


FAULTS = {
    "padded start": ("idle start", lambda e: padded(e, start=20)),
    "padded end": ("idle end", lambda e: padded(e, end=20)),
    "no movement": ("idle start", lambda e: with_steps(e, [0] * STEPS)),
    "held": ("pause", lambda e: with_steps(e, np.r_[:30, [30] * 30, 30:STEPS])),
    "cut out": ("jump", lambda e: with_steps(e, np.r_[:20, 45:STEPS])),
    "dead encoder": ("stuck joint", lambda e: held(e, "state", np.s_[:, 1])),
    "broken off": ("short", lambda e: with_steps(e, range(10))),
    "other units": ("other units", in_radians),
    "copy": ("duplicate", lambda e: arm_episode(1)),
    "noisy copy": ("duplicate", lambda e: nudged(arm_episode(12))),
    "trimmed copy": ("duplicate", lambda e: with_steps(arm_episode(12), range(15, 70))),
    "late": ("actions disagree", acting(lambda a: np.roll(a, 3, axis=0))),
    "scaled": ("actions disagree", acting(lambda a: 0.8 * a)),
    "swapped": ("actions disagree", acting(lambda a: a[:, [1, 0, 2]])),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_spoiled_episode_is_the_worst_and_the_only_one_flagged(tmp_path, fault):
    flag, spoil = FAULTS[fault]
    episodes = [arm_episode(seed) for seed in range(16)]
    episodes[7] = spoil(episodes[7])
    found = checked(write(tmp_path / "a", episodes))
    assert [episode["index"] for episode in found] == list(range(16))
    assert min(found, key=lambda episode: episode["quality"])["index"] == 7
    assert [episode["index"] for episode in found if episode["flags"]] == [7]
    assert flag in found[7]["flags"]


def test_the_table_gives_the_worst_first_with_reasons(tmp_path):
    episodes = [arm_episode(seed) for seed in range(8)]
    path = write(tmp_path / "a", [*episodes, held(arm_episode(8), "state", np.s_[:, 1])])
    lines = call("data", "check", path).stdout.splitlines()
    assert lines[2].split()[0] == "8" and "stuck joint: state[lift]" in lines[2]
    assert lines[-1].startswith("Flagged 1 of 9 episodes: ")
    assert [e["id"] for e in checked(path)] == [e.id for e in open_dataset(path)]


def test_one_episode_is_checked_by_itself(tmp_path):
    assert flags_of(write(tmp_path / "a", [arm_episode(0)])) == {}
    path = write(tmp_path / "b", [padded(held(arm_episode(1), "state", np.s_[:, 0]), start=20)])
    assert set(flags_of(path)[0]) == {"idle start", "stuck joint"}
    assert "need 5 or more" in call("data", "check", path).stdout


def test_a_gap_shows_in_the_timestamps_and_jitter_is_none(tmp_path):
    ticks = np.random.default_rng(0).uniform(0.08, 0.12, (3, STEPS))
    ticks[1, 41] = 0.9
    episodes = [arm_episode(i, extras={"timestamp": 1e9 + ticks[i].cumsum()}) for i in range(3)]
    reasons = [episode["reasons"] for episode in checked(write(tmp_path / "a", episodes))]
    assert reasons == [[], ["gap in time: 0.9 s after step 40"], []]


@pytest.mark.parametrize("form", ["arrays", "video", "sampled video"])
def test_a_camera_is_frozen_only_while_the_robot_moves(tmp_path, monkeypatch, form):
    if form == "sampled video":  # as a large one is
        monkeypatch.setattr("demoflow.artifacts.curation.thumbnails.MAX_FRAMES", 10)
    episodes = [arm_episode(seed, camera=True) for seed in range(6)]
    episodes[1] = held(episodes[1], "top", np.s_[27:49])  # between two keyframes
    episodes[2] = held(episodes[2], "top", np.s_[:])
    episodes[3] = padded(episodes[3], start=30)
    for episode in episodes if form != "arrays" else ():
        episode.observations["top"] = as_video(episode.observations["top"], tmp_path / "a.mp4")
    expected = {1: ["frozen camera"], 2: ["frozen camera"], 3: ["idle start"]}
    assert flags_of(write(tmp_path / "a", episodes)) == expected


def test_two_episodes_with_one_video_are_both_flagged(tmp_path):
    episodes = [arm_episode(seed, camera=True) for seed in range(4)]
    episodes[3].observations["top"] = episodes[1].observations["top"]
    assert flags_of(write(tmp_path / "a", episodes)) == {1: ["shared video"], 3: ["shared video"]}


def test_images_stand_in_for_a_missing_state(tmp_path):
    episodes = [arm_episode(seed, camera=True) for seed in range(16)]
    episodes = [replace(e, observations={"top": e.observations["top"]}) for e in episodes]
    episodes[4] = replace(episodes[4], actions=episodes[4].actions[::-1])
    episodes[9] = padded(episodes[9], end=20)
    assert flags_of(write(tmp_path / "a", episodes)) == {4: ["actions disagree"], 9: ["idle end"]}


def test_discrete_actions_are_compared_within_their_task(tmp_path):
    rng = np.random.default_rng(0)
    with DatasetWriter(tmp_path / "a", Discrete(4), Discrete(4)) as writer:
        for index in range(24):
            cues, task = rng.integers(4, size=30), "copy" if index < 18 else "mirror"
            actions = cues if (task == "copy") != (index == 5) else 3 - cues
            writer.add(Episode(cues, actions, None, task=task))
    assert flags_of(tmp_path / "a") == {5: ["actions disagree"]}


def test_steps_that_are_drawn_anew_are_movement_and_not_noise(tmp_path):
    draws = np.random.default_rng(0).uniform(-1, 1, (6, 2, 31, 3))
    episodes = [Episode({"state": seen}, acted[:30], np.zeros(30)) for seen, acted in draws]
    episodes[2] = padded(episodes[2], start=12)
    found = flags_of(write(tmp_path / "a", episodes))
    assert list(found) == [2] and "idle start" in found[2]


def test_to_hold_still_for_reward_is_not_idle(tmp_path):
    episodes = [padded(arm_episode(seed), end=40) for seed in range(6)]
    assert flags_of(write(tmp_path / "a", episodes)) == {i: ["idle end"] for i in range(6)}
    paid = [replace(e, rewards=np.r_[-np.ones(STEPS), np.zeros(40)]) for e in episodes]
    assert flags_of(write(tmp_path / "b", paid)) == {}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("space", "observations"),
    [
        (Box(-np.inf, np.inf, (2,)), lambda i, rows: np.full((rows, 2), 3e38 * (-1) ** i)),
        (Box(0, 255, (8, 8), np.uint8), lambda i, rows: np.zeros((rows, 8, 8), np.uint8)),
        (Text(9), lambda i, rows: np.array(["ab"[i % 2]] * rows, object)),
    ],
)
@pytest.mark.parametrize("lengths", [[1], [1] * 6, [1, 2, 3, 9, 9, 30]])
def test_degenerate_data_still_gets_a_quality(tmp_path, space, observations, lengths):
    with DatasetWriter(tmp_path / "a", space, Box(-1, 1, (1,))) as writer:
        for index, steps in enumerate(lengths):
            writer.add(Episode(observations(index, steps), np.zeros((steps, 1)), None))
    assert all(0 <= episode["quality"] <= 1 for episode in checked(tmp_path / "a"))


def test_push_t_gets_few_flags(shared_data, tmp_path):
    source = shared_data / "pusht/pusht_cchi_v7_replay.zarr"
    call("data", "import", source, tmp_path / "a", "--observation-keys", "state")
    assert len(flags_of(tmp_path / "a")) <= 10
