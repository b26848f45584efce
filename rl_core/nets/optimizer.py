"""Gradient descent over one flat tensor, so that a step costs a few calls for any network."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from ..base.machine import keep_freed_memory
from ..base.state import Stateful
from .tape import GRADIENT, Tape, Tensors

# Set by the training loop. A process group that is merely there may be the caller's own.
sums_over_ranks = ContextVar("sums_over_ranks", default=False)


def flatten(parameters: Sequence[Tensor]) -> Tensor:
    """Make the parameters views of one new tensor. Move them to their device first."""
    flat = torch.cat([parameter.detach().reshape(-1) for parameter in parameters])
    pieces = flat.split([parameter.numel() for parameter in parameters])
    for parameter, piece in zip(parameters, pieces, strict=True):
        parameter.data = piece.view_as(parameter)
    return flat


def weight_matrices(network: nn.Module) -> list[Tensor]:
    """What weight decay applies to: not biases, norms or embeddings."""
    return [m.weight for m in network.modules() if isinstance(m, nn.Linear | nn.Conv2d)]


def lr_multiplier(update: int, updates: int, warmup: int, cosine: bool) -> float:
    """The share of the peak learning rate at an update, counted from 0."""
    if update < warmup:
        return (update + 1) / warmup
    angle = math.pi * (update - warmup) / max(1, updates - warmup)
    return (1 + math.cos(angle)) / 2 if cosine else 1


def _copy(value: Tensor) -> Tensor | float:
    """A float costs far less than a tensor, but a GPU would stop to give one."""
    return value.item() if value.is_cpu and not value.dim() else value.clone()


class Optimizer(Stateful):
    """AdamW, or SGD with momentum `betas[0]`. Only the `decayed` parameters decay."""

    saved = ("momentum", "variance", "clock", "steps", "lr")

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float,
        *,
        max_grad_norm: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decayed: Iterable[Tensor] = (),
        sgd: bool = False,
        taped: bool = False,  # quicker for small networks. A user's loss never is: see tape.py
    ) -> None:
        self.lr, self.betas, self.eps, self.sgd = lr, betas, eps, sgd
        self.max_grad_norm, self.weight_decay = max_grad_norm, weight_decay
        decays = {id(parameter) for parameter in decayed}
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        self.parameters = sorted(trained, key=lambda parameter: id(parameter) not in decays)
        self.flat = flatten(self.parameters)
        self.decayed = self.flat[: sum(p.numel() for p in trained if id(p) in decays)]
        self.gradient = torch.zeros_like(self.flat)
        self.momentum, self.variance = torch.zeros_like(self.flat), torch.zeros_like(self.flat)
        self.clock = self.flat.new_zeros(())  # the step count, as the fused kernel wants it
        self.steps = 0
        self._taped, self._tapes = taped, dict[Any, Tape]()

    def minimize(self, losses: Callable[[Any], Tensors], batch: Any) -> dict[str, Any]:
        """Take one step down `losses(batch)["loss"]`, and give all that `losses` gives.

        Other networks that the loss passes through are left alone. From a tape on a CPU, a single
        number comes as a float.
        """
        if self._taped and getattr(losses, "__module__", "").startswith("demoflow.rl_core."):
            if losses not in self._tapes:
                self._tapes[losses] = Tape(
                    lambda batch: {**self._differentiate(losses(batch)), GRADIENT: self.gradient}
                )
            replayed = self._tapes[losses](batch).items()
            metrics = {name: _copy(value) for name, value in replayed if name != GRADIENT}
        else:
            metrics = {k: v.clone() for k, v in self._differentiate(losses(batch)).items()}
        self._step()
        return metrics

    def minimize_sum(
        self, losses: Callable[[Any], Tensors], pieces: Iterable[Any]
    ) -> dict[str, Tensor]:
        """Likewise for the sum over a batch's pieces, with one piece in memory at a time."""
        keep_freed_memory()
        gradient, sums = torch.zeros_like(self.gradient), {}
        for piece in pieces:
            metrics = self._differentiate(losses(piece))
            sums = {name: sums.get(name, 0) + value for name, value in metrics.items()}
            gradient += self.gradient
        self.descend(gradient)
        return sums

    def descend(self, gradient: Tensor | float) -> None:
        """One step, given the flat gradient."""
        if isinstance(gradient, Tensor):
            self.gradient.copy_(gradient)
        else:
            self.gradient.fill_(gradient)
        self._step()

    def _differentiate(self, metrics: Tensors) -> Tensors:
        gradients = torch.autograd.grad(metrics["loss"], self.parameters, materialize_grads=True)
        torch.cat([gradient.reshape(-1) for gradient in gradients], out=self.gradient)
        return {name: value.detach() for name, value in metrics.items()}

    def _step(self) -> None:
        if sums_over_ranks.get():
            torch.distributed.all_reduce(self.gradient)  # each rank's loss is its share of the mean
        if self.max_grad_norm:
            norm = torch.linalg.vector_norm(self.gradient)
            self.gradient.div_(norm.div_(self.max_grad_norm).clamp_(min=1))
        if self.weight_decay:
            self.decayed.mul_(1 - self.lr * self.weight_decay)
        self.steps += 1
        if self.steps % 64 == 0:  # a dead unit's moments decay into denormals, which are slow
            for moment in (self.momentum, self.variance):
                moment.copy_(moment.hardshrink(1e-30))
        if self.sgd:
            self.flat.sub_(self.momentum.mul_(self.betas[0]).add_(self.gradient), alpha=self.lr)
            return
        # The kernel behind torch.optim.Adam(fused=True), whose wrapper costs more than it does.
        torch._fused_adam_(  # pyright: ignore[reportPrivateImportUsage]
            (self.flat,),
            (self.gradient,),
            (self.momentum,),
            (self.variance,),
            (),
            (self.clock.fill_(self.steps),),
            lr=self.lr,
            beta1=self.betas[0],
            beta2=self.betas[1],
            weight_decay=0.0,
            eps=self.eps,
            amsgrad=False,
            maximize=False,
        )
