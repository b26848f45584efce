"""Sources meet by name: their elements, parts and categories may come in any order."""

import tempfile
from pathlib import Path

import foreign_files as files
import gymnasium as gym
import numpy as np
import pytest
from foreign_files import imported, refused
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

from demoflow.artifacts import DatasetWriter, open_dataset
from demoflow.artifacts.interop.import_options import ImportOptions
from demoflow.artifacts.interop.importer import import_data
from demoflow.rl_core import Episode, InputError
from demoflow.rl_core.base.monitor import Monitor
from demoflow.rl_core.base.schema import Schema
from demoflow.rl_core.envs.config import EnvConfig

JOINTS = ("pan", "lift", "grip")
RANGES = {"pan": 0.0, "lift": 10.0, "grip": 20.0}  # so that a joint in the wrong column shows
GUESSED = {"guessed_spaces": ["observation", "action"]}  # as an imported robot dataset's are


def arm(path, number=0, joints=JOINTS, items=("jam", "sauce"), parts=None, extras=None, **known):
    """One episode, whose content depends on `number` and on no order."""
    state = np.stack([RANGES[joint] + number + np.arange(3) / 4 for joint in joints], axis=1)
    shown = sorted(items)
    seen = {"state": state, "item": np.array([items.index(shown[t % 2]) for t in range(3)])}
    spaces = {"state": Box(-99, 99, (len(joints),)), "item": Discrete(len(items))}
    schema = Schema.of(
        Dict([(name, spaces[name]) for name in parts or spaces]),
        spaces["state"],
        names={"state": joints, "action": joints},
        categories={"item": items},
        **known,
    )
    with DatasetWriter(path, schema=schema, provenance=GUESSED) as writer:
        facts = {"task": f"task of {number}", "success": number % 2 == 0, "extras": extras or {}}
        writer.add(Episode(seen, state[1:] + 0.125, np.ones(2), **facts))
    return path


def by_name(dataset):
    item, state = dataset.schema.observations
    (action,) = dataset.schema.actions
    return {
        episode.id: (
            [item.categories[code] for code in episode.observations["item"]],
            dict(zip(state.names, episode.observations["state"].T.tolist(), strict=True)),
            dict(zip(action.names, episode.actions.T.tolist(), strict=True)),
            episode.task,
            episode.success,
        )
        for episode in dataset
    }


ITEMS = [("jam", "sauce"), ("ketchup", "sauce"), ("jam", "toffee", "vinegar")]
orders = [
    st.tuples(st.permutations(JOINTS), st.permutations(items), st.permutations(["state", "item"]))
    for items in ITEMS
]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder, episodes = tmp_path_factory.mktemp("plain"), {}
    for number, items in enumerate(ITEMS):
        episodes |= by_name(open_dataset(arm(folder / f"plain{number}", number, items=items)))
    return episodes


@settings(derandomize=True, deadline=None, database=None, max_examples=6)
@given(st.tuples(*orders), st.permutations(range(3)))
def test_no_order_changes_the_episodes(expected, layouts, listed):
    with tempfile.TemporaryDirectory() as name:
        merged = imported([arm(Path(name, str(n)), n, *layouts[n]) for n in listed])
        assert len(expected) == 3 and by_name(merged) == expected
        assert [episode.source for episode in merged] == list(map(str, listed))
        lowest = dict(zip(merged.schema.actions[0].names, merged.action_space.low, strict=True))
        assert lowest == {joint: start + 0.375 for joint, start in RANGES.items()}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"rate": 50}, "at 30 Hz, and the source"),
        ({"robot": "koch"}, "of the robot 'so100'"),
        ({"joints": ("pan", "lift")}, "has grip, but"),
        ({"extras": {"force": np.ones(2)}}, "has no force"),
    ],
)
def test_what_cannot_be_aligned_is_refused(tmp_path, other, message):
    first = arm(tmp_path / "a", rate=30, robot="so100")
    assert message in refused([first, arm(tmp_path / "b", 1, **other)], status=2)


def test_only_some_sources_need_have_interventions(tmp_path):
    marked = arm(tmp_path / "b", 1, extras={"intervention": np.array([False, True])})
    merged = imported([arm(tmp_path / "a"), marked, arm(tmp_path / "c", 2)])
    assert [list(episode.extras) for episode in merged] == [[], ["intervention"], []]
    assert merged.table().extras["intervention"].tolist() == [0, 0, 0, 1, 0, 0]
    assert imported(merged.path).digest == merged.digest


def test_options_say_what_a_source_does_not(tmp_path):
    source = files.d4rl(tmp_path / "a")
    told = imported(source, "--task", "hop", "--rate", 125, "--robot", "hopper")
    assert (told.tasks, told.schema.rate, told.schema.robot) == (["hop"] * 2, 125, "hopper")
    assert "runs at 125 Hz, not 50" in refused(told.path, "--rate", 50, status=2)
    renamed = imported(source.rename(tmp_path / "b"), "--task=hop", "--rate=125", "--robot=hopper")
    assert (renamed.digest, renamed[1].source) == (told.digest, "b")


def test_names_follow_slicing_renaming_and_joining(tmp_path):
    source = arm(tmp_path / "a", kinds={"state": "angles"})
    keys = "ends=state[2],ends=state[0],what=item"
    ends, what = imported(source, "--observation-keys", keys).schema.observations
    assert (ends.name, ends.kind, ends.names) == ("ends", "angles", ("grip", "pan"))
    assert (what.name, what.categories) == ("what", ("jam", "sauce"))


def test_depth_is_resized_and_stays_depth(tmp_path):
    space = Box(0, 9, (32, 32))
    schema = Schema.of(space, Discrete(2), kinds={"observation": "depth"})
    with DatasetWriter(tmp_path / "a", schema=schema, provenance=GUESSED) as writer:
        writer.add(Episode(np.full((2, 32, 32), 3.0), np.array([0, 1]), None))
    (depth,) = imported(tmp_path / "a", "--resize", 8).schema.observations
    assert (depth.kind, depth.shape, depth.dtype) == ("depth", (8, 8), np.float32)


class Arm(gym.Env):
    observation_space = action_space = Box(-99, 99, (3,))

    def __init__(self, named=True):
        names = {"observation": JOINTS, "action": JOINTS} if named else {}
        self.metadata = {"schema": {"names": names, "rate": 30}}


gym.register("NamedArm-v0", Arm)


def test_sources_are_aligned_to_the_env(tmp_path):
    def into(name, sources, **env):
        options = ImportOptions(observation_keys=["state"])
        config = EnvConfig(id="NamedArm-v0", frame_stack=2, **env)
        import_data(sources, tmp_path / name, options, config, 0, Monitor())
        return open_dataset(tmp_path / name)

    backwards = arm(tmp_path / "a", joints=JOINTS[::-1])
    dataset = into("aligned", [backwards])
    assert dataset[0].observations[1].tolist() == [[0, 10, 20], [0.25, 10.25, 20.25]]
    assert dataset[0].actions[0].tolist() == [0.375, 10.375, 20.375]
    assert dataset.schema.rate is None  # the source does not record one
    with pytest.raises(InputError, match="30 Hz"):
        into("slow", [arm(tmp_path / "b", rate=10)])
    with pytest.raises(InputError, match="could be in either"):
        into("unnamed", [backwards, arm(tmp_path / "c", 1)], kwargs={"named": False})


def limited(joints):
    """Each joint has bounds of its own."""
    low = np.float32([RANGES[joint] for joint in joints])
    return Box(low, low + 1)


class Limited(Arm):
    observation_space = action_space = limited(JOINTS)


gym.register("LimitedArm-v0", Limited)


def joints_only(path, joints, space, offset=0.5, named=True, provenance=None):
    names = {"observation": joints, "action": joints} if named else {}
    rows = np.float32([[RANGES[joint] + 0.5 for joint in joints]] * 2)
    schema = Schema.of(space, space, names=names)
    with DatasetWriter(path, schema=schema, provenance=provenance) as writer:
        writer.add(Episode(rows, rows + offset - 0.5, None))
    return path


def test_bounds_follow_their_joints(tmp_path):
    turned, spaces = ("lift", "grip", "pan"), (limited(JOINTS),) * 2
    first = joints_only(tmp_path / "a", JOINTS, limited(JOINTS))
    recorded = joints_only(tmp_path / "b", turned, limited(turned))
    guessed = joints_only(tmp_path / "c", turned, Box(-99, 99, (3,)), 3, provenance=GUESSED)
    for others, options in (([first], []), ([], ["--env", "LimitedArm-v0"])):
        paths = [*others, recorded, guessed]
        merged = imported(paths, *options, "--clip-actions")
        assert (merged.observation_space, merged.action_space) == spaces
        assert merged[-2].actions[0].tolist() == [0.5, 10.5, 20.5]
        assert merged[-1].actions[0].tolist() == [1, 11, 21]
        assert "--clip-actions" in refused(paths, *options)


def test_a_match_by_position_is_warned_of_whenever_it_is_used(tmp_path):
    def warnings(name, sources, env=None):
        monitor, said = Monitor(), []
        monitor.warn = said.append
        import_data(sources, tmp_path / name, ImportOptions(), env, 0, monitor)
        return said

    named = joints_only(tmp_path / "a", JOINTS, limited(JOINTS))
    bare = joints_only(tmp_path / "bare", JOINTS, limited(JOINTS), named=False)
    (warning,) = warnings("merged", [named, bare])
    assert "of bare lacked names" in warning
    assert warnings("again", [tmp_path / "merged"]) == [warning]
    assert not warnings("env", [named], EnvConfig(id="LimitedArm-v0", kwargs={"named": False}))


def test_elements_are_chosen_by_name(tmp_path):
    sources = [arm(tmp_path / "a"), arm(tmp_path / "b", 1, JOINTS[::-1])]
    merged = imported(sources, "--observation-keys", "state[grip|pan]")
    assert merged.schema.observations[0].names == ("grip", "pan")
    assert [episode.observations[0].tolist() for episode in merged] == [[20, 0], [21, 1]]
    assert "no element" in refused(sources, "--observation-keys", "state[pan|tilt]", status=2)


def test_readers_give_the_success_at_the_last_step(tmp_path):
    flags = {"infos/success": np.array([0, 1, 0, 0, 1])}
    assert imported(files.d4rl(tmp_path / "a", **flags)).successes == [False, True]
    assert imported(files.d4rl(tmp_path / "b")).successes == [None, None]
    pytest.importorskip("minari")
    for storage in ("hdf5", "arrow"):
        infos = {"infos": {"is_success": np.array([False, False, True])}}
        spaces = Box(-1, 1, (2,)), Discrete(2)
        files.minari_dataset(tmp_path / storage, *spaces, [2], infos, data_format=storage)
        assert imported(tmp_path / storage).successes == [True]
