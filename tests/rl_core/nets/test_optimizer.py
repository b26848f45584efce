import copy

import pytest
import torch
from torch import nn

from demoflow.rl_core.nets.networks import MLP, polyak_update, target_copy
from demoflow.rl_core.nets.optimizer import Optimizer, lr_multiplier, weight_matrices


def adamw(network):
    matrices = [network[0].weight, network[2].weight]
    others = [network[0].bias, network[2].bias, *network[1].parameters()]
    groups = [{"params": matrices, "weight_decay": 0.3}, {"params": others, "weight_decay": 0}]
    return torch.optim.AdamW(groups, 0.01, betas=(0.8, 0.95), eps=1e-3)


@pytest.mark.parametrize("clip", [0, 0.1, 1000])
@pytest.mark.parametrize(
    ("settings", "make_reference"),
    [
        ({}, lambda network: torch.optim.Adam(network.parameters(), 0.01)),
        ({"weight_decay": 0.3, "betas": (0.8, 0.95), "eps": 1e-3}, adamw),
        ({"sgd": True}, lambda network: torch.optim.SGD(network.parameters(), 0.01, momentum=0.9)),
    ],
    ids=["adam", "adamw", "sgd"],
)
def test_steps_match_torch(settings, make_reference, clip):
    ours = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 2))
    theirs = copy.deepcopy(ours)
    optimizer = Optimizer(
        ours.parameters(), 0.01, max_grad_norm=clip, decayed=weight_matrices(ours), **settings
    )
    reference = make_reference(theirs)

    def losses(batch):
        return {"loss": (ours(batch["x"]) - 1).square().mean()}

    for x in torch.randn(10, 8, 3):
        optimizer.minimize(losses, {"x": x})
        reference.zero_grad()
        (theirs(x) - 1).square().mean().backward()
        if clip:
            nn.utils.clip_grad_norm_(theirs.parameters(), clip)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_embeddings_and_norms_do_not_decay():
    network = nn.ModuleList([nn.Embedding(2, 2), nn.LayerNorm(2), nn.Conv2d(1, 1, 1)])
    assert [id(weight) for weight in weight_matrices(network)] == [id(network[2].weight)]


def test_a_target_copy_moves_only_when_told():
    network, x = MLP(2, (4,), 1), torch.randn(5, 2)
    target = target_copy(network)
    optimizer, before = Optimizer(network.parameters(), 0.1), network(x).detach()
    optimizer.minimize(lambda batch: {"loss": network(batch["x"]).sum()}, {"x": x})
    assert torch.equal(target(x), before)
    assert not torch.equal(network(x), before)
    polyak_update(target, network, 1.0)
    assert torch.equal(target(x), network(x))


def test_the_rate_warms_up_then_follows_its_schedule():
    cosine = [lr_multiplier(update, 5, 2, cosine=True) for update in range(5)]
    assert cosine == pytest.approx([0.5, 1, 1, 0.75, 0.25])
    assert [lr_multiplier(update, 5, 2, cosine=False) for update in range(5)] == [0.5, 1, 1, 1, 1]


def test_a_loss_may_change_from_step_to_step_unless_it_asks_for_the_tape():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = Optimizer([weight], 0.1)

    def losses(batch):
        return {"loss": weight.sum() * 0 + (optimizer.steps % 4 == 0)}

    seen = [float(optimizer.minimize(losses, {})["loss"]) for _ in range(6)]
    assert seen == [1, 0, 0, 0, 1, 0]


def test_the_moments_of_a_dead_unit_reach_zero_and_not_the_slow_denormals():
    optimizer = Optimizer([torch.zeros(2, requires_grad=True)], 0.1, betas=(0.9, 0.9))
    for step in range(1024):
        optimizer.descend(torch.tensor([step == 0, 1e-9]))
    for moment, kept in [(optimizer.momentum, 1e-9), (optimizer.variance, 1e-18)]:
        assert moment.tolist() == [0, pytest.approx(kept, rel=1e-4, abs=0)]


def test_hooks_on_an_mlps_layers_are_called():
    network, seen = MLP(2, (4,), 1), []
    network.layers[0].register_forward_hook(lambda _, __, output: seen.append(output))
    x = torch.randn(5, 2)
    network(x)
    torch.testing.assert_close(seen[0], x @ network.layers[0].weight.T + network.layers[0].bias)
