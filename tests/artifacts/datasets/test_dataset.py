import copy
from dataclasses import replace

import numpy as np
import pytest
import zarr
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from demoflow.artifacts import DatasetWriter, open_dataset
from demoflow.artifacts.store.files import seal
from demoflow.rl_core import DamagedError, Episode, InputError
from demoflow.rl_core.base.schema import Schema
from demoflow.rl_core.base.spaces import ActionMask, concatenate, is_masked, map_tree

VECTOR, ACTIONS = Box(-9, 9, (2,)), Discrete(3)


def episode(steps, space=VECTOR, observations=None, **changes):
    space.seed(steps)
    drawn = [space.sample() for _ in range(steps + 1)]
    fields = {"actions": np.arange(steps) % 3, "rewards": np.arange(steps) / 2} | changes
    if observations is None:
        observations = map_tree(lambda *rows: np.array(rows), *drawn)
    return Episode(observations, **fields)


def write(path, episodes, space=VECTOR, **settings):
    with DatasetWriter(path, space, ACTIONS, **settings) as writer:
        for one in episodes:
            writer.add(one)
    return open_dataset(path)


NAMED = Schema.of(VECTOR, ACTIONS, names={"observation": ["x", "y"]}, rate=30, robot="so100")
LABELLED = [
    episode(2, task="lift", success=True, source="a"),
    episode(3, extras={"intervention": np.array([False, True, True])}),
    episode(4, task="push", success=False, source="b"),
]


@pytest.mark.parametrize(
    "space",
    [
        VECTOR,
        Discrete(4, start=-1),
        *(Box(0, 255, shape, np.uint8) for shape in [(4, 84, 84), (84, 84, 4), (84, 84, 1)]),
        Dict({"../a": MultiBinary(3), "b": Tuple([MultiDiscrete([2, 5]), VECTOR])}),
    ],
    ids=str,
)
def test_episodes_come_back_exactly(tmp_path, space):
    written = [
        episode(3, space, ending="terminated", seed=2**63, extras={"values": np.ones(3)}),
        episode(150, space, ending="truncated", extras={"values": np.zeros(150)}),
    ]
    dataset = write(tmp_path / "d", written, space)
    assert dataset.observation_space == space and [p.name for p in tmp_path.iterdir()] == ["d"]
    for read, original in zip(dataset, written, strict=True):
        np.testing.assert_equal(vars(read), vars(original))


def test_what_is_unknown_stays_unknown(tmp_path):
    read = write(tmp_path / "d", [episode(3, observations=np.ones((3, 2)), rewards=None)])[0]
    assert (read.rewards, read.seed, read.ending) == (None, None, "unknown")
    assert not read.has_last_observation


def test_any_zarr_reader_opens_it(tmp_path):
    write(tmp_path / "d", [episode(2), episode(3)])
    group = zarr.open_group(tmp_path / "d", mode="r")
    assert group["actions"][:].tolist() == [0, 1, 0, 1, 2]
    assert group["episodes/step_offsets"][:].tolist() == [0, 2, 5]
    assert group["episodes/observation_offsets"][:].tolist() == [0, 3, 7]
    assert (group.attrs["format"], group.attrs["version"]) == ("demoflow-dataset", 1)


def test_stacks_are_stored_as_single_frames(tmp_path):
    frames = np.arange(1, 5, dtype=np.uint8)[:, None, None] * np.ones((8, 8), np.uint8)
    stacks = frames[[[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]]]
    space = Box(0, 255, (3, 8, 8), np.uint8)
    dataset = write(tmp_path / "d", [episode(3, observations=stacks)] * 2, space, frame_stack=3)
    assert zarr.open_group(tmp_path / "d", mode="r")["observations"].shape == (8, 8, 8)
    np.testing.assert_equal(dataset[1].observations, stacks)
    np.testing.assert_equal(dataset.table().observations[np.array([4, 7])], stacks[[0, 3]])


def test_the_digest_covers_what_can_change_a_result(tmp_path):
    first = write(tmp_path / "a", [episode(3, source="a.csv")], provenance={"by": "me"})
    assert first.digest == write(tmp_path / "b", [episode(3)]).digest
    changes = {"rewards": np.ones(3)}, {"task": "lift"}, {"success": False}, {"success": True}
    others = [write(tmp_path / str(i), [episode(3, **c)]) for i, c in enumerate(changes)]
    others.append(write(tmp_path / "c", [episode(3)], schema=NAMED))
    assert len({dataset.digest for dataset in (first, *others)}) == 6
    assert [other[0].id == first[0].id for other in others[:4]] == [False, True, True, True]


def test_a_copy_keeps_the_schema_and_each_episodes_facts(tmp_path):
    original = write(tmp_path / "a", LABELLED, schema=NAMED)
    kept = write(tmp_path / "b", original[1:])  # given only the spaces
    assert (kept.schema, kept.table().schema) == (NAMED, NAMED)
    facts = [(e.task, e.success, e.source, e.id) for e in kept]
    assert facts == [(None, None, None, original[1].id), ("push", False, "b", original[2].id)]
    assert kept.table().tasks == [None, "push"]


def test_an_edited_episode_keeps_its_schema_while_that_describes_it(tmp_path):
    [original] = write(tmp_path / "a", [episode(3)], schema=NAMED)
    edited = replace(original, task="lift", observations=original.observations / 2)
    assert write(tmp_path / "b", [edited]).schema == NAMED
    narrower = replace(original, observations=original.observations[:, :1])
    assert write(tmp_path / "c", [narrower], Box(-9, 9, (1,))).schema.is_implied


def test_a_writer_aligns_another_datasets_episodes(tmp_path):
    mirrored = Schema.of(VECTOR, ACTIONS, names={"observation": ["y", "x"]})
    other = write(tmp_path / "a", [episode(3)], schema=mirrored)
    [aligned] = write(tmp_path / "b", other, schema=NAMED)
    np.testing.assert_equal(aligned.observations, other[0].observations[:, ::-1])
    with pytest.raises(InputError, match="schema=None"):
        write(tmp_path / "c", other, schema=Schema.of(VECTOR, ACTIONS, names={"observation": "uv"}))


def test_a_writer_takes_names_whatever_the_bounds_and_whenever_they_come(tmp_path):
    mirrored = Schema.of(VECTOR, ACTIONS, names={"observation": ["y", "x"]})
    schemas = {"a": NAMED, "b": mirrored, "c": Schema.of(VECTOR, ACTIONS, rate=30)}
    one, other, bare = (write(tmp_path / n, [episode(3)], schema=s)[0] for n, s in schemas.items())
    wide = write(tmp_path / "wide", [one, other], Box(-99, 99, (2,)))
    assert (wide.schema.observations[0].names, wide.schema.rate) == (("x", "y"), 30)
    assert wide.observation_space == wide.schema.observation_space == Box(-99, 99, (2,))
    np.testing.assert_equal(wide[1].observations, other.observations[:, ::-1])
    for name, episodes in {"d": [bare, one, other], "e": [one, bare, other]}.items():
        with pytest.warns(UserWarning, match="by position"):
            assert write(tmp_path / name, episodes)[2].id == other.id


def test_a_writer_resumes_exactly(tmp_path):
    whole = write(tmp_path / "a", LABELLED, schema=NAMED)
    killed, resumed = (DatasetWriter(tmp_path / "b", VECTOR, ACTIONS) for _ in range(2))
    killed.add(whole[0])
    state = copy.deepcopy(killed.state_dict())
    killed.add(whole[2])
    resumed.load_state_dict(state)
    assert resumed.schema == NAMED
    for one in whole[1:]:
        resumed.add(one)
    resumed.close()
    assert (tmp_path / "a/zarr.json").read_bytes() == (tmp_path / "b/zarr.json").read_bytes()


def test_a_dataset_with_no_schema_gets_what_its_provenance_says(tmp_path):
    def lerobot(name, task):
        facts = {"fps": 30, "robot_type": "so100", "tasks": {"0": task}}
        return {"name": name, "format": "lerobot", "episodes": 1} | facts

    inner = {"sources": [lerobot("b", "push"), lerobot("left out", "pull")]}
    sources = [lerobot("a", "lift"), {"format": "demoflow", "episodes": 1, "provenance": inner}]
    extras = [{"task_index": np.zeros(2, int), "success": np.array([0, n])} for n in (1, 0)]
    write(tmp_path / "d", [episode(2, extras=e) for e in extras], provenance={"sources": sources})
    stored = zarr.open_group(tmp_path / "d").attrs
    newer = ("schema", "annotations", "checksum")
    stored.put(seal({name: value for name, value in stored.items() if name not in newer}))
    old = open_dataset(tmp_path / "d")
    assert (old.schema.rate, old.schema.robot) == (30, "so100")
    assert [(e.task, e.success, e.source) for e in old] == [
        ("lift", True, "a"),
        ("push", False, "b"),
    ]


def test_a_missing_chunk_is_refused_and_a_chunk_of_zeros_is_not(tmp_path):
    assert write(tmp_path / "d", [episode(3, rewards=np.zeros(3))])[0].total_reward == 0
    (tmp_path / "d" / "rewards" / "c.0").unlink()
    with pytest.raises(DamagedError, match=r"rewards/c\.0 is missing"):
        open_dataset(tmp_path / "d")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (episode(3, observations=np.ones((2, 2))), "Episode 1: it has 3 actions but 2 obs"),
        (episode(3, actions=np.array([0, 0, 3])), "Episode 1, step 2: the action holds 3"),
        (episode(3, rewards=np.array([0, np.nan, 0])), "Episode 1, step 1: rewards holds NaN"),
        (episode(3, success=0.5), "Episode 1: its success must be True, False or None"),
        (episode(3, rewards=None), "Episode 1: rewards is not as in the earlier episodes"),
    ],
)
def test_a_bad_episode_is_named_and_leaves_nothing(tmp_path, bad, message):
    with pytest.raises(DamagedError, match=message):
        write(tmp_path / "d", [episode(2), bad])
    assert not list(tmp_path.iterdir())


MIXED = Dict(arm=Box(-1, 1, (2,)), keys=Tuple([MultiBinary(2), Discrete(3, start=1)]))
MASKED = Dict(observation=VECTOR, action_mask=ActionMask(3))


@pytest.mark.parametrize(
    ("observed", "acted", "version"),
    [
        (VECTOR, MultiDiscrete([2, 5]), 1),
        (VECTOR, MultiBinary(3), 1),
        (VECTOR, MIXED, 2),
        (MASKED, ACTIONS, 2),
    ],
    ids=str,
)
def test_actions_of_any_space_come_back(tmp_path, observed, acted, version):
    written = [episode(n, observed, actions=episode(n - 1, acted).observations) for n in (3, 5)]
    with DatasetWriter(tmp_path / "d", observed, acted) as writer:
        for one in written:
            writer.add(one)
    dataset = open_dataset(tmp_path / "d")
    assert (dataset.action_space, dataset.lengths.tolist()) == (acted, [3, 5])
    assert is_masked(dataset.observation_space) == (observed is MASKED)
    np.testing.assert_equal(vars(dataset[1]), vars(written[1]))
    np.testing.assert_equal(dataset.table().actions, concatenate([e.actions for e in written]))
    assert zarr.open_group(tmp_path / "d", mode="r").attrs["version"] == version


def test_a_writer_never_removes_what_it_did_not_write(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        DatasetWriter(tmp_path, VECTOR, ACTIONS).add(episode(3))
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]

    first, second = (DatasetWriter(tmp_path / "a", VECTOR, ACTIONS) for _ in range(2))
    first.add(episode(3))
    with pytest.raises(InputError, match="already exists"):
        second.add(episode(3))
    (tmp_path / "a" / "log.txt").write_text("put there meanwhile")
    first.close()
    assert len(open_dataset(tmp_path / "a")) == 1 and (tmp_path / "a" / "log.txt").exists()

    with pytest.raises(DamagedError), DatasetWriter(tmp_path / "b", VECTOR, ACTIONS):
        (tmp_path / "b" / "log.txt").write_text("put there meanwhile")
    assert [path.name for path in (tmp_path / "b").iterdir()] == ["log.txt"]


@pytest.mark.parametrize(
    ("first", "second"),
    [([0, 0], [0.7, 0.9]), ([True, False], [1, 2]), (np.float32([0, 0]), [0.5, 0.1])],
)
def test_an_extra_is_exact_or_refused(tmp_path, first, second):
    episodes = [episode(2, extras={"cost": np.array(values)}) for values in (first, second)]
    with pytest.raises(DamagedError, match=r"Episode 1, step \d: extras/cost holds"):
        write(tmp_path / "a", episodes)
    assert write(tmp_path / "b", episodes[::-1])[1].extras["cost"].tolist() == list(first)
