"""The Decision Transformer's settings."""

from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ..base.config import Count, Fraction, NonNegative, Number, Positive, Size, Whole
from .supervised_config import ParallelConfig

if TYPE_CHECKING:
    from ..base.schema import Schema


class DTConfig(ParallelConfig):
    imitates: ClassVar[bool] = False  # it acts on other returns than it is validated on
    needs: ClassVar[tuple[str, ...]] = ("returns_to_go", "timesteps", "played_actions")
    starts_from: ClassVar[tuple[str, ...]] = ("dt",)
    acting: ClassVar[tuple[str, ...]] = (*ParallelConfig.acting, "target_return")

    algo: str = "dt"
    updates: Count | None = None  # pyright: ignore[reportIncompatibleVariableOverride]
    """The budget, in gradient steps. Default: a seventh of its datasets' steps, from 1,500 to
    10,000."""
    batch_size: Size = 64
    lr: Positive | None = None  # pyright: ignore[reportIncompatibleVariableOverride]
    """The peak learning rate. Default: 0.003; or 0.001 with images, an `init`, or a
    `width` over 64."""
    warmup_updates: Whole = 100
    weight_decay: NonNegative = 1e-4
    max_grad_norm: NonNegative = 1.0
    context: Size = 5
    """Steps that the model sees. Each is three tokens: return-to-go, observation, action."""
    width: Size = 32
    """The size of a token."""
    blocks: Size = 2
    """Transformer blocks."""
    heads: Size = 2
    """Attention heads; must divide `width`."""
    dropout: Annotated[Fraction, Field(lt=1)] = 0.0
    """On embeddings, and on the outputs of attention and MLP."""
    norm_first: bool = True
    """LayerNorm before each sublayer, in place of after each residual sum."""
    time_embedding: bool = False
    """Tell the model at which step of the episode its window starts. In mixed demos that misleads,
    as only the poor episodes are in some states late."""
    loss: Literal["l1", "mse"] = "l1"
    """For continuous actions. Discrete ones use cross-entropy."""
    return_scale: Positive | None = None
    """Divides returns-to-go. Default: their root mean square in the training episodes."""
    target_return: Number | None = None
    """The return that it is conditioned on when acting. Default: the demos' highest, capped at each
    step by what the demos show from its state; or without `best_return`, their 90th
    percentile."""
    best_return: bool = True
    """Also learn the best return that the demos show from each state, and learn most from the steps
    that earn it. Off is the paper's model."""
    expectile: Annotated[Fraction, Field(gt=0, lt=1)] = 0.9999
    """How near that is to the very best; 0.5 is the mean."""

    @property
    def window(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.context

    def for_steps(self, steps: int) -> Self:
        return self.with_values(updates=self.updates or min(max(steps // 700 * 100, 1500), 10_000))

    def for_schema(self, schema: "Schema", reordered: bool = False) -> Self:
        lr = self.lr or (1e-3 if schema.has_images or self.init or self.width > 64 else 3e-3)
        return super().for_schema(schema, reordered).with_values(lr=lr)

    def products_per_update(self) -> int:
        return self.batch_size * 3 * self.context * self.blocks * 12 * self.width**2

    @model_validator(mode="after")
    def _heads_divide_width(self) -> "DTConfig":
        if self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width})")
        return self
