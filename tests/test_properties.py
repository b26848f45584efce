"""Properties that must hold for any input. The examples are the same in every run."""

import json
import tempfile
from pathlib import Path

import numpy as np
from bare_runs import unchecked_stages
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st
from small_runs import numbered_demos, small

from demoflow.artifacts import DatasetWriter, open_dataset
from demoflow.rl_core import BitFlip, Episode, InputError, TrainingData, Transitions
from demoflow.rl_core.algorithms import EXPERTS, STUDENTS
from demoflow.rl_core.base.spaces import map_tree
from demoflow.rl_core.data.hindsight import HindsightReplay
from demoflow.rl_core.data.hindsight_config import Hindsight
from demoflow.rl_core.envs.goals import Goals
from demoflow.rl_core.usercode.memo import memoized_lookups

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
leaves = st.one_of(
    st.builds(Box, st.just(-1), st.just(2), shapes, st.sampled_from([np.float32, np.float64])),
    st.builds(Box, st.just(0), st.just(255), st.just((8, 9, 3)), st.just(np.uint8)),
    st.builds(Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    st.builds(MultiBinary, st.integers(1, 4)),
    st.builds(MultiDiscrete, st.lists(st.integers(1, 4), min_size=1, max_size=3)),
)
spaces = st.recursive(
    leaves,
    lambda parts: (
        st.builds(Tuple, st.lists(parts, min_size=1, max_size=2))
        | st.builds(Dict, st.dictionaries(st.text(max_size=3), parts, min_size=1, max_size=2))
    ),
    max_leaves=3,
)
lengths = st.lists(st.integers(1, 9), min_size=1, max_size=5)


@given(spaces, lengths, st.booleans(), st.booleans())
def test_a_dataset_gives_back_what_was_written(space, lengths, has_rewards, has_last):
    def draw(count):
        return map_tree(lambda *rows: np.array(rows), *(space.sample() for _ in range(count)))

    space.seed(0)
    written = [
        Episode(
            draw(steps + has_last),
            np.arange(steps) % 2,
            np.arange(steps) / 3 if has_rewards else None,
            ("unknown", "terminated", "truncated")[steps % 3],
            steps - 1 or None,
        )
        for steps in lengths
    ]
    with tempfile.TemporaryDirectory() as folder:
        with DatasetWriter(Path(folder), space, Discrete(2)) as writer:
            for episode in written:
                writer.add(episode)
        dataset = open_dataset(folder)
        np.testing.assert_equal([vars(e) for e in dataset], [vars(e) for e in written])
        assert dataset.observation_space == space


@given(lengths, st.integers(1, 12), st.integers(0, 50))
def test_a_window_is_consecutive_steps_of_one_episode_then_padding(lengths, context, update):
    config = small("dt", context=context, validation={"fraction": 0})
    batch = TrainingData(numbered_demos([[1] * n for n in lengths]), config, 0).batch(update)
    for row, weights in enumerate(batch["weights"]):
        episode, first = divmod(int(batch["observations"][row, 0]), 1000)
        real = min(context, lengths[episode])
        steps = first + np.arange(real)
        assert (weights > 0).tolist() == [True] * real + [False] * (context - real)
        assert batch["observations"][row, :real, 0].tolist() == (1000 * episode + steps).tolist()
        assert batch["timesteps"][row, :real].tolist() == steps.tolist()
        assert batch["returns_to_go"][row, :real].tolist() == (lengths[episode] - steps).tolist()


@given(
    st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=30),
    st.integers(2, 40),
    st.sampled_from(["future", "final", "episode"]),
)
def test_a_new_goal_was_achieved_in_its_own_episode(endings, capacity, strategy):
    """Two envs, whose states count their steps: env e is in state 2 t + e before step t."""
    bits, generator = 1 << np.arange(7), np.random.default_rng(0)

    def rows(states):  # achieved_goal, desired_goal, observation
        state = (states[:, None] & bits > 0).astype(np.float32)
        return np.concatenate([state, np.ones_like(state), state], axis=1)

    config = Hindsight(strategy=strategy, fraction=1)
    replay = HindsightReplay(capacity, 2, 0.5, config, Goals(BitFlip(7)))
    for t, ended in enumerate(np.array(endings)):
        states, zeros = 2 * t + np.arange(2), np.zeros(2, np.float32)
        replay.store(Transitions(rows(states), zeros, zeros, rows(states + 2), zeros > 0, ended))
    before, _, rewards, after, discounts = replay.gather(replay.draw(generator, 40), generator)
    assert (before[:, 7:14] == after[:, 7:14]).all()
    for row, (state, goal) in enumerate((after[:, :14].reshape(-1, 2, 7) @ bits).astype(int)):
        (t, env), (goal_t, goal_env) = divmod(state - 2, 2), divmod(goal - 2, 2)
        assert goal_env == env and (goal_t >= t or strategy == "episode")
        assert not any(ended[env] for ended in endings[min(t, goal_t) : max(t, goal_t)])
        assert strategy != "final" or endings[goal_t][env] or goal_t == len(endings) - 1
        assert (rewards[row], discounts[row]) == ((1, 0) if goal == state else (0, 0.5))


ENV = "import gymnasium\ndef make(a, b): return gymnasium.make('CartPole-v1')"
CARTPOLE = {"env": {"id": "CartPole-v1"}}


def keys(settings, *changes):
    return {name: stage.key({}) for name, stage in unchecked_stages(settings, changes).items()}


def other_values(value):
    """Candidates; a setting's own limits may refuse some."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value * 2 or 1, value / 2 or 0.5]
    if isinstance(value, list):
        return [[size + 1 for size in value] or [3], ["[0]"]]
    words = "[0] demoflow.flows.recipes.pusht_features:corners resnet18 gelu mse l1"
    words += " huber sgd constant intended life bfloat16 truncated final spatial-softmax success"
    return [3, 1, 0.5, [-1, 1], [32, 32], *(word for word in words.split() if word != value)]


def settings_in(table, place=()):
    for name, value in table.items():
        value = {"sutton_barto_reward": False} if name == "env_kwargs" else value
        nested = isinstance(value, dict) and value
        yield from settings_in(value, (*place, name)) if nested else [((*place, name), value)]


@memoized_lookups()  # no file changes meanwhile
def test_every_setting_of_every_algorithm_changes_a_key():
    elsewhere = {"algo", "device", "nodes", "rendezvous", "encoder", "env_kwargs", "subprocesses"}
    elsewhere.add("sampling_temperature")  # which is refused without `sample`
    elsewhere |= {"datasets", "init", "trust"}  # which name inputs: see test_keys.py
    elsewhere.add("text_encoder")  # which names a model: see test_task_stages.py
    sections = [("expert", algo) for algo in EXPERTS if algo != "load"]
    for section, algo in sections + [("students.s", algo) for algo in STUDENTS]:
        chosen = f"{section}.algo={algo}"
        before = keys(CARTPOLE, chosen)
        config = (EXPERTS | STUDENTS)[algo].config
        in_this_env = getattr(config, "defaults_by_env", {}).get("small", {})
        defaults = config(**in_this_env).model_dump(mode="json")
        for place, value in settings_in(defaults):
            has_one_value = place == ("labels",) and algo in ("iql", "td3bc", "cql")
            if place[0] in elsewhere or has_one_value:
                continue
            for other in other_values(value):
                try:
                    after = keys(
                        CARTPOLE, chosen, f"{section}.{'.'.join(place)}={json.dumps(other)}"
                    )
                except InputError:
                    continue
                assert after != before, (algo, place)
                break
            else:
                raise AssertionError(f"no other value was tried for {algo} {place}")


@given(st.from_regex(r"\w[\w .é]{0,20}", fullmatch=True), st.floats(0, 1e6), st.randoms())
def test_names_paths_order_and_log_settings_change_no_key(name, seconds, random):
    def shuffled(table):
        items = random.sample(list(table.items()), len(table))
        return {k: shuffled(v) if isinstance(v, dict) else v for k, v in items}

    def written(folder):
        (path := Path(folder) / "env.py").write_text(ENV)
        env = {"id": f"{path}:make", "kwargs": {"a": 1, "b": 2}}
        return {"env": env, "students": {"bc": {"lr": 0.1, "updates": 5}}}

    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        other = shuffled(written(second) | {"name": name, "checkpoint_seconds": seconds})
        assert keys(other) == keys(written(first))
