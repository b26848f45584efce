"""The settings of each kind of expert. Imports no torch."""

from typing import Any, ClassVar, Literal

from pydantic import field_validator, model_validator

from .config import (
    Activation,
    Channels,
    Config,
    Count,
    ExpertConfig,
    Fraction,
    Layers,
    NonNegative,
    Number,
    Positive,
    Size,
    Texts,
    Whole,
)


class LoadConfig(ExpertConfig):
    algo: str = "load"
    source: str
    """A `models:/…` URI, a policy folder, a Stable-Baselines3 zip, or `my_policy.py:act`."""
    files: Texts = ()
    """Files or folders that `my_policy.py` reads. Changing one reruns the stage."""
    trust: bool = False
    """Run the code that a model from elsewhere bundles."""


class Hindsight(Config):
    strategy: Literal["future", "final", "episode"] = "future"
    """The new goal is one achieved later in the episode, at its end, or anywhere in it."""
    fraction: Fraction = 0.8
    """The share of samples that get a new goal."""


class ReplayConfig(ExpertConfig):
    """What the experts that learn from a replay share."""

    hidden: Layers = (128, 128)
    """Widths of the hidden layers."""
    lr: Positive = 1e-3
    """Adam's learning rate."""
    anneal: bool = True
    """Lower the learning rate linearly to 0 at `max_steps`."""
    gamma: Fraction = 0.99
    """The discount."""
    batch_size: Size = 128
    """Samples in an update."""
    replay_size: Count = 100_000
    """Steps that the replay holds."""
    warmup_steps: Whole | None = None
    """Random steps before the first update. Default: a tenth of `max_steps`, and at most 5,000."""
    hold_steps: Size = 32
    """The warm-up holds each action for up to this many steps, so that it gets further."""
    steps_per_round: Count = 32
    """Env steps between rounds of updates."""
    episodes_per_round: Size | None = None
    """Finished episodes between rounds, in place of `steps_per_round`."""
    updates_per_round: Size = 8
    """Updates in a round."""
    n_step: Size = 3
    """Rewards summed in a target before it bootstraps. With `her`, it is always 1."""
    reward_offset: Number = 0.0
    """Added to every reward in the targets. −1 turns a prize of 1 into a cost for each step."""
    her: Hindsight | None = None
    """Hindsight replay, for envs with goals: `true`, a strategy's name, or a table."""
    normalize: bool = True
    """Scale observations by their bounds, or where they have none, by the warm-up's spread."""

    @field_validator("her", mode="before")
    @classmethod
    def _switch_or_strategy(cls, her: Any) -> Any:
        if isinstance(her, bool):
            return {} if her else None
        return {"strategy": her} if isinstance(her, str) else her


class DQNConfig(ReplayConfig):
    continuous: ClassVar[bool] = False

    algo: str = "dqn"
    channels: Channels = (32, 64, 64)
    """Of the three convolutions that encode an image."""
    head_hidden: Layers = ()
    """Further hidden layers in each head."""
    double: bool = True
    """Let the online network choose the action that the target network values."""
    dueling: bool = True
    """Q = V + A − mean(A)."""
    gap: Fraction = 0.8
    """Advantage learning: widen the gaps between actions' values by 1 / (1 − gap); 0 is none."""
    value_range: tuple[Number, Number] | None = None
    """Clamp targets to the values that are possible, as `[lowest, highest]`."""
    loss: Literal["huber", "mse"] = "mse"
    """The loss on the TD error. Huber is slow to learn from rare endings."""
    weight_decay: NonNegative = 0.0
    """AdamW's, on every parameter."""
    max_grad_norm: NonNegative = 10.0
    """Gradient clipping; 0 is none."""
    target_every: Count = 50
    """Updates between moves of the target network."""
    tau: Fraction = 1.0
    """How far each move takes it towards the online network; 1 is a copy."""
    epsilon_start: Fraction = 1.0
    """The first chance of a random action."""
    epsilon_end: Fraction = 0.05
    """The chance that it decays to."""
    epsilon_decay_steps: Count = 5_000
    """The time constant of that exponential decay."""


class SACConfig(ReplayConfig):
    discrete: ClassVar[bool] = False

    algo: str = "sac"
    n_step: Size = 1
    tau: Fraction = 0.01
    """How far each update moves the target critics towards the critics."""
    alpha: Positive = 0.2
    """The first temperature."""
    alpha_lr: Positive = 1e-3
    """The learning rate of the temperature's logarithm."""
    target_entropy: Number | None = None
    """Default: minus the number of action dimensions."""


class ClippedConfig(ExpertConfig):
    """What both kinds of PPO share."""

    hidden: Layers = (64, 64)
    """Widths of the hidden layers."""
    channels: Channels = (32, 64, 64)
    """Of the three convolutions that encode an image."""
    shared: bool = False
    """Actor and critic share the `hidden` layers."""
    head_hidden: Layers = ()
    """Further hidden layers for each of actor and critic."""
    activation: Activation = "tanh"
    """Between hidden layers."""
    lr: Positive = 1e-3
    """Adam's learning rate."""
    anneal: bool = True
    """Lower the learning rate linearly to 0 at `max_steps`."""
    gamma: Fraction = 0.98
    """The discount."""
    gae_lambda: Fraction = 0.95
    """λ of generalised advantage estimation."""
    steps_per_round: Count = 1024
    """Env steps between rounds of updates."""
    batch_size: Size = 256
    """Samples in an update."""
    clip: Positive = 0.2
    """How far the probability ratio may leave 1."""
    value_weight: NonNegative = 0.5
    """The critic's share of the loss."""
    entropy_weight: NonNegative = 0.0
    """The entropy bonus."""
    max_grad_norm: NonNegative = 0.5
    """Gradient clipping; 0 is none."""
    normalize: bool = True
    """Standardise observations."""
    normalize_advantages: bool = True
    """Standardise advantages, so that one rate suits any env's rewards."""

    @model_validator(mode="after")
    def _a_round_fits(self) -> "ClippedConfig":
        if self.max_steps < self.steps_per_round:
            raise ValueError(
                f"max_steps ({self.max_steps}) must be at least steps_per_round "
                f"({self.steps_per_round}), or there would be no update"
            )
        return self


class PPOConfig(ClippedConfig):
    algo: str = "ppo"
    epochs: Size = 10
    """Passes over each round's steps."""


class OffPolicyPPOConfig(ClippedConfig):
    algo: str = "offpolicy-ppo"
    gae_lambda: Fraction = 0.9
    steps_per_round: Count = 256
    updates_per_round: Size = 10
    """Updates in a round."""
    replay_size: Count = 2_048
    """Steps that the replay holds."""
