"""Each algorithm's settings, and its registration. Imports no torch."""

from dataclasses import dataclass
from typing import ClassVar, Generic, Literal, TypeVar

from pydantic import model_validator

from .config import (
    Activation,
    Count,
    ExpertConfig,
    Fraction,
    Layers,
    NonNegative,
    Number,
    Positive,
    Size,
    StudentConfig,
    Whole,
)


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
    updates_per_round: Size = 8
    """Updates in a round."""
    n_step: Size = 3
    """Rewards summed in a target before it bootstraps."""
    normalize: bool = True
    """Scale observations by their bounds, or where they have none, by the warm-up's spread."""


class DQNConfig(ReplayConfig):
    continuous: ClassVar[bool] = False

    algo: str = "dqn"
    head_hidden: Layers = ()
    """Further hidden layers in each head."""
    double: bool = True
    """Let the online network choose the action that the target network values."""
    dueling: bool = True
    """Q = V + A − mean(A)."""
    gap: Fraction = 0.8
    """Advantage learning: widen the gaps between actions' values by 1 / (1 − gap); 0 is none."""
    loss: Literal["huber", "mse"] = "mse"
    """The loss on the TD error. Huber is slow to learn from rare endings."""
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


class SupervisedConfig(StudentConfig):
    """What the students that minimise one loss share."""

    optimizer: Literal["adam", "sgd"] = "adam"
    """AdamW, or SGD with momentum 0.9."""
    weight_decay: NonNegative = 0.0
    """Decoupled from the gradient, and on linear and convolution weights only."""
    max_grad_norm: NonNegative = 0.0
    """Gradient clipping; 0 is none."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """The learning rate after the warm-up."""
    warmup_updates: Whole = 0
    """Updates over which the learning rate rises to `lr`."""
    normalize: bool = True
    """Standardise observations by the training episodes. Off: images are divided by 255."""


class BCConfig(SupervisedConfig):
    algo: str = "bc"
    hidden: Layers = (128, 128)
    """Widths of the hidden layers."""
    activation: Activation = "relu"
    """Between hidden layers."""
    loss: Literal["l1", "mse"] = "l1"
    """For continuous actions. Discrete ones use cross-entropy."""
    squash: bool = False
    """End continuous actions in tanh, in place of clipping them to their bounds."""


class DistillConfig(SupervisedConfig):
    continuous: ClassVar[bool] = False
    needs: ClassVar[tuple[str, ...]] = ("logits", "values")

    algo: str = "distill"
    hidden: Layers = (128, 128)
    """Widths of the shared hidden layers."""
    head_hidden: Layers = ()
    """Further hidden layers in each head."""
    value_weight: NonNegative = 1.0
    """The value's share of the loss."""


class DTConfig(SupervisedConfig):
    needs: ClassVar[tuple[str, ...]] = ("returns_to_go", "timesteps", "played_actions")
    acting: ClassVar[tuple[str, ...]] = ("sample", "target_return")

    algo: str = "dt"
    updates: Count = 1_500
    batch_size: Size = 32
    warmup_updates: Whole = 100
    weight_decay: NonNegative = 1e-4
    max_grad_norm: NonNegative = 1.0
    context: Size = 10
    """Steps that the model sees. Each is three tokens: return-to-go, observation, action."""
    width: Size = 64
    """The size of a token."""
    blocks: Size = 2
    """Transformer blocks."""
    heads: Size = 2
    """Attention heads; must divide `width`."""
    dropout: Fraction = 0.0
    """On embeddings, and on the outputs of attention and MLP."""
    norm_first: bool = True
    """LayerNorm before each sublayer, in place of after each residual sum."""
    time_embedding: bool = True
    """Tell the model at which step of the episode its window starts."""
    loss: Literal["l1", "mse"] = "l1"
    """For continuous actions. Discrete ones use cross-entropy."""
    return_scale: Positive | None = None
    """Divides returns-to-go. Default: their root mean square in the training episodes."""
    target_return: Number | None = None
    """The return asked for when acting. Default: the 90th percentile of the demos' returns."""

    @property
    def window(self) -> int:
        return self.context

    @model_validator(mode="after")
    def _heads_divide_width(self) -> "DTConfig":
        if self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width})")
        return self


C = TypeVar("C", covariant=True)


@dataclass(frozen=True)
class Algorithm(Generic[C]):
    config: type[C]
    learner: str  # ".module:Class", imported when a stage needs it


EXPERTS: dict[str, Algorithm[ExpertConfig]] = {
    "dqn": Algorithm(DQNConfig, ".dqn:DQN"),
    "ppo": Algorithm(PPOConfig, ".ppo:PPO"),
    "offpolicy-ppo": Algorithm(OffPolicyPPOConfig, ".offpolicy_ppo:OffPolicyPPO"),
    "sac": Algorithm(SACConfig, ".sac:SAC"),
}

STUDENTS: dict[str, Algorithm[StudentConfig]] = {
    "bc": Algorithm(BCConfig, ".bc:BC"),
    "distill": Algorithm(DistillConfig, ".distill:Distill"),
    "dt": Algorithm(DTConfig, ".dt:DT"),
}

# A stored policy names its kind. These names are part of the policy format.
POLICIES: dict[str, str] = {
    "q": ".dqn:QPolicy",
    "actor-critic": ".actor_critic:ActorCritic",
    "squashed-gaussian": ".sac:SquashedGaussian",
    "mlp": ".bc:MLPPolicy",
    "dt": ".dt:DecisionTransformer",
}
