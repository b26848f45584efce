"""Whichever library multiplies, the results are torch's, and they repeat."""

import itertools
from functools import partial

import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from demoflow.rl_core.nets import kernels, products, tape


@pytest.fixture(params=["torch", "numpy", "onednn"])
def library(request, monkeypatch):
    """As a CPU and a size would choose it."""
    if request.param == "onednn" and not torch.backends.mkl.is_available():
        pytest.skip("only a torch with MKL takes this path")
    for module in (kernels, products):
        monkeypatch.setattr(module, "mkl_is_slow", lambda: request.param != "torch")
    monkeypatch.setattr(kernels, "numpy_is_wide", lambda: False)
    monkeypatch.setattr(kernels, "FEW_PRODUCTS", 0)
    monkeypatch.setattr(products, "MANY_PRODUCTS", 1 if request.param == "onednn" else 2**40)
    return request.param


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[0] @ x[1].T,
        lambda x: x[0].T @ x[1],
        lambda x: x[0, :, :3] @ x[1, :3, ::2],
        lambda x: x[0, :, :1] @ x[1, :1].expand(1, 7),
        lambda x: x[0, :1].expand(5, 7) @ x[1, :, 0].expand(7, 5).T[:, :1].expand(5, 7).T,
        lambda x: torch.addmm(x[2, 0, :5], x[0], x[1].T),
        lambda x: torch.baddbmm(x[:2, :1], x[0].T.expand(2, -1, -1), x[1:]),
        lambda x: x @ x.mT,
        lambda x: x[0].double() @ x[1].T.double(),
    ],
    ids=["right", "left", "gaps", "outer", "expanded", "bias", "twins", "batch", "double"],
)
def test_a_replayed_product_is_torchs_in_any_layout(function, library):
    taped = tape.Tape(lambda batch: {"y": function(batch["x"])})
    for x in torch.randn(3, 3, 5, 7, generator=torch.Generator().manual_seed(0)):
        torch.testing.assert_close(taped({"x": x})["y"], function(x))
    assert all(taped._recordings.values())


@pytest.mark.parametrize(
    ("rows", "columns"), [(128, 128), (64, 128), (72, 96), (100, 128), (64, 33)]
)
@pytest.mark.parametrize("twins", [(), (2,)])
def test_a_product_in_strips_is_torchs(rows, columns, twins, monkeypatch):
    for name in ("mkl_is_slow", "numpy_is_wide"):
        monkeypatch.setattr(kernels, name, lambda: True)

    def function(batch):
        a, b = batch["a"], batch["b"]
        lefts = a, a.mT.contiguous().mT, a[..., :1, :].expand_as(a)
        rights = b, b.mT.contiguous().mT
        return {str(i): x @ y for i, (x, y) in enumerate(itertools.product(lefts, rights))}

    taped, _ = tape.Tape(function), torch.manual_seed(0)
    for _ in range(2):
        batch = {"a": torch.randn(*twins, rows, 128), "b": torch.randn(*twins, 128, columns)}
        torch.testing.assert_close(taped(batch), function(batch), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("width", [64, 70])
def test_a_replayed_layer_with_its_relu_is_torchs_and_keeps_nan(width, library):
    torch.manual_seed(0)
    layer = torch.nn.Linear(3, width).requires_grad_(False)

    def function(batch):
        x = batch["x"]
        results = {"plain": layer(x).relu(), "in_place": layer(x).relu_()}
        results |= {"read_later": (y := layer(x)).relu() + y, "part": layer(x)[1:].relu()}
        return results | {"kept": (y := layer(x)), "of_kept": y.relu()}

    taped = tape.Tape(function)
    for x in torch.randn(2, 50, 3):
        x[-1, 0] = torch.nan
        torch.testing.assert_close(taped({"x": x}), function({"x": x}), equal_nan=True)


@pytest.mark.parametrize(("inputs", "outputs"), [(3, 8), (8, 3)])
def test_a_linear_layer_has_torchs_first_and_second_derivatives(inputs, outputs, library):
    torch.manual_seed(0)
    layer, x = products.Linear(inputs, outputs), torch.randn(2, 5, inputs, requires_grad=True)

    def derivatives(y):
        wanted = [x, layer.weight, layer.bias]
        first = torch.autograd.grad(y.sin().sum(), wanted, create_graph=True)
        return y, first, torch.autograd.grad(sum(each.square().sum() for each in first), wanted)

    ours = layer(x)
    assert ("OneDnn" in str(ours.grad_fn.next_functions)) == (library == "onednn")
    plain = torch.nn.functional.linear(x, layer.weight, layer.bias)
    torch.testing.assert_close(derivatives(ours), derivatives(plain), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("taped", [False, True], ids=["plain", "taped"])
@pytest.mark.parametrize("causal", [True, False], ids=["causal", "chosen"])
@pytest.mark.parametrize("keys", [14, 50])
def test_attention_has_torchs_values_and_gradients(keys, causal, taped, monkeypatch):
    monkeypatch.setattr(products, "mkl_is_slow", lambda: True)
    visible = None if causal else torch.arange(keys) <= torch.randint(keys, (3, 1, keys, 1))
    plain = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=causal)

    def results(attention, batch):
        x = batch["x"].detach().requires_grad_()
        y = attention(*x.unflatten(3, (2, 32)).transpose(2, 3), visible)
        kinds.add(y.grad_fn.name())
        return {"y": y, "gradient": torch.autograd.grad(y.sin().sum(), x)[0]}

    ours, kinds = partial(results, products.attention), set()
    ours = tape.Tape(ours) if taped else ours
    for x in torch.randn(2, 3, 3, keys, 64, generator=torch.Generator().manual_seed(0)):
        torch.testing.assert_close(ours({"x": x}), results(plain, {"x": x}), rtol=1e-4, atol=1e-5)
    assert ("_NumpyProductBackward" in kinds) == (keys == 50 and not taped)


def test_numpy_has_one_thread_in_a_training_and_its_own_after():
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if "numpy" in pool["filepath"]}

    with threadpool_limits(2, "blas"):
        before = threads()
        assert tape.retry_without_tapes(threads)() <= {1}
        assert threads() == before
