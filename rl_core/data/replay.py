"""Experience replay."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..base.state import Block, State, Stateful

BLOCK_BYTES = 8 * 2**20
CPU = torch.device("cpu")


class Ring(Stateful):
    """Named columns that keep their newest `capacity` rows. Row n lives at `n % capacity`."""

    saved = ("added",)

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.added = 0
        self.columns: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, **rows: np.ndarray) -> None:
        count = len(next(iter(rows.values())))
        start = self.added % self.capacity
        fits = start + count <= self.capacity
        where = slice(start, start + count) if fits else (start + np.arange(count)) % self.capacity
        for name, values in rows.items():
            self._column(name, values)[where] = values
        self.added += count

    def draw(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """The numbers of random rows that are still held."""
        return generator.integers(self.added - len(self), self.added, count)

    def get(self, name: str, rows: np.ndarray) -> np.ndarray:
        if self.added > self.capacity:  # "wrap" alone would take a step for each lap
            rows = rows % self.capacity
        return self.columns[name].take(rows, axis=0, mode="wrap")

    def _column(self, name: str, like: np.ndarray) -> np.ndarray:
        if name not in self.columns:
            self.columns[name] = np.zeros((self.capacity, *like.shape[1:]), like.dtype)
        return self.columns[name]

    def state_dict(self) -> State:
        """In blocks, so that a checkpoint writes only the rows added since the last one."""
        laps, cursor = divmod(self.added, self.capacity)
        blocks = {}
        for name, column in self.columns.items():
            size = max(1, BLOCK_BYTES // column[:1].nbytes)
            held = column[: len(self)]
            blocks[name] = [
                # The version counts the rows ever written to the block.
                Block(held[start : start + size], laps * size + min(max(cursor - start, 0), size))
                for start in range(0, len(self), size)
            ]
        return super().state_dict() | {"columns": blocks}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        for name, blocks in state["columns"].items():
            start = 0
            for block in blocks:
                self._column(name, block.array)[start : start + len(block.array)] = block.array
                start += len(block.array)


class Transitions(NamedTuple):
    """One step in each of N envs, with packed observations and actions as the network has them."""

    observations: np.ndarray  # [N, row size]
    actions: np.ndarray
    rewards: np.ndarray  # [N]
    next_observations: np.ndarray  # the episode's last observation where it ended
    terminated: np.ndarray  # [N]; false at a time limit
    ended: np.ndarray  # [N]


class ReplayBatch(NamedTuple):
    """The target for (observation, action) is reward + discount · value(next observation)."""

    observations: Tensor
    actions: Tensor
    rewards: Tensor  # [B] discounted sum of up to n rewards
    next_observations: Tensor
    discounts: Tensor  # [B] gamma ** steps summed, or 0 if the episode terminated


class Replay(Ring):
    """Transitions of envs in lockstep: the same env's next step is `num_envs` rows on."""

    def __init__(self, capacity: int, num_envs: int, gamma: float, n_step: int = 1) -> None:
        super().__init__(max(1, capacity // num_envs) * num_envs)
        self.num_envs, self.gamma, self.n_step = num_envs, gamma, n_step
        self.reward_offset = 0.0

    def store(self, transitions: Transitions) -> None:
        self.add(**transitions._asdict())

    def sample(
        self, generator: np.random.Generator, batches: int, batch_size: int, device: torch.device
    ) -> list[ReplayBatch]:
        """Many batches in one go, which costs little more than one."""
        columns = self.gather(self.draw(generator, batches * batch_size), generator)
        on_cpu = device == CPU
        if batches == 1 and on_cpu:
            return [ReplayBatch(*map(torch.from_numpy, columns))]
        stacks = [column.reshape(batches, batch_size, *column.shape[1:]) for column in columns]
        # Splitting an array costs less than splitting a tensor, but a GPU wants few transfers.
        pieces = [
            map(torch.from_numpy, x) if on_cpu else torch.from_numpy(x).to(device) for x in stacks
        ]
        return [ReplayBatch(*batch) for batch in zip(*pieces, strict=True)]

    def gather(self, rows: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, ...]:
        """ReplayBatch's columns. Sums stop at an episode's end, and at the newest step."""
        last = rows
        rewards = self.get("rewards", rows).astype(np.float32, copy=False) + self.reward_offset
        discounts = np.full(len(rows), self.gamma, np.float32)
        for _ in range(self.n_step - 1):
            goes_on = ~self.get("ended", last) & (last + self.num_envs < self.added)
            last = last + self.num_envs * goes_on
            rewards += goes_on * discounts * (self.get("rewards", last) + self.reward_offset)
            discounts[goes_on] *= self.gamma
        discounts *= ~self.get("terminated", last)
        observations, actions = self.get("observations", rows), self.get("actions", rows)
        return observations, actions, rewards, self.get("next_observations", last), discounts
