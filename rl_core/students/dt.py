"""The Decision Transformer (Chen et al., 2021): predict each action from returns-to-go,
observations and earlier actions.

Unlike the paper, by default: the model is much smaller; LayerNorm comes before each sublayer; each
token has a position in its window, and the window one embedding for its start, as in the paper's
Atari code; returns are scaled by their root mean square; and the loss on continuous actions is L1.

One fixed target is out of reach from a poor start, and too modest from a good one. So with
`best_return`, as in Reinformer (Zhuang et al., 2024), it learns an upper expectile of what the
demos earn from each state, and aims for that. Ours is of the pace, the return-to-go for each step
that is left, which ranks episodes at any time. Steps that keep the best pace weigh most in the
loss, and the pace gates the observation's token, as attention alone is slow to learn it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.nn import functional as F

from ..base.errors import InputError
from ..base.language import TASK
from ..base.monitor import warn
from ..base.policy import Envs, Tasks
from ..base.spaces import Tree
from ..base.words import words_of
from ..data.init import MAX_SPREAD
from ..data.instructions import episodes_by_task
from ..data.learner import Batch, Metrics
from ..data.training_data import TrainingData
from ..nets.memory import History, MemoryPolicy, rows_at
from ..nets.networks import MLP, Float32Linear, dropout_mask
from ..nets.products import Linear, attention
from .dt_config import DTConfig
from .supervised import Supervised, imitation_metrics

TOKENS = ("return", "observation", "action")  # a step's, in their order
# A step whose pace is this far below the best, in `return_scale`s, weighs 1 / e; and at least:
PACE_TEMPERATURE, LEAST_WEIGHT = 0.25, 0.03
MAX_TIMES = 4096  # so that the model does not grow with the longest episode
CACHED_VALUES = 2**17  # tokens × width. A CPU works faster on pieces of a batch that fit its cache


class Block(nn.Module):
    """Causal self-attention, then an MLP."""

    def __init__(self, width: int, heads: int, dropout: float, norm_first: bool) -> None:
        super().__init__()
        self.heads, self.norm_first = heads, norm_first
        self.query, self.key_value = Linear(width, width), Linear(width, 2 * width)
        self.mix = Linear(width, width)
        self.mlp = nn.Sequential(Linear(width, 4 * width), nn.GELU(), Linear(4 * width, width))
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = dropout

    def forward(self, x: Tensor, read: Tensor | None = None) -> Tensor:
        """[B, L, W] to [B, L, W]; or to [B, n, W], for only the positions in `read` [B, n]."""
        source = self.attention_norm(x) if self.norm_first else x
        queries, visible = source, None
        if read is not None:
            index = read[:, :, None].expand(-1, -1, x.shape[2])
            x, queries = x.gather(1, index), source.gather(1, index)
            visible = torch.arange(source.shape[1], device=x.device) <= read[:, None, :, None]
        query, key, value = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2)  # [B, heads, L, W / heads]
            for part in (self.query(queries), *self.key_value(source).chunk(2, dim=2))
        )
        attended = attention(query, key, value, visible)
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


class DecisionTransformer(MemoryPolicy):
    """Conditioned on `target_return`, which can be changed between episodes without retraining.

    Until that is set, one with a `longest` aims for no more than the best pace. And one that is
    told its task aims for that task's own return, which the setting `task_returns` has by sentence.
    """

    reads_actions_and_rewards = True
    task_codes: Tensor  # [tasks, codes]
    task_returns: Tensor

    def __init__(self, observation_space: Space, action_space: Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        context, width, dropout = settings["context"], settings["width"], settings["dropout"]
        self.context, self.target_return = context, None
        self.embed_return = Float32Linear(1, width)
        self.embed_observation = Linear(self.encoder.size, width)
        if self.discrete:
            self.embed_action = nn.Embedding(self.action_size, width)
            nn.init.normal_(self.embed_action.weight, std=0.02)
        else:
            self.embed_action = nn.Linear(self.action_size, width)
        self.slot_embedding = nn.Parameter(torch.zeros(3 * context, width))
        # Of a window's start. Those after the first `times` share the last.
        self.time_embedding = nn.Parameter(torch.zeros(settings["times"], width))
        self.dropout = dropout
        self.blocks = nn.ModuleList(
            Block(width, settings["heads"], dropout, settings["norm_first"])
            for _ in range(settings["blocks"])
        )
        self.norm = nn.LayerNorm(width)
        self.head = Float32Linear(width, self.action_size, bias=not self.discrete)
        self.pace_head = MLP(width, (64, 64), 1) if self.longest else None
        self.gate = Float32Linear(2, 2 * width) if self.longest else None
        self.history = History(context)
        self.set_task_returns(settings.get("task_returns", {}))

    def set_task_returns(self, returns: Mapping[str, float]) -> None:
        if returns:
            self.settings["task_returns"] = dict(returns)
            codes = torch.from_numpy(self.language.inputs[TASK].encode(list(returns)))
            self.register_buffer("task_codes", codes, persistent=False)
            self.register_buffer(
                "task_returns", torch.tensor([*returns.values()]), persistent=False
            )

    @property
    def return_scale(self) -> float:
        return self.settings["return_scale"]

    @property
    def longest(self) -> int | None:
        """The steps of the demos' longest episode, if it has learned their best pace."""
        return self.settings.get("longest")

    @property
    def target_return(self) -> float:
        """Set it to None for the default."""
        given = self._target_return
        return self.settings["default_return"] if given is None else given

    @target_return.setter
    def target_return(self, value: float | None) -> None:
        self._target_return = value

    @property
    def asks_for_the_best(self) -> bool:
        return bool(self.longest) and self._target_return is None

    @property
    def aims_by_task(self) -> bool:
        return "task_returns" in self.settings and self._target_return is None

    def targets(self, rows: Tensor) -> Tensor | float:  # [B, row size] -> [B]
        if not self.aims_by_task:
            return self.target_return
        told = (rows[:, None, -self.task_codes.shape[1] :] == self.task_codes).all(2)  # [B, tasks]
        return (told * self.task_returns).sum(1) + ~told.any(1) * self.target_return

    def pace_unit(self, steps: Tensor) -> Tensor:  # [...] -> [...]
        """The return-to-go of a pace of 1: `return_scale` over the whole of the longest episode."""
        assert self.longest
        return (self.longest - steps).clamp(min=1).float() * (self.return_scale / self.longest)

    def best_pace(self, observed: Tensor) -> Tensor:  # [..., W] -> [...]
        assert self.pace_head
        return self.pace_head(observed.detach()).squeeze(-1)

    def returns_to_go(
        self, rows: Tensor, earned: Tensor, observed: Tensor, steps: Tensor
    ) -> Tensor:
        remaining = (self.targets(rows) - earned).float()
        if self.asks_for_the_best:
            return remaining.minimum(self.best_pace(observed) * self.pace_unit(steps))
        return remaining

    def return_tokens(self, returns_to_go: Tensor) -> Tensor:  # [...] -> [..., W]
        return self.embed_return(returns_to_go[..., None] / self.return_scale).tanh()

    def observation_tokens(self, rows: Tensor) -> Tensor:  # [..., row size] -> [..., W]
        tokens = self.embed_observation(self.encoder(rows.flatten(0, -2))).tanh()
        return tokens.unflatten(0, rows.shape[:-1])

    def gated(self, observed: Tensor, returns_to_go: Tensor, steps: Tensor) -> Tensor:  # [..., W]
        """Observations' tokens, scaled and shifted by the return wanted from the steps left."""
        if not self.gate:
            return observed
        wanted = [returns_to_go / self.return_scale, returns_to_go / self.pace_unit(steps)]
        scale, shift = self.gate(torch.stack(wanted, dim=-1)).tanh().chunk(2, dim=-1)
        return torch.addcmul(observed + shift, observed, scale)

    def action_tokens(self, actions: Tensor) -> Tensor:
        actions = self.from_env(actions)
        inputs = actions if self.discrete else self.action_codec.features(actions)
        return self.embed_action(inputs).tanh()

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
        return self.head(self.norm(last(x, read=3 * steps + TOKENS.index("observation"))))

    def forward(  # type: ignore[override]
        self, returns_to_go: Tensor, observed: Tensor, actions: Tensor, start: Tensor
    ) -> Tensor:  # windows [B, K, ...] -> [B, K, action_size]
        """`observed` are the observations' tokens. The outputs are not masked."""
        steps = torch.arange(observed.shape[1], device=start.device).expand(len(start), -1)
        observed = self.gated(observed, returns_to_go, start[:, None] + steps)
        tokens = [self.return_tokens(returns_to_go), observed, self.action_tokens(actions)]
        return self.predict(torch.stack(tokens, dim=2), start, steps)

    # Acting. Each observation is encoded once, and its token kept.

    @torch.inference_mode()
    def action_outputs(self, observations: Tree, envs: Envs = None, tasks: Tasks = None) -> Tensor:
        rows, history = self.to_rows(observations, tasks), self.history
        ids = history.admit(envs, len(rows))
        if history.awaiting[ids].any():
            raise InputError(
                "A Decision Transformer needs observe(actions, rewards) after each act, "
                "or reset() for a new episode."
            )
        history.awaiting[ids] = True
        observed = self.observation_tokens(rows).float()
        earned, now = (torch.from_numpy(x[ids]) for x in (history.earned, history.steps))
        now = now.to(rows.device)
        returns = self.returns_to_go(rows, earned.to(observed), observed, now)
        observed = self.gated(observed, returns, now).float()
        history.put("return", ids, self.return_tokens(returns).float())
        history.put("observation", ids, observed)
        history.put("action", ids, observed)  # not known yet, and seen by nothing before it

        start = np.maximum(history.steps[ids] + 1 - self.context, 0)
        newest = history.steps[ids] - start
        steps = start[:, None] + np.arange(newest.max() + 1)
        tokens = torch.stack([history.get(kind, ids, steps) for kind in TOKENS], dim=2)
        start, newest = (torch.from_numpy(x).to(rows.device) for x in (start, newest))
        outputs = self.predict(tokens, start, newest[:, None])[:, 0]
        return self.apply_mask(self.sampled(outputs, envs), rows)

    @torch.inference_mode()
    def observe(self, actions: Tree, rewards: np.ndarray, envs: Envs = None) -> None:
        history, flat = self.history, torch.from_numpy(self.action_codec.flatten(actions))
        ids = history.admit(envs, len(flat))
        history.put("action", ids, self.action_tokens(flat.to(self.action_scale.device)).float())
        history.earned[ids] += rewards
        history.steps[ids] += 1
        history.awaiting[ids] = False

    def recall(self, parts: Sequence[Tensor], **episode: Tensor) -> Tensor:
        actions, rewards = episode["actions"], episode["rewards"]
        earned = torch.cat([rewards.new_zeros(1), rewards]).double().cumsum(0)  # [T + 1]
        now = torch.ones_like(earned, dtype=torch.long).sum(0, keepdim=True) - 1  # [1], holding T
        start = (now + 1 - self.context).clamp(min=0)
        # A whole window, so that no shape depends on T. Its padding comes last and is not seen.
        steps = (start + torch.arange(self.context, device=now.device)).minimum(now)
        rows = rows_at(parts, now - steps)
        # The newest action is unknown. Nothing before it can see its token, so any value serves.
        unknown = self.action_centre.reshape(1, *self.action_codec.shape).to(actions.dtype)
        observed = self.observation_tokens(rows)
        returns = self.returns_to_go(rows, earned[steps], observed, steps)
        tokens = [
            self.return_tokens(returns),
            self.gated(observed, returns, steps),
            self.action_tokens(torch.cat([actions, unknown])[steps]),
        ]
        outputs = self.predict(torch.stack(tokens, dim=1)[None], start, (now - start)[None])
        return self.apply_mask(outputs[0], rows[-1:])

    def describe(self) -> dict[str, Any]:
        target = self.settings["task_returns"] if self.aims_by_task else self.target_return
        return super().describe() | {"target_return": target}


class DT(Supervised[DTConfig, DecisionTransformer]):
    def __init__(self, config: DTConfig, data: TrainingData) -> None:
        returns_to_go, returns = data.column("returns_to_go"), data.table.returns()
        assert returns is not None  # or there would be no returns-to-go
        quantile = 1 if config.best_return else 0.9
        typical = float(np.sqrt(np.square(returns_to_go).mean()))
        longest = int(data.column("timesteps").max()) + 1
        last_start = max(0, longest - config.context)
        fitted = {
            "times": min(last_start + 1, MAX_TIMES) if config.time_embedding else 1,
            "return_scale": config.return_scale or typical or 1.0,
            "default_return": float(np.quantile(returns[data.training_episodes], quantile)),
        } | ({"longest": longest} if config.best_return else {})
        if policy := data.init:
            _follow_new_returns(policy, fitted, typical)
        else:
            shape = {"context", "width", "blocks", "heads", "dropout", "norm_first"}
            settings = config.model_dump(include=shape) | fitted | config.encoding
            policy = DecisionTransformer(data.observation_space, data.action_space, **settings)
        policy.set_task_returns(_task_returns(policy, data, returns, quantile))
        policy.target_return = config.validation.target_return
        data.fit(policy, config.normalize)
        self.highest = float(returns_to_go.max())
        super().__init__(config, policy, betas=(0.9, 0.95))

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
        config, policy = self.config, self.policy
        rows, returns, steps = batch["observations"], batch["returns_to_go"], batch["timesteps"]
        observed = policy.observation_tokens(rows)
        outputs = policy(returns, observed, batch["played_actions"], steps[:, 0])
        outputs = policy.apply_mask(outputs, rows)
        if not (config.best_return and torch.is_grad_enabled()):
            return imitation_metrics(policy, outputs, batch, config.loss)

        unit, best, weights = policy.pace_unit(steps), policy.best_pace(observed), batch["weights"]
        errors = returns / unit - best
        sides = torch.where(errors > 0, config.expectile, 1 - config.expectile)
        pace_loss = (sides * errors.square() * weights).sum()
        # A prize at the end is no better for coming late, when fewer steps are left.
        behind = (errors.detach().maximum((returns - self.highest) / unit)).clamp(max=0)
        weights = weights * (LEAST_WEIGHT + (behind / PACE_TEMPERATURE).exp())
        cloning = imitation_metrics(policy, outputs, {**batch, "weights": weights}, config.loss)
        return {"loss": cloning["loss"] + pace_loss, "pace_loss": pace_loss}


def _task_returns(
    policy: DecisionTransformer, data: TrainingData, returns: np.ndarray, quantile: float
) -> dict[str, float]:
    """Tasks' returns differ. Not where each sentence has too few episodes to show its best."""
    tokenizer, tasks = data.language.inputs.get(TASK), data.table.tasks
    if not (tokenizer and tasks and data.language.needs_tasks) or tokenizer.open_ended:
        return {}
    spellings = {words_of(sentence): sentence for sentence in tokenizer.sentences}
    return policy.settings.get("task_returns", {}) | {
        spellings[words_of(tasks[episodes[0]] or "")]: float(
            np.quantile(returns[episodes], quantile)
        )
        for episodes in episodes_by_task(data.table, data.training_episodes)
    }


def _follow_new_returns(init: DecisionTransformer, fitted: dict[str, Any], typical: float) -> None:
    """It aims for what the new demos earn. Its return scale stays, unless they saturate it."""
    init.settings["default_return"] = fitted["default_return"]
    if init.longest:
        init.settings["longest"] = max(init.longest, fitted["longest"])
    if typical > MAX_SPREAD * init.return_scale:
        warn(f"Returns near {typical:.3g} exceed the init's return_scale, so they now set it.")
        init.settings["return_scale"] = typical
