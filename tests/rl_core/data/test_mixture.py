"""Several datasets for one student, and what their schemas tell it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from small_runs import numbered_demos, small

from demoflow.artifacts import load_policy, save_policy
from demoflow.rl_core import Episode, InputError, Schema, TrainingData, fit
from demoflow.rl_core.data.mixture import Demos

SEEN = np.random.default_rng(0).uniform(-1, 1, (200, 2)).astype(np.float32)
PAIR = Box(-9, 9, (2,))
QUICK = {"updates": 200, "lr": 1e-2, "batch_size": 32, "progress": False}
QUICK |= {"validation": {"every": 100}}
ONCE = {"updates": 1, "progress": False}


def episodes(schema, seen, actions, **more):
    def rows(values, start):
        if isinstance(values, dict):
            return {key: column[start : start + 10] for key, column in values.items()}
        return values[start : start + 10]

    return [
        Episode(
            rows(seen, start),
            rows(actions, start),
            np.ones(10),
            "terminated",
            schema=schema,
            **more,
        )
        for start in range(0, len(actions), 10)
    ]


def two_datasets(shares, **settings):
    """The second's steps observe negative numbers."""
    old, new = numbered_demos([[1] * 10] * 30), numbered_demos([[1] * 5] * 4)
    new = replace(new, observations=-1 - new.observations)
    datasets = [Demos(old, "old", shares[0]), Demos(new, "new", shares[1])]
    return TrainingData(datasets, small("bc", batch_size=10, **settings), 0)


@pytest.mark.parametrize(("share", "counts"), [(0.3, {3}), (0.25, {2, 3}), (0.01, {0, 1})])
def test_each_dataset_has_its_share_of_every_batch(share, counts):
    data = two_datasets([1 - share, share])
    batches = [batch["observations"] for batch in data.batches(range(200))]
    new = [int((rows < 0).sum()) for rows in batches]
    assert set(new) == counts and np.mean(new) == pytest.approx(10 * share, abs=0.011)
    resumed = two_datasets([1 - share, share])
    assert torch.equal(resumed.batch(77)["observations"], batches[77])
    assert torch.equal(resumed.batch(77, slice(1, None, 2))["observations"], batches[77][1::2])


def test_pooled_datasets_give_every_step_once_an_epoch():
    data = two_datasets([None, None], validation={"fraction": 0})
    seen = torch.cat([batch["observations"] for batch in data.batches(range(32))])
    assert len(seen.unique()) == 320


def test_each_dataset_holds_out_what_it_would_alone():
    data = two_datasets([0.5, 0.5])
    alone = [TrainingData(demos.table, small("bc"), 1).held_out[0] for demos in data.datasets]
    assert data.held_out == alone and all(alone)
    held = {float(x) for batch in data.held_out_batches() for x in batch["observations"]}
    trained = {float(x) for batch in data.batches(range(99)) for x in batch["observations"]}
    assert min(held) < 0 < max(held) and len(held) + len(trained) == len(held | trained) == 320


def test_observations_are_read_where_they_lie():
    class Counted:
        def __init__(self, values):
            self.values, self.most = values, 0

        def __getitem__(self, rows):
            self.most = max(self.most, len(rows))
            return self.values[rows]

    camera = Box(0, 255, (128, 128, 3), np.uint8)
    table = replace(numbered_demos([[1] * 20] * 5), observation_space=camera)
    columns = [Counted(np.full((105, *camera.shape), shade, np.uint8)) for shade in (1, 2)]
    datasets = [Demos(replace(table, observations=c), str(i), 0.5) for i, c in enumerate(columns)]
    batch = TrainingData(datasets, small("bc", batch_size=8), 0).batch(0)["observations"]
    assert sorted(batch[:, 0].tolist()) == [1] * 4 + [2] * 4
    assert max(column.most for column in columns) <= 5


def test_numbers_and_categories_are_joined_by_name():
    def logs(order, sauces):
        schema = Schema.of(
            Dict(sauce=Discrete(2), state=PAIR),
            PAIR,
            names={"state": np.array(["x", "y"])[order], "action": np.array(["u", "v"])[order]},
            categories={"sauce": sauces},
        )
        codes = np.arange(200) % 2
        actions = SEEN + 2 * (np.array(sauces)[codes] == "mint")[:, None] * np.float32([1, 0])
        return episodes(schema, {"sauce": codes, "state": SEEN[:, order]}, actions[:, order])

    both = {"a": logs([1, 0], ["mint", "soy"]), "b": logs([0, 1], ["jam", "mint"])}
    policy = fit("bc", both, datasets=["a", "b"], **QUICK)
    sauce, state = policy.schema.observations
    assert (sauce.categories, state.names) == (("jam", "mint", "soy"), ("x", "y"))
    acted = policy.act({"sauce": np.arange(3), "state": np.float32([[0.5, -0.5]] * 3)})
    assert acted == pytest.approx(np.array([[0.5, -0.5], [2.5, -0.5], [0.5, -0.5]]), abs=0.15)
    with pytest.raises(InputError, match="is ambiguous"):
        fit("bc", both, datasets=["a", "b"], angles="state[0]", **ONCE)


@pytest.mark.parametrize("order", [["x", "y"], ["y", "x"]])
def test_actions_are_relative_to_the_observed_numbers_of_their_names(order, tmp_path):
    schema = Schema.of(PAIR, PAIR, names={"observation": ["x", "y"], "action": order})
    seen = pd.DataFrame(SEEN, columns=["x", "y"])
    logs = episodes(schema, SEEN, seen[order].to_numpy() + 0.1)
    save_policy(fit("bc", logs, relative_to="observation", **ONCE), tmp_path / "policy")
    policy = load_policy(tmp_path / "policy")
    assert policy.act(seen) == pytest.approx(seen[order].to_numpy() + 0.1, abs=1e-3)
    with pytest.raises(InputError, match="in the order: x, y"):
        policy.act(seen[["y", "x"]])


def test_a_dict_of_datasets_is_pooled_and_one_without_names_goes_by_position():
    schema = Schema.of(PAIR, PAIR, names={"action": ["u", "v"]})
    both = {"a": episodes(schema, SEEN, SEEN), "b": episodes(None, SEEN, SEEN)}
    with pytest.warns(UserWarning, match="'b' lacks names .* by position"):
        assert fit("bc", both, **ONCE).schema.actions[0].names == ("u", "v")


def test_edited_episodes_keep_their_names_and_are_not_clipped_to_their_old_bounds():
    logs = episodes(Schema.of(PAIR, PAIR, names={"action": ["u", "v"]}), SEEN, SEEN)
    policy = fit("bc", [replace(each, actions=100 * each.actions) for each in logs], **QUICK)
    assert policy.schema.actions[0].names == ("u", "v")
    assert policy.act(SEEN).max() > 80


@pytest.mark.parametrize(("algo", "settings"), [("iql", {}), ("bc", {"top_fraction": 0.5})])
def test_a_missing_column_is_refused_by_its_datasets_name(algo, settings):
    steps = {"observations": SEEN, "actions": SEEN, "terminals": np.arange(200) % 7 == 6}
    steps["timeouts"] = np.zeros(200)
    both = {"sim": steps | {"rewards": np.ones(200)}, "real": steps}
    fit("bc", both, datasets={"sim": 3, "real": 1}, **ONCE)
    with pytest.raises(InputError, match="rewards, which the dataset 'real' does not record"):
        fit(algo, both, datasets={"sim": 3, "real": 1}, **settings, **ONCE)


@pytest.mark.parametrize("name", ["cue", "task_index"])
def test_several_tasks_must_be_told_unless_their_index_is_observed(name):
    schema = Schema.of(Dict({name: Discrete(2), "state": PAIR}), PAIR)
    both = {
        task: episodes(schema, {name: np.full(200, i), "state": SEEN}, SEEN, task=task)
        for i, task in enumerate(["open", "shut"])
    }
    assert fit("bc", both, datasets=list(both), **ONCE).needs_tasks == (name == "cue")


@pytest.mark.parametrize("algo", ["bc", "iql", "dt"])
def test_angles_come_from_the_schema_or_by_an_elements_name(algo, tmp_path):
    def turns_alike(policy, column):
        turned = SEEN[:1] + 2 * np.pi * np.eye(2, dtype=np.float32)[column]
        policy.reset()
        first, second = policy.act(np.concatenate([SEEN[:1], turned]))
        return np.allclose(first, second, atol=1e-4)

    names = {"observation": ["pan", "reach"]}
    policy = fit(
        algo, episodes(Schema.of(PAIR, PAIR, names=names), SEEN, SEEN), angles="pan", **ONCE
    )
    save_policy(policy, tmp_path / "policy")
    policy = load_policy(tmp_path / "policy")
    assert turns_alike(policy, 0) and not turns_alike(policy, 1)
    declared = Schema.of(PAIR, PAIR, kinds={"observation": "angles"})
    assert turns_alike(fit(algo, episodes(declared, SEEN, SEEN), **ONCE), 1)


@pytest.mark.parametrize(
    ("dtype", "unit", "shape", "settings"),
    [(np.uint16, 1000, (12, 12), {}), (np.float32, 0.1, (12, 12, 1), {"history": 2})],
)
def test_depth_trains_as_an_image_in_any_unit(dtype, unit, shape, settings, tmp_path):
    distances = np.broadcast_to(unit * (3 + SEEN[:, :1]), (200, 144)).reshape(-1, *shape)
    seen = {"depth": distances.astype(dtype), "state": SEEN[:, 1:]}
    space = Dict(depth=Box(0, 9999, shape, dtype), state=Box(-1, 1, (1,)))
    demos = episodes(Schema.of(space, PAIR, kinds={"depth": "depth"}), seen, SEEN)
    quick = QUICK | {"updates": 120, "lr": 3e-3, "hidden": [32], "channels": [4, 4, 4]}
    save_policy(fit("bc", demos, **quick, **settings), tmp_path / "policy")
    policy = load_policy(tmp_path / "policy")
    assert any(isinstance(module, torch.nn.Conv2d) for module in policy.modules())
    assert np.abs(policy.act(seen) - SEEN).mean() < 0.1
