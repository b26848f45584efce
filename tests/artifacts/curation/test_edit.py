"""`demoflow data edit`."""

from dataclasses import replace

import numpy as np
import pytest
from arm_demos import JOINTS, STEPS, arm_episode, as_video, in_radians, padded, write
from gymnasium.spaces import Box, Discrete
from projects import call

from demoflow.artifacts import DatasetWriter, open_dataset
from demoflow.rl_core.base.episode import Episode, stack_frames
from demoflow.rl_core.base.policy import RandomPolicy
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.rollout.demos import record


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Each episode's seed is its index. The odd ones succeed, and the first six `open`."""
    episodes = [
        replace(arm_episode(i), seed=i, success=i % 2 == 1, task="open" if i < 6 else "close")
        for i in range(10)
    ]
    episodes = [replace(episode, ending="terminated") for episode in episodes]
    return write(tmp_path_factory.mktemp("edit") / "source", episodes)


@pytest.fixture
def edit(tmp_path):
    def edited(*arguments, sources=1):
        destination = tmp_path / f"edited{len(list(tmp_path.iterdir()))}"
        outcome = call("data", "edit", *arguments[:sources], destination, *arguments[sources:])
        assert outcome.status == 0, outcome.stderr
        return open_dataset(destination)

    return edited


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def seeds(dataset):
    return [episode.seed for episode in dataset]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--drop", "3,7"], [0, 1, 2, 4, 5, 6, 8, 9]),
        (["--drop", "0 - 5, 3", "--drop", "9"], [6, 7, 8]),
        (["--keep", "8,0-2", "--drop", "1"], [0, 2, 8]),
        (["--successful"], [1, 3, 5, 7, 9]),
        (["--successful", "--mark-failed", "1-5", "--mark-successful", "0"], [0, 7, 9]),
        (["--keep-tasks", "close"], [6, 7, 8, 9]),
    ],
)
def test_episodes_are_chosen(source, edit, flags, expected):
    assert seeds(edit(source, *flags)) == expected


def test_a_copy_has_the_digest_and_an_edit_its_lineage(source, edit):
    original = open_dataset(source)
    assert edit(source).digest == original.digest
    first = edit(source, "--drop", "3,7")
    second = edit(first.path, "--keep", f"0,{original[9].id}", "--segments", "0:5-9")
    assert [episode.id for episode in second][1:] == [original[9].id]
    (parent,) = second.provenance["sources"]
    assert (parent["digest"], parent["kept"], parent["segments"]) == (first.digest, "0,7", "0:5-9")
    assert parent["provenance"]["edits"] == {"drop": ["3", "7"]}
    assert parent["provenance"]["sources"][0]["kept"] == "0-2,4-6,8-9"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--drop", "10"], "there is no episode 10. The indices are 0 to 9"),
        (["--keep", "0-999999999999"], "there is no episode 999999999999"),
        (["--drop", "-1"], "'-1' is not an index"),
        (["--drop", "5-2"], "'5-2' is not an index"),
        (["--drop", "0123456789abcdef"], "no episode has the id"),
        (["--drop", "0-9"], "leave none of the 10 episodes"),
        (["--keep", ""], "leave none of the 10 episodes"),
        (["--keep-tasks", "opne"], "Did you mean 'open'"),
        (["--task", " "], "task: "),
        (["--trim-start", "40", "--trim-end", "40"], "nothing of episode 0"),
        (["--segments", "2:70-80"], "Its steps are 0 to 79"),
        (["--segments", "2:0-9,2:9-"], "overlaps"),
        (["--segments", "2:0-9", "--drop", "2"], "episode 2 is left out"),
        (["--mark-failed", "1", "--mark-successful", "0-1"], "Episode 1 is in both"),
        (["--task-of", "0-1", "a", "--task-of", "1", "b"], "two sentences"),
        (["--rename", "stat", "joints"], "Did you mean 'state'"),
        (["--rename", "state", "action"], "two parts would be called"),
        (["--rename", "pan", "lift"], "3 different names"),
        (["--remove", "state"], "nothing to observe"),
        (["--split", "../a=1,b=1"], "--split takes"),
        (["--split", "a=1,b=0.001"], "'b' would get none"),
    ],
)
def test_a_refusal_changes_nothing_and_leaves_nothing(source, tmp_path, flags, message):
    before = contents(source)
    outcome = call("data", "edit", source, tmp_path / "new" / "a", *flags)
    assert outcome.status == 2 and message in outcome.stderr
    assert contents(source) == before and not contents(tmp_path)


def test_the_destination_is_new_and_outside_the_source(source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    before = contents(source)
    for destination in (source, source / "inner", tmp_path / "link" / "inner"):
        assert "Give a DEST outside it" in call("data", "edit", source, destination).stderr
    assert "already exists" in call("data", "edit", source, tmp_path).stderr
    assert contents(source) == before


def test_unknown_success_is_not_taken_for_failure(tmp_path, edit):
    path = write(tmp_path / "a", [arm_episode(0, success=True), arm_episode(1)])
    outcome = call("data", "edit", path, tmp_path / "b", "--successful")
    assert "success was not recorded for episodes 1" in outcome.stderr
    assert len(edit(path, "--successful", "--mark-failed", "1")) == 1


def test_the_worst_and_the_duplicates_are_dropped(tmp_path, edit):
    episodes = [replace(arm_episode(i % 10), seed=i) for i in range(12)]
    episodes[4] = replace(episodes[4], actions=-episodes[4].actions)
    path = write(tmp_path / "a", episodes)
    assert seeds(edit(path, "--drop-duplicates", "--drop", "0")) == list(range(1, 11))
    assert seeds(edit(path, "--drop-duplicates", "--drop-worst", "1")) == [*range(4), *range(5, 10)]


def test_a_split_episode_keeps_what_is_true_of_each_segment(source, edit):
    whole = open_dataset(source)[1]
    head, tail = edit(source, "--keep", "1", "--segments", "1:0-29,1:30-")
    assert (head.ending, head.success, head.seed) == ("truncated", None, 1)
    assert (tail.ending, tail.success, tail.seed) == ("terminated", True, None)
    assert np.array_equal(head.observations["state"], whole.observations["state"][:31])
    assert np.array_equal(tail.observations["state"], whole.observations["state"][30:])
    assert np.array_equal(np.concatenate([head.actions, tail.actions]), whole.actions)


def test_flags_of_success_follow_a_cut_and_a_label(tmp_path, edit):
    flags = {"success": np.arange(STEPS) >= 60}
    path = write(tmp_path / "a", [arm_episode(0, success=True, extras=flags)])
    assert edit(path, "--trim-end", "10").successes == [True]
    assert edit(path, "--trim-end", "30").successes == [False]
    assert not edit(path, "--mark-failed", "0")[0].extras["success"].any()


def test_a_cut_end_still_replays_in_the_env(tmp_path, edit):
    with EnvPool(EnvConfig(id="CartPole-v1")) as pool:
        spaces = pool.observation_space, pool.action_space
        with DatasetWriter(tmp_path / "a", *spaces) as writer:
            for episode in record(pool, RandomPolicy(*spaces), [0, 1]):
                writer.add(episode)
    trimmed = edit(tmp_path / "a", "--trim-end", "3", "--segments", "1:2-")
    outcome = call("data", "verify", trimmed.path, "--env", "CartPole-v1")
    assert "1 of 2 episodes replay" in outcome.stdout


def test_a_cut_start_keeps_the_earlier_frames_in_its_stacks(tmp_path, edit):
    stacks = stack_frames(np.arange(11, dtype=np.uint8).repeat(64).reshape(11, 8, 8), 4)
    spaces = Box(0, 255, (4, 8, 8), np.uint8), Discrete(2)
    with DatasetWriter(tmp_path / "a", *spaces, frame_stack=4) as writer:
        writer.add(Episode(stacks, np.zeros(10, int), None))
    assert np.array_equal(edit(tmp_path / "a", "--trim-start", "5")[0].observations, stacks[5:])
    assert edit(tmp_path / "a", "--trim-end", "5").frame_stack == 4


def test_idle_steps_are_cut_but_no_outcome_is_lost(tmp_path, edit):
    moving = arm_episode(1, success=True)
    waiting = padded(moving, 20, 30)
    rewarded = replace(waiting, rewards=np.arange(STEPS + 50) == STEPS + 39)
    still = replace(moving, observations={"state": np.zeros((81, 3))}, actions=np.zeros((80, 3)))
    trimmed = edit(write(tmp_path / "a", [moving, waiting, rewarded, still]), "--trim-idle")
    assert np.abs(trimmed.lengths - [STEPS, STEPS, STEPS + 30]).max() <= 1
    assert trimmed.successes == [True] * 3 and trimmed.returns().tolist() == [0, 0, 1]
    assert np.array_equal(trimmed[1].observations["state"][0], moving.observations["state"][0])


def test_an_episode_in_other_units_is_not_taken_for_idle(tmp_path):
    episodes = [*map(arm_episode, range(4)), padded(in_radians(arm_episode(4)), start=20)]
    flags = "--trim-idle", "--drop", "0-1"
    outcome = call("data", "edit", write(tmp_path / "a", episodes), tmp_path / "b", *flags)
    assert outcome.stdout.startswith("Left out episodes 0-1.\nCut 20 steps from episode 4.\n")


def test_video_is_trimmed_renamed_and_merged_without_encoding(tmp_path, edit, monkeypatch):
    for name, camera in (("a", "top"), ("b", "laptop")):
        episode = arm_episode(ord(name), camera=True)
        episode.observations[camera] = as_video(episode.observations.pop("top"), tmp_path / "a.mp4")
        write(tmp_path / name, [episode])
    paths = tmp_path / "a", tmp_path / "b"
    assert "laptop" in call("data", "edit", *paths, tmp_path / "c").stderr
    with monkeypatch.context() as patch:
        patch.setattr("av.open", None)
        merged = edit(*paths, "--rename", "laptop", "top", "--trim-start", "33", sources=2)
    for episode, path, camera in zip(merged, paths, ("top", "laptop"), strict=True):
        original = open_dataset(path)[0].observations[camera]
        assert np.array_equal(episode.observations["top"], original[33:])
    assert list(edit(merged.path, "--remove", "top")[0].observations) == ["state"]


def test_a_merge_goes_by_name_and_refuses_what_differs(source, tmp_path, edit):
    episode = arm_episode(20, task="wave")
    state = {"state": episode.observations["state"][:, ::-1]}
    mirrored = replace(episode, observations=state, actions=episode.actions[:, ::-1], rewards=None)
    other = write(tmp_path / "other", [mirrored], JOINTS[::-1])
    assert "has no rewards" in call("data", "edit", source, other, tmp_path / "a").stderr
    merged = edit(source, other, "--skip-missing", "--keep", "9-10", sources=2)
    assert merged.tasks == ["close", "wave"] and not merged.has_rewards
    assert np.array_equal(merged[1].actions, episode.actions)
    fast = write(tmp_path / "fast", [episode], rate=30)
    assert "30 Hz" in call("data", "edit", source, fast, tmp_path / "a").stderr


def test_names_and_sentences_change(source, edit):
    renames = ["--rename", "pan", "lift", "--rename", "lift", "pan", "--rename", "state", "joints"]
    edited = edit(source, *renames, "--rename", "open", "Öffne", "--task-of", "8-9", "a, b")
    assert edited.tasks == ["Öffne"] * 6 + ["close"] * 2 + ["a, b"] * 2
    (observed,), (acted,) = edited.schema.observations, edited.schema.actions
    assert observed.name == "joints" and observed.names == acted.names == ("lift", "pan", "grip")
    assert np.array_equal(edited[0].observations["joints"], arm_episode(0).observations["state"])
    assert edit(source, "--task", "wave").tasks == ["wave"] * 10


def test_a_split_shares_out_every_episode_and_each_task(source, tmp_path):
    outcome = call("data", "edit", source, tmp_path / "a", "--split", "train=0.8,test=0.2")
    train, test = (open_dataset(tmp_path / "a" / name) for name in ("train", "test"))
    assert "test: 2 episodes" in outcome.stdout
    assert sorted(seeds(train) + seeds(test)) == list(range(10))
    assert test.tasks == ["open", "close"]
