"""A replay gives what the function gives, and a function that cannot be replayed is just called."""

import sys

import pytest
import torch
from small_runs import (
    EXPERT_CASES,
    STUDENT_CASES,
    cue_demos,
    probe,
    small,
    train_expert,
    train_student,
)

from demoflow.rl_core.nets import recording, tape


def assert_alike_with_and_without(train, monkeypatch):
    replays, replay = [], recording.Recording.replay
    monkeypatch.setattr(recording.Recording, "replay", lambda *a: replays.append(1) or replay(*a))
    taped = train()
    assert len(replays) >= 10
    replays.clear()
    monkeypatch.setattr(tape, "MAX_BYTES", 0)
    torch.testing.assert_close(taped, train(), rtol=1e-3, atol=1e-4)
    assert not replays


@pytest.mark.parametrize(("algo", "continuous"), EXPERT_CASES)
def test_an_expert_learns_the_same_weights(algo, continuous, monkeypatch):
    config, env = small(algo, max_steps=192), probe("Cue", continuous=continuous)
    assert_alike_with_and_without(lambda: train_expert(config, env, 0).snapshots[-1], monkeypatch)


@pytest.mark.parametrize(("algo", "continuous"), [*STUDENT_CASES, ("iql", False), ("iql", True)])
def test_a_student_learns_the_same_weights(algo, continuous, monkeypatch):
    changes = {"dropout": 0.2} if algo == "dt" else {}
    config, demos = small(algo, updates=10, optimizer="sgd", **changes), cue_demos(continuous)
    assert_alike_with_and_without(
        lambda: train_student(config, demos, 0).policy.state_dict(), monkeypatch
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.sum() > 0 else x * 3,
        lambda x: x[x > 0],
        lambda x: x.clone().unsqueeze_(0),
    ],
    ids=["branch", "mask", "reshaped_in_place"],
)
def test_what_depends_on_values_is_not_replayed(function):
    taped = tape.Tape(lambda batch: {"y": function(batch["x"])})
    for x in torch.tensor([[1.0, 2], [-3, 1], [-1, -1]]):
        assert torch.equal(taped({"x": x})["y"], function(x))


def test_a_python_value_that_changes_is_noticed():
    scale = 1.0
    taped, batch = tape.Tape(lambda batch: {"y": scale * batch["x"]}), {"x": torch.ones(1)}
    taped(batch)
    scale = 2.0
    results = [float(taped(batch)["y"]) for _ in range(tape.CHECK_EVERY)]
    assert (results[0], results[-2:]) == (1, [2, 2])


def test_each_shape_has_its_own_recording():
    taped = tape.Tape(lambda batch: {"y": batch["x"].sum(0) / len(batch["x"])})
    for rows in (2, 3, 2):
        assert taped({"x": torch.full((rows, 1), float(rows))})["y"].tolist() == [rows]


@pytest.mark.parametrize("rows", [3, 3000], ids=["few_values", "many_values"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (1 - x / 3).exp().tanh() * -x,
        lambda x: torch.minimum(x, x.flip(0)) + (x >= 0.5) + (x > x.flip(0)),
        lambda x: (x + 0).clamp_(-x.abs() / 2, x.abs() / 3).relu(),
        lambda x: (x + 0).clamp_(x.abs() / 2),
        lambda x: torch.addmm(x[0], x, x[:2], alpha=2) + torch.addmm(x[0], x, x[:2]),
        lambda x: torch.zeros_like(x).add_(x) + torch.ones_like(x),
        lambda x: x / 0 + x.double().tanh().mean(),
    ],
    ids=["chain", "compare", "clamp", "half_clamp", "product", "fills", "infinite"],
)
@pytest.mark.filterwarnings("error")
def test_quicker_kernels_give_what_torch_gives(function, rows):
    taped = tape.Tape(lambda batch: {"y": function(batch["x"])})
    for x in 3 * torch.randn(3, rows, 2, generator=torch.Generator().manual_seed(0)):
        torch.testing.assert_close(taped({"x": x})["y"], function(x))
    assert all(taped._recordings.values())


def test_without_torchs_private_dispatcher_the_function_is_just_called(monkeypatch):
    monkeypatch.setitem(sys.modules, recording.__name__, None)
    taped = tape.Tape(lambda batch: {"y": 2 * batch["x"]})
    assert [float(taped({"x": torch.tensor(x)})["y"]) for x in (1.0, 4.0)] == [2, 8]
