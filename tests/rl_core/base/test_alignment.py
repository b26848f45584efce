import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

from demoflow.rl_core import Episode, InputError, Schema
from demoflow.rl_core.base.alignment import align, merge_schemas
from demoflow.rl_core.base.spaces import ActionMask

JOINTS = {"pan": 1.0, "lift": 2.0, "grip": 3.0}
OWNERS = ("the log", "the model")


def arm(order=tuple(JOINTS), **known):
    high = np.array([JOINTS.get(name, 9) for name in order], np.float32)
    names = {"observation": order, "action": order}
    return Schema.of(Box(-high, high), Box(-high, high), names=names, **known)


def plant(*products):
    space = Dict(numbers=Box(-1, 1, (2,)), product=Discrete(len(products)))
    return Schema.of(
        space,
        Box(-1, 1, (1,)),
        names={"numbers": ["heat", "flow"], "product": ["product"]},
        categories={"product": products},
    )


@settings(derandomize=True, deadline=None)
@given(st.permutations(list(JOINTS)), st.permutations(list(JOINTS)))
def test_joints_follow_their_names(one, other):
    rows = np.array([[JOINTS[name] for name in one]])
    merged = merge_schemas({"a": arm(other), "b": arm(one)})
    assert merged == arm(other)
    alignment = align(arm(one), merged, OWNERS)
    episode = alignment.episode(Episode(rows, rows, None, extras={"intended_actions": rows}))
    for values in (episode.observations, episode.actions, episode.extras["intended_actions"]):
        assert values.tolist() == [[JOINTS[name] for name in other]]
    assert alignment.source_actions(episode.actions).tolist() == rows.tolist()
    assert alignment.is_identity == (one == other)


def test_categories_follow_their_names_and_an_unknown_one_is_refused():
    alignment = align(plant("jam", "Sauce", "toffee"), plant("jam", "ketchup", "sauce"), OWNERS)
    rows = {"numbers": np.zeros((3, 2)), "product": np.array([1, 0, 2])}
    assert alignment.unknown_categories() == {"product": ["toffee"]}
    assert alignment.known_rows(rows).tolist() == [True, True, False]
    assert alignment.observations({k: v[:2] for k, v in rows.items()})["product"].tolist() == [2, 0]
    with pytest.raises(InputError, match="'product' holds 'toffee'"):
        alignment.observations(rows)


def test_a_merge_has_every_category():
    merged = merge_schemas({"a": plant("jam", "sauce"), "b": plant("jam", "ketchup")})
    assert merged == plant("jam", "ketchup", "sauce")


def test_a_mask_follows_reordered_actions_and_other_actions_are_refused():
    def logs(*moves):
        space = Dict(action_mask=ActionMask(2), x=Box(0, 1))
        known = {
            "names": {"action_mask": [f"can_{m}" for m in moves]},
            "categories": {"action": moves},
        }
        return Schema.of(space, Discrete(2), **known)

    merged = merge_schemas({"a": logs("sell", "buy"), "b": logs("buy", "sell")})
    rows = {"action_mask": np.array([[1, 0]]), "x": np.zeros((1, 1))}
    aligned = align(logs("buy", "sell"), merged, OWNERS).observations(rows)
    assert merged == logs("sell", "buy") and aligned["action_mask"].tolist() == [[0, 1]]
    with pytest.raises(InputError, match="masks of a and b cannot be aligned"):
        merge_schemas({"a": logs("hold", "sell"), "b": logs("buy", "sell")})


def test_a_model_takes_its_columns_from_wider_logs_but_a_merge_drops_none():
    model = Schema.of(Box(-1, 1, (1,)), Box(-1, 1, (1,)), names={"observation": ["flow"]})
    rows = {"numbers": np.array([[5.0, 7.0]]), "product": np.array([0])}
    assert align(plant("jam"), model, OWNERS).observations(rows).tolist() == [[7.0]]
    with pytest.raises(InputError, match="heat"):
        merge_schemas({"a": model, "b": plant("jam")})


@pytest.mark.parametrize(
    ("source", "difference"),
    [
        (arm(rate=10), "The log runs at 10 Hz, and the model at 30 Hz"),
        (arm(robot="koch"), "'koch', and the model of 'so100'"),
        (arm(("pan", "lift", "wrist")), "The model has grip"),
        (arm(("pan", "lift", "grip", "wrist")), "The log has wrist"),
        (Schema.of(Box(0, 1, (4,)), Box(0, 1, (3,))), r"shape \(4,\) in the log"),
        (Schema.of(Discrete(3), Box(0, 1, (3,))), "category in the log, and numbers"),
    ],
)
def test_a_difference_is_named(source, difference):
    with pytest.raises(InputError, match=difference):
        align(source, arm(rate=29.97, robot="so100") if source.rate != 10 else arm(rate=30), OWNERS)


def test_an_unnamed_schema_cannot_join_two_orders():
    unnamed = Schema.of(arm().observation_space, arm().action_space)
    assert merge_schemas({"the env": unnamed, "a": arm(rate=30)}) == arm(rate=30)
    with pytest.raises(InputError, match="As the env has no names"):
        merge_schemas({"the env": unnamed, "a": arm(), "b": arm(("grip", "lift", "pan"))})


def test_json_keeps_all():
    for schema in (arm(rate=30, robot="so100"), plant("007", "012")):
        assert Schema.from_json(schema.to_json()) == schema and not schema.is_implied


def test_letter_case_counts_where_it_tells_names_apart():
    def log(*names):
        return Schema.of(Box(0, 1, (len(names),)), Discrete(2), names={"observation": names})

    rows = np.array([[1, 2, 3]])
    aligned = align(log("t", "Flow", "T"), log("T", "t", "flow"), OWNERS).observations(rows)
    assert aligned.tolist() == [[3, 1, 2]]
    with pytest.raises(InputError, match="The model has t,"):
        align(log("T", "flow"), log("T", "t"), OWNERS)


def test_logits_follow_reordered_actions():
    def moves(*names):
        return Schema.of(Box(0, 1), Discrete(3), categories={"action": names})

    episode = Episode(np.zeros((1, 1)), np.array([0]), None, extras={"logits": np.eye(3)[:1]})
    aligned = align(moves("up", "left", "down"), moves("left", "down", "up"), OWNERS).episode(
        episode
    )
    assert aligned.actions.tolist() == [2] and aligned.extras["logits"].tolist() == [[0, 0, 1]]
