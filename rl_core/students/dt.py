"""The Decision Transformer: predict each action from returns-to-go, observations and actions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.nn import functional as F

from ..base.errors import InputError
from ..base.policy import Envs
from ..base.spaces import Tree, take, tree_length
from ..data.learner import Batch, Metrics
from ..data.training_data import TrainingData
from ..nets.network_policy import NetworkPolicy
from ..nets.networks import dropout_mask
from .dt_config import DTConfig
from .supervised import Supervised, imitation_metrics

RETURN, OBSERVATION, ACTION = range(3)  # the order of a step's tokens
CACHED_VALUES = 2**17  # tokens × width. A CPU works faster on pieces of a batch that fit its cache


class Block(nn.Module):
    """Causal self-attention, then an MLP."""

    def __init__(self, width: int, heads: int, dropout: float, norm_first: bool) -> None:
        super().__init__()
        self.heads, self.norm_first = heads, norm_first
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = dropout

    def forward(self, x: Tensor, read: Tensor | None = None) -> Tensor:
        """[B, L, W] to [B, L, W]; or to [B, n, W], for only the positions in `read` [B, n]."""
        source = self.attention_norm(x) if self.norm_first else x
        asking, visible = source, None
        if read is not None:
            index = read[:, :, None].expand(-1, -1, x.shape[2])
            x, asking = x.gather(1, index), source.gather(1, index)
            visible = torch.arange(source.shape[1], device=x.device) <= read[:, None, :, None]
        query, key, value = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2)  # [B, heads, L, W / heads]
            for part in (self.query(asking), *self.key_value(source).chunk(2, dim=2))
        )
        attended = F.scaled_dot_product_attention(
            query, key, value, visible, is_causal=read is None
        )
        x = self._add(x, self.mix(attended.transpose(1, 2).flatten(2)))
        if self.norm_first:
            return self._add(x, self.mlp(self.mlp_norm(x)))
        x = self.attention_norm(x)
        return self.mlp_norm(self._add(x, self.mlp(x)))

    def _add(self, x: Tensor, change: Tensor) -> Tensor:
        """With dropout on the change."""
        if not (self.training and self.dropout):
            return x + change
        return torch.addcmul(x, change, dropout_mask(change, self.dropout))


class DecisionTransformer(NetworkPolicy):
    """Asked for `target_return`, which can be changed between episodes without retraining."""

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        context: int,
        width: int,
        blocks: int,
        heads: int,
        dropout: float,
        norm_first: bool,
        times: int,  # window starts with an embedding of their own; later ones share the last
        return_scale: float,
        default_return: float,
        **encoding: Any,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            context=context,
            width=width,
            blocks=blocks,
            heads=heads,
            dropout=dropout,
            norm_first=norm_first,
            times=times,
            return_scale=return_scale,
            default_return=default_return,
            **encoding,
        )
        self.context, self.return_scale, self.target_return = context, return_scale, default_return
        self.embed_return = nn.Linear(1, width)
        self.embed_observation = nn.Linear(self.encoder.size, width)
        self.embed_action = (nn.Embedding if self.discrete else nn.Linear)(self.action_size, width)
        if self.discrete:
            nn.init.normal_(self.embed_action.weight, std=0.02)
        self.slot_embedding = nn.Parameter(torch.zeros(3 * context, width))
        self.time_embedding = nn.Parameter(torch.zeros(times, width))
        self.dropout = dropout
        self.blocks = nn.ModuleList(Block(width, heads, dropout, norm_first) for _ in range(blocks))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, self.action_size, bias=not self.discrete)
        self._history = History(context, width)

    def return_tokens(self, returns_to_go: Tensor) -> Tensor:  # [...] -> [..., W]
        return self.embed_return(returns_to_go[..., None] / self.return_scale).tanh()

    def observation_tokens(self, rows: Tensor) -> Tensor:  # [..., row size] -> [..., W]
        tokens = self.embed_observation(self.encoder(rows.flatten(0, -2))).tanh()
        return tokens.unflatten(0, rows.shape[:-1])

    def action_tokens(self, actions: Tensor) -> Tensor:
        return self.embed_action(self.from_env(actions)).tanh()

    def predict(
        self,
        tokens: Tensor,  # [B, K, 3, W]; any padding comes last, so no real token attends to it
        start: Tensor,  # [B] the episode's step at which each window starts
        steps: Tensor,  # [B, n] the window's steps whose actions are wanted
    ) -> Tensor:  # [B, n, action_size]
        time = F.embedding(start.clamp(max=len(self.time_embedding) - 1), self.time_embedding)
        x = tokens.flatten(1, 2)[:, :-1]  # nothing sees the newest action
        x = x + self.slot_embedding[: x.shape[1]] + time[:, None]
        if self.training and self.dropout:
            x = x * dropout_mask(x, self.dropout)
        *earlier, last = self.blocks
        for block in earlier:
            x = block(x)
        return self.head(self.norm(last(x, read=3 * steps + OBSERVATION)))

    def forward(  # type: ignore[override]
        self, returns_to_go: Tensor, rows: Tensor, actions: Tensor, start: Tensor
    ) -> Tensor:  # windows [B, K, ...] -> [B, K, action_size]
        tokens = [
            self.return_tokens(returns_to_go),
            self.observation_tokens(rows),
            self.action_tokens(actions),
        ]
        steps = torch.arange(rows.shape[1], device=rows.device).expand(rows.shape[0], -1)
        return self.predict(torch.stack(tokens, dim=2), start, steps)

    # Acting. Each observation is encoded once, and its token kept.

    @torch.inference_mode()
    def reset(self, envs: Envs = None, seeds: Sequence[int] | None = None) -> None:
        super().reset(envs, seeds)
        self._history.reset(envs)

    @torch.inference_mode()
    def act(self, observations: Tree, envs: Envs = None) -> np.ndarray:
        rows, history = self.to_rows(observations), self._history
        ids = history.admit(envs, len(rows), rows.device)
        if history.awaiting[ids].any():
            raise InputError(
                "A Decision Transformer needs observe(actions, rewards) after each act, "
                "or reset() for a new episode."
            )
        history.awaiting[ids] = True
        remaining = rows.new_tensor(self.target_return - history.earned[ids], dtype=torch.float32)
        history.put(ids, RETURN, self.return_tokens(remaining))
        history.put(ids, OBSERVATION, self.observation_tokens(rows))
        return self.choose(self.predict(*history.windows(ids))[:, 0], envs)

    @torch.inference_mode()
    def observe(self, actions: np.ndarray, rewards: np.ndarray, envs: Envs = None) -> None:
        history = self._history
        ids = history.admit(envs, len(actions), self.action_scale.device)
        history.put(ids, ACTION, self.action_tokens(self._action_tensor(actions)))
        history.earned[ids] += rewards
        history.steps[ids] += 1
        history.awaiting[ids] = False

    @torch.no_grad()
    def act_after(self, observations: Tree, actions: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        """The next action [1, ...] of one episode: T + 1 observations, T actions and rewards."""
        steps = tree_length(observations) - 1
        if not steps == len(actions) == len(rewards):
            raise InputError(
                f"An episode with {steps + 1} observations needs {steps} actions and rewards, "
                f"not {len(actions)} and {len(rewards)}."
            )
        start = max(0, steps + 1 - self.context)
        rows, played = (
            self.to_rows(take(observations, slice(start, None))),
            self._action_tensor(actions),
        )
        remaining = self.target_return - np.concatenate([[0], np.cumsum(rewards)])[start:]
        # The newest action is unknown. Nothing before it can see its token, so any value serves.
        unknown = self.action_centre.view(1, *played.shape[1:]).to(played.dtype)
        outputs = self(
            rows.new_tensor(remaining, dtype=torch.float32)[None],
            rows[None],
            torch.cat([played[start:], unknown])[None],
            rows.new_tensor([start], dtype=torch.long),
        )
        return self.choose(outputs[:, -1], None)

    def _action_tensor(self, actions: np.ndarray) -> Tensor:
        values = torch.tensor(np.asarray(actions), device=self.action_scale.device)
        return (
            values.long().flatten() if self.discrete else values.float().view(-1, self.action_size)
        )


class History:
    """For each env, the tokens of its last `context` steps. Step t lives at `t % context`."""

    def __init__(self, context: int, width: int) -> None:
        self.context = context
        self.tokens = torch.zeros(0, context, 3, width)
        self.steps = np.zeros(0, np.int64)
        self.earned = np.zeros(0)
        self.awaiting = np.zeros(0, bool)

    def admit(self, envs: Envs, count: int, device: torch.device | None = None) -> np.ndarray:
        ids = np.arange(count) if envs is None else np.asarray(envs, np.int64)
        if (missing := int(ids.max(initial=-1)) + 1 - len(self.steps)) > 0:
            self.tokens = F.pad(self.tokens, (0, 0, 0, 0, 0, 0, 0, missing))
            self.steps, self.earned, self.awaiting = (
                np.pad(column, (0, missing)) for column in (self.steps, self.earned, self.awaiting)
            )
        self.tokens = self.tokens.to(device)
        return ids

    def reset(self, envs: Envs) -> None:
        ids = self.admit(envs, len(self.steps))
        self.tokens[ids] = self.steps[ids] = self.earned[ids] = self.awaiting[ids] = 0

    def put(self, ids: np.ndarray, kind: int, tokens: Tensor) -> None:
        slots = torch.from_numpy(self.steps[ids] % self.context)
        self.tokens[torch.from_numpy(ids), slots, kind] = tokens.float()

    def windows(self, ids: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """The arguments of `predict`, for each env's newest step."""
        start = np.maximum(self.steps[ids] + 1 - self.context, 0)
        newest = self.steps[ids] - start
        slots = (start[:, None] + np.arange(newest.max() + 1)) % self.context
        device = self.tokens.device
        start, newest = torch.from_numpy(start).to(device), torch.from_numpy(newest).to(device)
        return self.tokens[ids[:, None], slots], start, newest[:, None]


class DT(Supervised):
    def __init__(self, config: DTConfig, data: TrainingData) -> None:
        self.config = config
        returns, typical = data.episode_returns(), np.square(data.column("returns_to_go")).mean()
        assert returns is not None  # or there would be no returns-to-go
        last_start = max(0, int(data.column("timesteps").max()) + 1 - config.context)
        policy = DecisionTransformer(
            data.observation_space,
            data.action_space,
            context=config.context,
            width=config.width,
            blocks=config.blocks,
            heads=config.heads,
            dropout=config.dropout,
            norm_first=config.norm_first,
            times=last_start + 1 if config.time_embedding else 1,
            return_scale=config.return_scale or float(np.sqrt(typical)) or 1.0,
            default_return=float(np.quantile(returns, 0.9)),
            **config.encoding,
        )
        if config.validation.target_return is not None:
            policy.target_return = config.validation.target_return
        super().__init__(config, data, policy, betas=(0.9, 0.95))

    def update(self, batch: Batch) -> Metrics:
        config, weights = self.config, batch["weights"]
        pieces = min(len(weights), 3 * weights.numel() * config.width // CACHED_VALUES)
        if pieces < 2 or not weights.is_cpu or config.encoder:  # which may use batch statistics
            return super().update(batch)
        self.optimizer.lr = self.lr
        columns = zip(*(column.tensor_split(pieces) for column in batch.values()), strict=True)
        return self.optimizer.minimize_sum(
            self.losses, [dict(zip(batch, piece, strict=True)) for piece in columns]
        )

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        outputs = self.policy(
            batch["returns_to_go"],
            batch["observations"],
            batch["played_actions"],
            batch["timesteps"][:, 0],
        )
        return imitation_metrics(self.policy, outputs, batch, self.config.loss)
