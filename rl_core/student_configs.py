"""The settings of each kind of student. Imports no torch."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from .config import (
    Activation,
    Channels,
    Count,
    Fraction,
    Layers,
    NonNegative,
    Number,
    Positive,
    Size,
    StudentConfig,
    Whole,
)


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
    channels: Channels = (32, 64, 64)
    """Of the three convolutions that encode an image."""
    encoder: str | None = None
    """Your own torch module from observations to features, as `my_encoder.py:MyEncoder`."""

    @property
    def encoding(self) -> dict[str, Any]:
        return {"encoder": self.encoder} if self.encoder else {"channels": self.channels}


class ParallelConfig(SupervisedConfig):
    """What the students that can train on several ranks share."""

    world_size: Annotated[Size, Field(le=1024)] = 1
    """Ranks that share each batch, started through `torchrun`."""
    nodes: Size = 1
    """Machines that the ranks are spread over. The others run `demoflow join`."""
    rendezvous: Annotated[str, Field(pattern=r"^\w[\w.-]*:\d{1,5}$")] | None = None
    """With several nodes, the `HOST:PORT` at which the others reach this machine."""

    @model_validator(mode="after")
    def _ranks_fit(self) -> "ParallelConfig":
        if self.world_size % self.nodes:
            raise ValueError(f"nodes ({self.nodes}) must divide world_size ({self.world_size})")
        if self.batch_size < self.world_size:
            raise ValueError(f"batch_size must be at least world_size ({self.world_size})")
        if self.nodes > 1 and self.rendezvous is None:
            raise ValueError("several nodes need a rendezvous, such as 'node0:29500'")
        return self


class MLPConfig(SupervisedConfig):
    """What the students with a plain network share."""

    hidden: Layers = (128, 128)
    """Widths of the hidden layers."""
    activation: Activation = "relu"
    """Between hidden layers."""
    loss: Literal["l1", "mse"] = "l1"
    """For continuous actions. Discrete ones use cross-entropy."""
    squash: bool = False
    """End continuous actions in tanh, in place of clipping them to their bounds."""


class BCConfig(MLPConfig, ParallelConfig):
    algo: str = "bc"
    top_fraction: Annotated[Fraction, Field(gt=0)] = 1.0
    """Clone only this share of the episodes, those with the highest returns."""


class DAggerConfig(MLPConfig):
    needs_expert: ClassVar[bool] = True

    algo: str = "dagger"
    demo_steps: Count | None = None
    """Start from the demos' first episodes, up to this many steps. Default: all of them."""
    rounds: Size = 10
    """Times that the student plays, evenly spaced between the updates."""
    labels_per_round: Count = 500
    """Steps that the student plays in a round. The expert labels each."""
    num_envs: Size = 1
    """Episodes played side by side. Those still running when a round ends are dropped."""

    @model_validator(mode="after")
    def _rounds_fit(self) -> "DAggerConfig":
        if self.updates <= self.rounds:
            raise ValueError(f"updates must be more than rounds ({self.rounds})")
        if self.labels == "probabilities":
            raise ValueError("labels cannot be 'probabilities', as the expert gives actions")
        return self


class IQLConfig(MLPConfig):
    needs: ClassVar[tuple[str, ...]] = (
        *("rewards", "next_observations", "terminated", "played_actions"),
    )

    algo: str = "iql"
    gamma: Annotated[Fraction, Field(lt=1)] = 0.98
    """The discount."""
    expectile: Annotated[Fraction, Field(gt=0, lt=1)] = 0.8
    """How far a state's value leans towards its best demonstrated actions; 0.5 is their mean."""
    beta: NonNegative = 3.0
    """Actions are cloned with weight exp(beta × advantage), in standard deviations of advantage."""
    max_weight: Positive = 100.0
    """The largest such weight."""
    tau: Fraction = 0.02
    """How far each update moves the target critics towards the critics."""
    unknown_endings: Literal["terminated", "truncated"] | None = None
    """How to read episodes whose ending was not recorded. Default: leave their last step out."""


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


class DTConfig(ParallelConfig):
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
    dropout: Annotated[Fraction, Field(lt=1)] = 0.0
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
