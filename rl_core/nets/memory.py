"""Policies that remember their episode: the one protocol that acting, serving and ONNX use."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from ..base.errors import InputError
from ..base.policy import Envs, Tasks
from ..base.spaces import Tree, take, tree_length
from .network_policy import NetworkPolicy


class History:
    """For each env, named values of its last `length` steps. Step t lives at `t % length`."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.steps = np.zeros(0, np.int64)  # of each env's episode so far
        self.earned = np.zeros(0)  # the rewards of those steps
        self.awaiting = np.zeros(0, bool)  # it has acted, and has not observed the result
        self._columns: dict[str, Tensor] = {}

    def admit(self, envs: Envs, count: int) -> np.ndarray:
        """The envs' numbers. Room is made for new ones."""
        ids = np.arange(count) if envs is None else np.asarray(envs, np.int64)
        if len(set(ids.tolist())) < len(ids):
            raise InputError(
                "envs names an env twice. A policy with memory takes one step at a time."
            )
        if (missing := int(ids.max(initial=-1)) + 1 - len(self.steps)) > 0:
            self.steps, self.earned, self.awaiting = (
                np.pad(column, (0, missing)) for column in (self.steps, self.earned, self.awaiting)
            )
            for name, column in self._columns.items():
                more = column.new_zeros(missing, *column.shape[1:])
                self._columns[name] = torch.cat([column, more])
        return ids

    def reset(self, envs: Envs) -> None:
        ids = self.admit(envs if envs is None else np.unique(envs).tolist(), len(self.steps))
        self.steps[ids] = self.earned[ids] = self.awaiting[ids] = 0
        for column in self._columns.values():
            column[ids] = 0

    def put(self, name: str, ids: np.ndarray, values: Tensor) -> None:
        """At each env's present step."""
        column = self._column(name, values, self.length)
        column[torch.from_numpy(ids), torch.from_numpy(self.steps[ids] % self.length)] = values

    def hold(self, name: str, ids: np.ndarray, values: Tensor) -> None:
        """One value for each env, until it is replaced."""
        self._column(name, values)[torch.from_numpy(ids)] = values

    def held(self, name: str, ids: np.ndarray) -> Tensor:
        return self._columns[name][ids]

    def get(self, name: str, ids: np.ndarray, steps: np.ndarray) -> Tensor:  # steps [B, K]
        return self._columns[name][ids[:, None], steps % self.length]

    def _column(self, name: str, like: Tensor, *steps: int) -> Tensor:
        if name not in self._columns:
            self._columns[name] = like.new_zeros(len(self.steps), *steps, *like.shape[1:])
        self._columns[name] = self._columns[name].to(like.device)
        return self._columns[name]


class MemoryPolicy(NetworkPolicy):
    """Subclasses give `recall`, which is stateless, and `action_outputs`, which uses `history`."""

    history: History  # as long as the observations that it reads
    reads_actions_and_rewards = False  # whether it reads the episode's actions and rewards too
    noise_shape: tuple[int, ...] | None = None  # of the standard normal noise that it takes

    @property
    def remembers(self) -> bool:
        """False where its settings make it an ordinary policy, with `forward` on packed rows."""
        return True

    def recall(self, parts: Sequence[Tensor], **episode: Tensor) -> Tensor:
        """The outputs [n, action_size] for the next n actions of one episode.

        `parts` has the episode's last observations [seen, ...], as `to_parts` gives them.
        The keywords are flat `actions` [T, ...] and `rewards` [T] if it reads those, and `noise` if
        it has a `noise_shape`. No shape may depend on T or `seen`, so that ONNX can trace it.
        """
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """What a caller of its exported form should know."""
        return {"context": self.history.length}

    @torch.inference_mode()
    def reset(self, envs: Envs = None, seeds: Sequence[int] | None = None) -> None:
        super().reset(envs, seeds)
        self.history.reset(envs)

    @torch.no_grad()
    def act_after(
        self,
        observations: Tree,
        actions: Tree = None,
        rewards: np.ndarray | None = None,
        noise: np.ndarray | None = None,
        tasks: Tasks = None,  # for each of the observations
    ) -> Tree:
        """The next actions [n, ...] of one episode so far. It remembers nothing of the call."""
        episode, steps = {}, tree_length(observations) - 1
        if self.reads_actions_and_rewards:
            assert rewards is not None
            if not steps == tree_length(actions) == len(rewards):
                raise InputError(
                    f"An episode with {steps + 1} observations needs {steps} actions and rewards, "
                    f"not {tree_length(actions)} and {len(rewards)}."
                )
            episode = {"actions": self.action_codec.flatten(actions), "rewards": rewards}
        if self.noise_shape:
            drawn = np.random.default_rng().standard_normal(self.noise_shape)
            episode["noise"] = np.asarray(drawn if noise is None else noise, np.float32)
        recent = slice(-self.history.length, None)
        tasks = tasks if tasks is None or isinstance(tasks, str) else tasks[recent]
        device = self.action_scale.device
        outputs = self.recall(
            self.to_parts(take(observations, recent), tasks),
            **{name: torch.tensor(values, device=device) for name, values in episode.items()},
        )
        if self.sample:
            draws = self.action_codec.noise(np.random.default_rng(), len(outputs))
            cooled = self.sampling_temperature * outputs.new_tensor(draws)
            outputs = self.action_codec.perturb(outputs, cooled)
        return self.best_actions(outputs)


def has_memory(policy: object) -> TypeGuard[MemoryPolicy]:
    return isinstance(policy, MemoryPolicy) and policy.remembers


def rows_at(parts: Sequence[Tensor], back: Tensor) -> Tensor:  # [K, row size]
    """Packed observations from so many steps `back` [K]. The first stands in for earlier ones."""
    chosen = (part.index_select(0, (part.shape[0] - 1 - back).clamp(min=0)) for part in parts)
    return torch.cat([part.float().reshape(back.shape[0], -1) for part in chosen], dim=1)
