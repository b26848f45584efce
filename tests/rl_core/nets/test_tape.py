"""A replay gives what the function gives, and a function that cannot be replayed is just called."""

import itertools
import weakref

import pytest
import torch
from small_runs import (
    EXPERT_CASES,
    STUDENT_CASES,
    Checkpoints,
    cue_demos,
    probe,
    small,
    train_expert,
    train_student,
)
from torch.nn import functional as F

from demoflow.rl_core import Optimizer, fit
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


def break_replays(monkeypatch, first):
    """From that replay on, gradients point the wrong way. Losses stay right."""
    count, replay = itertools.count(1), recording.Recording.replay

    def broken(self, inputs):
        results = replay(self, inputs)
        if tape.GRADIENT in results and next(count) >= first:
            results[tape.GRADIENT].neg_()
        return results

    monkeypatch.setattr(recording.Recording, "replay", broken)


@pytest.mark.parametrize("first", [1, 23, 48], ids=["at_once", "midway", "in_the_last_update"])
def test_no_update_of_a_wrong_tape_is_kept(first, monkeypatch):
    seen = torch.linspace(-1, 1, 50)[:, None].numpy()

    def weights():
        demos = {"observations": seen, "actions": seen**2}
        policy = fit("bc", demos, updates=40, validation={"every": 9}, progress=False)
        return policy.state_dict()

    break_replays(monkeypatch, first)  # each of the first four validations is two replays
    with pytest.warns(UserWarning, match="done again, in plain torch"):
        redone = weights()
    monkeypatch.setattr(tape, "MAX_BYTES", 0)
    torch.testing.assert_close(redone, weights(), rtol=0, atol=0)


@pytest.mark.filterwarnings("error:A replayed update")
def test_a_loss_that_sits_on_its_kink_is_not_taken_for_a_wrong_tape():
    rows = (2 * torch.rand(50, 6, generator=torch.Generator().manual_seed(0)) - 1).numpy()
    demos = {"observations": rows[:, :4], "actions": rows[:, 4:]}
    policy = fit("bc", demos, updates=2000, validation={"fraction": 0}, progress=False)
    errors = abs(policy.act(rows[:, :4]) - rows[:, 4:])
    assert (errors < 1e-4).mean() > 0.9  # it has memorised them


@pytest.mark.filterwarnings("ignore:A replayed update")
@pytest.mark.parametrize(("save_at", "resumed_from"), [(96, 96), (160, None)])
def test_a_wrong_tape_rolls_back_to_a_checkpoint_that_it_never_reached(
    save_at, resumed_from, monkeypatch
):
    config, env = small("dqn", max_steps=192), probe("Cue")  # 8 updates at steps 64, 96, …
    right = train_expert(config, env, 0)
    break_replays(monkeypatch, 20)
    redone = train_expert(config, env, 0, monitor=Checkpoints(save_at))
    assert redone.metrics.get("resumed_from") == resumed_from
    torch.testing.assert_close(redone.snapshots[-1], right.snapshots[-1], rtol=1e-3, atol=1e-4)


def test_a_users_loss_is_never_frozen():
    optimizer = Optimizer([weight := torch.zeros(1, requires_grad=True)], 0.1, taped=True)

    def losses(batch):
        return {"loss": (weight * batch["x"]).sum() + (optimizer.steps % 4 == 0)}

    seen = [float(optimizer.minimize(losses, {"x": torch.zeros(1)})["loss"]) for _ in range(6)]
    assert seen == [1, 0, 0, 0, 1, 0]


def test_the_check_frees_the_recording_before_torch_runs():
    activations, held = [], []

    def function(batch):
        held.append(sum(activation() is not None for activation in activations))
        activations.append(weakref.ref((hidden := batch["x"].exp()).untyped_storage()))
        return {"y": hidden.sum()}

    taped = tape.Tape(function)
    taped({"x": torch.ones(3)})
    assert activations[0]() is not None
    taped.verify()
    assert held == [0, 0]


def test_buffers_are_shared_only_once_their_values_are_needed_no_more():
    def function(batch):
        early, filled = batch["x"].exp(), torch.zeros_like(batch["x"])
        view, (half, _) = batch["x"].sin()[1:], batch["x"].cos().unsafe_chunk(2)
        chain = batch["x"]
        for _ in range(8):
            chain = chain.cos().mul_(2)
        return {"early": early, "late": filled.add_(chain)[1:] + view + half.sum(0)}

    taped = tape.Tape(function)
    for x in torch.randn(3, 100, 50, generator=torch.Generator().manual_seed(0)):
        torch.testing.assert_close(taped({"x": x}), function({"x": x}), rtol=1e-4, atol=1e-4)
    [kept] = taped._recordings.values()
    buffers = {recording._address(k.keywords["out"]) for k in kept.kernels if "out" in k.keywords}
    assert len(buffers) < 10


def test_each_shape_has_its_own_recording():
    taped = tape.Tape(lambda batch: {"y": batch["x"].sum(0) / len(batch["x"])})
    for rows in (2, 3, 2):
        assert taped({"x": torch.full((rows, 1), float(rows))})["y"].tolist() == [rows]


def gradient(function, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x), x)[0]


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
        lambda x: x.sum(0) + x.amin(1, keepdim=True) + x.mean() + x.sum() + x.sum([]),
        lambda x: x.argmax(1, keepdim=True) + x.argmax(0) + x.argmax(),
        lambda x: (y := torch.stack([x, -x / 2])).sum(1, keepdim=True) + y.sum(2)[..., None],
        lambda x: (y := torch.stack([x, -x / 2])).amin(0) + y.sum(0, keepdim=True) + y.mT.mean(),
        lambda x: torch.cat([x.clamp(max=1), x.clamp(-1), x.clamp(0, 2)], dim=-1) ** 2,
        lambda x: torch.where((x > 0).logical_and_(x <= 2), x, torch.addcmul(x, x, x[0])),
        lambda x: (x + 0).masked_fill_(x[:, :1] >= 0, 7),
        lambda x: (x > 0).sum(0) / (x < 9).sum(1, keepdim=True) * (x > 1) + x.long() * 0.5,
        lambda x: x.long().masked_fill_(x > 0, 2.0) * 3 + torch.where(x > 1, x, x.long()),
        lambda x: sum(F.mse_loss(x, x.flip(0), reduction=how) for how in ("none", "mean", "sum")),
        lambda x: gradient(lambda x: F.mse_loss(x.tanh(), x.flip(0)) + x.amin(1).sum(), x),
        lambda x: gradient(lambda x: F.mse_loss(x, x.flip(0), reduction="none")[0, 0], x),
        lambda x: gradient(lambda x: F.mse_loss(x.clamp(-1, 2), x.flip(0), reduction="sum"), x),
    ],
    ids=[
        *("chain", "compare", "clamp", "half_clamp", "product", "fills", "infinite"),
        *("reductions", "argmax", "twin_sums", "twins", "joined", "chosen", "masked", "counted"),
        *("whole", "squares", "mean_gradient", "one_gradient", "sum_gradient"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_quicker_kernels_give_what_torch_gives(function, rows):
    taped = tape.Tape(lambda batch: {"y": function(batch["x"])})
    for x in 3 * torch.randn(3, rows, 2, generator=torch.Generator().manual_seed(0)):
        torch.testing.assert_close(taped({"x": x})["y"], function(x), rtol=1e-4, atol=1e-4)
    assert all(taped._recordings.values())
