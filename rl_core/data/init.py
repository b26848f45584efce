"""A policy to start from. Its normalisers stay, but for scales that the new data would defeat."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from ..base.architecture import ACTING, EXPERT_KINDS, REGULARISERS
from ..base.errors import InputError
from ..base.monitor import warn
from ..base.scales import CLIP, clip_outliers, is_constant
from ..base.student_config import StudentConfig
from ..nets.chunks import ChunkPolicy
from ..nets.encoders import Standardiser
from ..nets.features import FeatureEncoder, numeric_columns
from ..nets.images import ImageEncoder
from ..nets.network_policy import NetworkPolicy
from ..usercode.sources import locate
from .angles import fit_anchors, require_radians
from .normalisers import (
    MAX_FITTED_WINDOWS,
    chunk_offsets,
    element_names,
    features,
    targets,
    vector_parts,
)

if TYPE_CHECKING:
    from .training_data import TrainingData

MAX_SPREAD = 5.0  # of new labels, in an init's scale. A network is slow to reach larger ones
MAX_INPUT = 100.0  # deviations. Inputs beyond this are in another unit, or mean something else
UNIT_FACTOR = 25.0  # several inputs that change by this have another unit, as degrees do


@dataclass(frozen=True)
class Init:
    policy: Any  # which is never changed
    kind: str
    in_env: bool  # whether the datasets' bounds on actions are an env's
    critics: Mapping[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.policy, NetworkPolicy):
            raise InputError(f"init: a {type(self.policy).__name__} has no weights to start from.")

    @property
    def settings(self) -> dict[str, Any]:
        """The policy's, with the code that it bundles named by its full path."""
        settings, folder = dict(self.policy.settings), self.policy.code_folder
        for name in ("encoder", "feature_function"):
            module = folder and settings.get(name) and locate(settings[name], folder)
            if module and not module.ours:
                settings[name] = f"{module.file}:{settings[name].rpartition(':')[2]}"
        return settings

    def copy_for(self, config: StudentConfig, observations: Space, actions: Space) -> NetworkPolicy:
        settings, own = self.settings, dict(config)
        for name in settings.keys() & (ACTING | REGULARISERS):
            if own.get(name) is not None:
                settings[name] = own[name]
        policy = type(self.policy)(observations, actions, **settings)
        added = policy.encoder.text_size - self.policy.encoder.text_size
        load_grown(policy.state_dict(), self.policy.state_dict(), self.policy.encoder.size, added)
        policy.code_folder = self.policy.code_folder
        for module in policy.modules():
            if isinstance(module, Standardiser):
                module.jitter = own.get("jitter", 0.0)
            elif isinstance(module, ImageEncoder):
                module.shift = own.get("shift", 0)
        return policy


def load_grown(
    state: Mapping[str, Tensor], old: Mapping[str, Tensor], features: int, added: int
) -> None:
    """Copies an init's tensors into those of a network that may know more words, and may have
    `added` features of an instruction after its first `features`. It acts as the init did.
    """
    for name, values in old.items():
        tensor = state[name]
        if tensor.shape == values.shape or name.endswith("embedding.weight"):
            tensor[tuple(map(slice, values.shape))] = values
            continue
        axis = int(np.argmax(np.array(tensor.shape) != values.shape))
        if tensor.shape[axis] != values.shape[axis] + added or tensor.dim() != 2 or axis != 1:
            raise InputError(
                f"init: its '{name}' has no room for an instruction, which the demos need. Train "
                "without init."
            )
        zeros = values.new_zeros(len(values), added)
        tensor.copy_(torch.cat([values[:, :features], zeros, values[:, features:]], dim=1))


def start_from_init(policy: NetworkPolicy, data: "TrainingData") -> None:
    """For `data.init` itself, or for a policy that a user's learner has built like it."""
    if policy is not data.init:
        _copy_weights(data.init, policy, data.config.algo)
    if data.init_kind not in EXPERT_KINDS.values():  # an expert has learned to be clipped
        widen_input_scales(policy.encoder, data)
    if isinstance(policy, ChunkPolicy):
        fit_anchors(policy, data)
    if data.action_codec.continuous.any():
        _widen_action_scales(policy, data)


def squashes(policy: NetworkPolicy) -> bool:
    """Whether its actions end in tanh, and so reach only ±1."""
    return getattr(policy, "squash", False) is True


def _copy_weights(init: NetworkPolicy, policy: NetworkPolicy, algo: str) -> None:
    def architecture(network: NetworkPolicy) -> tuple:
        shared = sorted(init.settings.keys() & policy.settings.keys() - {"encoder", *REGULARISERS})
        settings = {name: np.array(network.settings[name], object).tolist() for name in shared}
        shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
        return type(network).__name__, settings, shapes

    if architecture(init) != architecture(policy):
        ours, theirs = (f"{type(each).__name__} {each.settings}" for each in (policy, init))
        raise InputError(
            f"init: '{algo}' builds {ours}, and the init is {theirs}. Give it the same settings, "
            "or let it train `data.init`."
        )
    policy.load_state_dict(init.state_dict())


def widen_input_scales(encoder: nn.Module, data: "TrainingData") -> None:
    """Inputs like those that the init was trained on keep their features."""
    steps, observed = data.normalizer_steps(MAX_FITTED_WINDOWS), element_names(vector_parts(data))
    for module in encoder.modules():
        if not (isinstance(module, Standardiser) and module.limit <= MAX_INPUT):
            continue  # it is none, or was never fitted
        if isinstance(module, FeatureEncoder):
            require_radians(data, module.angles)
            values, columns = features(module, data, steps), module.plain_columns.tolist()
            per_step = values.shape[1] // module.history
        else:
            columns = numeric_columns(data.vector_packer)
            values, per_step = data.vectors(steps)[:, columns], len(columns)
        names = [observed[column] for column in columns] + ["a feature"] * (per_step - len(columns))
        _widen(module, clip_outliers(values), targets(data, steps), names)


def _widen(module: Standardiser, values: np.ndarray, related: np.ndarray, names: list[str]) -> None:
    mean, std = module.mean.cpu().double().numpy(), 1 / module.scale.cpu().double().numpy()
    offsets = np.abs(values - mean)
    typical, peak = np.sqrt(np.square(offsets).mean(0)), np.quantile(offsets, 0.99, axis=0)
    # A column that was constant has had no scale yet: see `mean_and_scale`.
    was_constant = np.isclose(std, np.maximum(np.abs(mean), 1), rtol=1e-6)
    # Or it was a locked joint's, whose noise the command followed.
    was_constant |= (std < 1e-3 * np.maximum(np.abs(mean), 1)) & (peak > MAX_INPUT * std)
    varies = ~is_constant(values, related)
    _require_same_units(values, mean, std, np.resize(names, len(mean)), varies & ~was_constant)
    too_faint = (typical < 0.01 * std) & varies
    unscaled = was_constant & (too_faint | (peak > CLIP * std))
    std = np.where(unscaled, np.maximum(typical, offsets.max(0) / CLIP), std)
    reach, name = (peak / std).max(), names[(peak / std).argmax() % len(names)]
    problem = f"In the demos, {name} lies {reach:,.0f} deviations from the init's data."
    if reach > MAX_INPUT:
        raise InputError(f"{problem} Convert it to the init's unit, or train without init.")
    if reach > (limit := float(module.limit)) + 0.1:
        warn(f"{problem} Inputs are now clipped there, and no longer at {limit:.0f}.")
        limit = reach
    module.set_scales(mean, std, limit)


def _require_same_units(
    values: np.ndarray, mean: np.ndarray, std: np.ndarray, names: np.ndarray, compared: np.ndarray
) -> None:
    """A unit scales a column's size as well as its spread. Narrower demos keep their size."""
    spread = values.std(0) / std
    size = np.hypot(values.mean(0), values.std(0)) / np.hypot(mean, std)
    shrunk = np.maximum(spread, size) < 1 / UNIT_FACTOR
    grown = np.minimum(spread, size) > UNIT_FACTOR
    for changed in (shrunk & compared, grown & compared):
        listed = list(dict.fromkeys(names[changed]))
        if len(listed) > 1 and 2 * changed.sum() >= compared.sum():
            raise InputError(
                f"In the demos, {', '.join(listed[:8])} are {np.median(size[changed]):.3g} times "
                "as large as in the init's data, as when one has degrees and the other radians, or "
                "mm and m. Convert them to the init's unit, or train without init."
            )


def _widen_action_scales(policy: NetworkPolicy, data: "TrainingData") -> None:
    actions = data.columns["actions"][data.normalizer_steps(MAX_FITTED_WINDOWS)]
    labels = policy.from_env(torch.from_numpy(actions)).abs()  # [N, action size]
    if squashes(policy):
        factor, widened = labels.amax(0), labels.quantile(0.99, dim=0) > 1.05
    else:
        factor = labels.square().mean(0).sqrt()
        widened = factor > MAX_SPREAD
    widened &= torch.from_numpy(data.action_codec.continuous)
    if isinstance(policy, ChunkPolicy):
        widened[list(policy.wrapped_actions)] = False  # angles are learned as offsets
    factor = factor.where(widened, 1)
    policy.action_scale.mul_(factor)
    if isinstance(policy, ChunkPolicy) and not policy.action_codec.logits:
        if not squashes(policy):  # it acts as before: only its chunks' own scales count
            policy.chunk_mean.div_(factor)
            policy.chunk_scale.div_(factor)
            widened[:] = False
        chunks = (chunk_offsets(policy, data) - policy.chunk_mean) / policy.chunk_scale
        spread = chunks.square().mean(0).sqrt()  # [horizon, action_size]
        policy.chunk_scale.mul_(spread.where(spread > MAX_SPREAD, 1))
        widened |= (spread > MAX_SPREAD).any(0)
    if widened.any():
        names = np.array(element_names(data.schema.actions))[widened.numpy()]
        warn(
            f"The demos' {', '.join(names)} went beyond the init's reach. Its scale was widened, "
            "so the policy starts out with larger actions there."
        )
