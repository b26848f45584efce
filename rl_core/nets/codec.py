"""What networks make of an action space: their outputs, their loss, their draws, and masks.

An action has three forms:
    the env's       a tree of arrays
    flat            the env's numbers in one tensor, [...] if Discrete and otherwise [..., width]
    the network's   flat, with discrete actions counted from 0, and continuous ones scaled to ±1

A network has `size` outputs: the logits of each discrete action, then each continuous value.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from torch import Tensor
from torch.nn import functional as F

from ..base.actions import into_box, option_counts
from ..base.packing import Packer
from ..base.spaces import Leaf, Tree, bounds, build_tree, leaf_at, unit_scale

FORBIDDEN = -1e9  # a masked logit. Not -inf, which would turn 0 · log 0 into NaN
HALF_LOG_TAU = 0.5 * float(np.log(2 * np.pi))
HOST = torch.device("cpu")
Regression = Literal["l1", "mse"]


def make_codec(space: Space) -> "ActionCodec":
    if isinstance(space, Discrete):
        return DiscreteCodec(space)
    return BoxCodec(space) if isinstance(space, Box) else ActionCodec(space)


class ActionCodec:
    """For any space, whose entries are drawn independently. Discrete and Box have quicker ones.

    Below, `outputs` are [..., size] and `actions` are in the network's form.
    """

    dtype = torch.float32  # of flat actions

    def __init__(self, space: Space) -> None:
        self.space, self.parts = space, Packer(space).parts
        scales = zip(*(_unit_scale(part.space) for part in self.parts), strict=True)
        self.centre, self.scale, self.bounded, self.continuous = map(np.concatenate, scales)
        self.shape: tuple[int, ...] = self.centre.shape  # of one flat action
        self.logits = sum(option_counts(space))
        self.size = self.logits + int(self.continuous.sum())
        self._indices = {HOST: _Indices(self, HOST)}

    # Between the forms.

    def flatten(self, actions: Tree) -> np.ndarray:  # [B, ...] -> [B, *shape]
        parts = [torch.from_numpy(np.array(leaf_at(actions, part.path))) for part in self.parts]
        return self.join(parts).numpy()

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Flat actions, from a batch of each part of the env's."""
        pairs = zip(parts, self.parts, strict=True)
        columns = [values.to(self.dtype).reshape(-1, part.size) for values, part in pairs]
        return torch.cat(columns, dim=1).reshape(-1, *self.shape)

    def from_env(self, flat: Tensor, centre: Tensor, scale: Tensor) -> Tensor:
        return (flat - centre) / scale

    def to_env(self, actions: np.ndarray, centre: Tensor, scale: Tensor) -> Tree:
        flat, parts = actions * scale.cpu().numpy() + centre.cpu().numpy(), {}
        for part in self.parts:
            values, leaf = flat[:, part.columns].reshape(len(flat), *part.shape), part.space
            is_box = isinstance(leaf, Box)
            parts[part.path] = into_box(leaf, values) if is_box else values.astype(leaf.dtype)
        return build_tree(self.space, parts.__getitem__)

    # Acting.

    def masked(self, outputs: Tensor, mask: Tensor) -> Tensor:  # the mask is [..., logits]
        if self.size > self.logits:
            mask = F.pad(mask, (0, self.size - self.logits), value=1)
        return outputs.masked_fill(mask == 0, FORBIDDEN)

    def noise(self, generator: np.random.Generator, count: int) -> np.ndarray:  # [count, size]
        """Gumbel for logits, as the largest sum is then a draw; and normal for the rest."""
        gumbel = generator.gumbel(size=(count, self.logits)).astype(np.float32)
        normal = generator.standard_normal((count, self.size - self.logits), np.float32)
        return np.concatenate([gumbel, normal], axis=1)

    def perturb(self, outputs: Tensor, noise: Tensor, std: Tensor | None = None) -> Tensor:
        """Outputs whose `best` is a draw. Without `std` [size], continuous values are left."""
        is_logit = torch.arange(self.size, device=outputs.device) < self.logits
        return outputs + noise * torch.where(is_logit, 1.0, 0.0 if std is None else std)

    def best(self, outputs: Any) -> Any:
        """The likeliest actions, from a tensor or an array."""
        logits, values = self._split_outputs(torch.as_tensor(outputs))
        actions = torch.cat([logits.argmax(-1).to(values), values], dim=-1)
        actions = actions[..., self._indices_for(actions).order]
        return actions if isinstance(outputs, Tensor) else actions.numpy()

    # Learning.

    def loss(self, outputs: Tensor, actions: Tensor, regression: Regression) -> Tensor:  # [...]
        """Cross-entropy for discrete actions, and L1 or squared error for continuous ones."""
        logits, means = self._split_outputs(outputs)
        options, values = self._split_actions(actions)
        log_p = logits.log_softmax(-1).gather(-1, options).squeeze(-1)
        return torch.cat([-log_p, _errors(means, values, regression)], -1).mean(-1)

    def log_prob(self, outputs: Tensor, actions: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
        """Of a batch [B] of actions; and the mean entropy."""
        logits, means = self._split_outputs(outputs)
        options, values = self._split_actions(actions)
        log_p = logits.log_softmax(-1)
        density, entropy = _gaussian(means, values, log_std[self.logits :])
        entropy = entropy - (log_p.exp() * log_p).sum() / len(outputs)
        return log_p.gather(-1, options).squeeze(-1).sum(1) + density, entropy

    def agreement(self, outputs: Tensor, actions: Tensor, scale: Tensor) -> dict[str, Tensor]:
        """The accuracy of discrete actions, and the mean absolute error in the env's units."""
        errors = self.best(outputs) - actions
        errors = errors if self.shape else errors[..., None]
        metrics = {}
        if self.logits:
            metrics["accuracy"] = (errors[..., ~self.continuous] == 0).float().mean(-1)
        if self.size > self.logits:
            metrics["action_error"] = (errors * scale)[..., self.continuous].abs().mean(-1)
        return metrics

    def features(self, actions: Tensor) -> Tensor:  # [..., size]
        """Actions as a network's input, with discrete ones one-hot."""
        indices = self._indices_for(actions)
        one_hot = actions[..., indices.logit_actions] == indices.logit_options
        return torch.cat([one_hot.float(), actions[..., indices.continuous]], dim=-1)

    def _split_outputs(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [..., discrete, most options], and continuous values [..., continuous]."""
        indices = self._indices_for(outputs)
        logits = outputs[..., indices.logits].masked_fill(indices.padding, FORBIDDEN)
        return logits, outputs[..., self.logits :]

    def _split_actions(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Options [..., discrete, 1], and continuous values [..., continuous]."""
        indices = self._indices_for(actions)
        return actions[..., indices.discrete, None].long(), actions[..., indices.continuous]

    def _indices_for(self, like: Tensor) -> "_Indices":
        """Sent to a GPU only once, as a CUDA graph can take nothing from the host."""
        if like.device not in self._indices:
            with torch.inference_mode(False):  # training may use them later
                self._indices[like.device] = _Indices(self, like.device)
        return self._indices[like.device]


class DiscreteCodec(ActionCodec):
    dtype = torch.int64

    def __init__(self, space: Discrete) -> None:
        super().__init__(space)
        self.shape, self.start = (), int(space.start)

    def from_env(self, flat: Tensor, centre: Tensor, scale: Tensor) -> Tensor:
        return flat.long() - self.start

    def to_env(self, actions: np.ndarray, centre: Tensor, scale: Tensor) -> Tree:
        return (actions + self.start).astype(self.space.dtype)

    def noise(self, generator: np.random.Generator, count: int) -> np.ndarray:
        return generator.gumbel(size=(count, self.size))

    def perturb(self, outputs: Tensor, noise: Tensor, std: Tensor | None = None) -> Tensor:
        return outputs + noise

    def best(self, outputs: Any) -> Any:
        return outputs.argmax(-1)

    def loss(self, outputs: Tensor, actions: Tensor, regression: Regression) -> Tensor:
        losses = F.cross_entropy(outputs.flatten(0, -2), actions.flatten(), reduction="none")
        return losses.view_as(actions)

    def log_prob(self, outputs: Tensor, actions: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
        log_p = outputs.log_softmax(1)
        entropy = -(log_p.exp() * log_p).sum(1).mean()
        return log_p.gather(1, actions[:, None]).squeeze(1), entropy

    def features(self, actions: Tensor) -> Tensor:
        return (actions[..., None] == torch.arange(self.size, device=actions.device)).float()


class BoxCodec(ActionCodec):
    def perturb(self, outputs: Tensor, noise: Tensor, std: Tensor | None = None) -> Tensor:
        return outputs if std is None else torch.addcmul(outputs, std, noise)

    def best(self, outputs: Any) -> Any:
        return outputs

    def loss(self, outputs: Tensor, actions: Tensor, regression: Regression) -> Tensor:
        return _errors(outputs, actions, regression).mean(-1)

    def log_prob(self, outputs: Tensor, actions: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
        return _gaussian(outputs, actions, log_std)

    def features(self, actions: Tensor) -> Tensor:
        return actions


class _Indices:
    """Where the discrete and the continuous entries lie, in flat actions and in outputs."""

    def __init__(self, codec: ActionCodec, device: torch.device) -> None:
        send = partial(torch.tensor, device=device)
        counts = np.array(option_counts(codec.space), np.int64)[:, None]
        options = np.arange(counts.max(initial=1))
        real = options < counts  # [discrete, most options]
        self.padding = send(~real)
        self.logits = send((counts.cumsum()[:, None] - counts + options) * real)
        discrete, continuous = np.flatnonzero(~codec.continuous), np.flatnonzero(codec.continuous)
        self.discrete, self.continuous = send(discrete), send(continuous)
        self.order = send(np.concatenate([discrete, continuous]).argsort())
        action, option = real.nonzero()  # of each logit
        self.logit_actions, self.logit_options = send(discrete[action]), send(option.copy())


def _unit_scale(leaf: Leaf) -> tuple[np.ndarray, ...]:
    """Each entry's centre and scale, whether it has bounds, and whether it is continuous."""
    low, high = (bound.ravel() for bound in bounds(leaf))
    yes = np.ones(len(low), bool)
    return (*unit_scale(low, high), yes) if isinstance(leaf, Box) else (low, 1.0 * yes, yes, ~yes)


def _errors(values: Tensor, actions: Tensor, regression: Regression) -> Tensor:
    errors = values - actions
    return errors.abs() if regression == "l1" else errors.square()


def _gaussian(means: Tensor, actions: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    log_norm = (log_std + HALF_LOG_TAU).sum()
    distance = ((actions - means) / log_std.exp()).square().sum(1)
    return -distance / 2 - log_norm, log_norm + len(log_std) / 2
