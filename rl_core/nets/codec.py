"""What networks make of an action space: their outputs, their loss, their draws, and masks.

An action has three forms:
    the env's       a tree of arrays
    flat            the env's numbers in one tensor, [...] if Discrete and otherwise [..., width]
    the network's   flat, with discrete actions counted from 0, and continuous ones scaled to ±1

A network has `size` outputs: the logits of each discrete action, then each continuous value.
"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn
from torch.nn import functional as F

from ..base.actions import into_box, option_counts
from ..base.packing import Packer
from ..base.spaces import Leaf, Tree, bounds, build_tree, leaf_at, unit_scale

FORBIDDEN = -1e9  # a masked logit. Not -inf, which would turn 0 · log 0 into NaN
HALF_LOG_TAU = 0.5 * float(np.log(2 * np.pi))
Regression = Literal["l1", "mse"]


def make_codec(space: Space) -> "ActionCodec":
    if isinstance(space, Discrete):
        return DiscreteCodec(space)
    return BoxCodec(space) if isinstance(space, Box) else CompositeCodec(space)


class ActionCodec:
    """Below, `outputs` are [..., size] and `actions` are in the network's form."""

    dtype = torch.float32  # of flat actions

    def __init__(self, space: Space) -> None:
        self.space, self.parts = space, Packer(space).parts
        scales = zip(*(_unit_scale(part.space) for part in self.parts), strict=True)
        self.centre, self.scale, self.bounded, self.continuous = map(np.concatenate, scales)
        self.shape: tuple[int, ...] = self.centre.shape  # of one flat action
        self.logits = sum(option_counts(space))
        self.size = self.logits + int(self.continuous.sum())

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
        raise NotImplementedError

    # Learning.

    def loss(self, outputs: Tensor, actions: Tensor, regression: Regression) -> Tensor:  # [...]
        """Cross-entropy for discrete actions, and L1 or squared error for continuous ones."""
        raise NotImplementedError

    def log_prob(self, outputs: Tensor, actions: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
        """Of a batch [B] of actions; and the mean entropy."""
        raise NotImplementedError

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
        raise NotImplementedError

    def embedding(self, width: int) -> nn.Module:
        """A learned map from actions to [..., width]."""
        return _Embedding(self, width)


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

    def embedding(self, width: int) -> nn.Module:
        table = nn.Embedding(self.size, width)
        nn.init.normal_(table.weight, std=0.02)
        return table


class BoxCodec(ActionCodec):
    def noise(self, generator: np.random.Generator, count: int) -> np.ndarray:
        return generator.standard_normal((count, self.size), np.float32)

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

    def embedding(self, width: int) -> nn.Module:
        return nn.Linear(self.size, width)


class CompositeCodec(ActionCodec):
    """MultiDiscrete, MultiBinary, Dict and Tuple. Entries are drawn independently."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        counts = np.array(option_counts(space), np.int64)[:, None]
        options = np.arange(counts.max(initial=1))
        # [discrete actions, most options]: where each option's logit is, with padding.
        real = options < counts
        discrete, values = (np.flatnonzero(self.continuous == c) for c in (False, True))
        action, option = real.nonzero()  # of each logit
        self._indices = {
            "padding": ~real,
            "places": (counts.cumsum()[:, None] - counts + options) * real,
            "discrete": discrete,
            "values": values,
            "order": np.concatenate([discrete, values]).argsort(),
            "logit_actions": discrete[action],
            "logit_options": np.ascontiguousarray(option),
        }
        self._sent: dict[tuple[str, torch.device], Tensor] = {}

    def _index(self, name: str, like: Tensor) -> Tensor:
        """Sent to a GPU only once, as a CUDA graph can take nothing from the host."""
        if like.is_cpu:
            return torch.as_tensor(self._indices[name])
        if (key := (name, like.device)) not in self._sent:
            with torch.inference_mode(False):  # training may use it later
                self._sent[key] = torch.as_tensor(self._indices[name], device=like.device)
        return self._sent[key]

    def best(self, outputs: Any) -> Any:
        logits, values = self._split(torch.as_tensor(outputs))
        actions = torch.cat([logits.argmax(-1).to(values), values], dim=-1)
        actions = actions[..., self._index("order", actions)]
        return actions if isinstance(outputs, Tensor) else actions.numpy()

    def loss(self, outputs: Tensor, actions: Tensor, regression: Regression) -> Tensor:
        logits, values = self._split(outputs)
        errors = _errors(values, self._values(actions), regression)
        return torch.cat([-self._chosen(logits.log_softmax(-1), actions), errors], -1).mean(-1)

    def log_prob(self, outputs: Tensor, actions: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
        logits, values = self._split(outputs)
        log_p = logits.log_softmax(-1)
        density, entropy = _gaussian(values, self._values(actions), log_std[self.logits :])
        entropy = entropy - (log_p.exp() * log_p).sum() / len(outputs)
        return self._chosen(log_p, actions).sum(1) + density, entropy

    def features(self, actions: Tensor) -> Tensor:
        chosen = actions[..., self._index("logit_actions", actions)]
        one_hot = chosen == self._index("logit_options", actions)
        return torch.cat([one_hot.float(), self._values(actions)], dim=-1)

    def _values(self, actions: Tensor) -> Tensor:
        return actions[..., self._index("values", actions)]

    def _split(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [..., discrete, most options], and continuous values [..., n]."""
        logits = outputs[..., self._index("places", outputs)]
        logits = logits.masked_fill(self._index("padding", outputs), FORBIDDEN)
        return logits, outputs[..., self.logits :]

    def _chosen(self, log_p: Tensor, actions: Tensor) -> Tensor:  # [..., discrete]
        chosen = actions[..., self._index("discrete", actions)]
        return log_p.gather(-1, chosen.long()[..., None]).squeeze(-1)


class _Embedding(nn.Linear):
    def __init__(self, codec: ActionCodec, width: int) -> None:
        super().__init__(codec.size, width)
        self.codec = codec

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(self.codec.features(input))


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
