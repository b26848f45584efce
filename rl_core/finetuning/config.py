"""Fine-tuning's settings."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from ..base.config import Count, Episodes, Fraction, Layers, Positive, Size, mlp_products
from ..base.student_config import StudentConfig, StudentValidation


class FinetuneValidation(StudentValidation):
    episodes: Annotated[Episodes, Field(ge=10)] = 100  # pyright: ignore[reportIncompatibleVariableOverride]
    """The most episodes on which the result is compared with its start. Fewer are run if they
    settle it."""


class FinetuneConfig(StudentConfig):
    composite: ClassVar[bool] = True
    imitates: ClassVar[bool] = False
    needs_datasets: ClassVar[bool] = False

    algo: str = "finetune"
    max_steps: Count = 100_000
    """The budget, in env steps. It does not include validation's episodes."""
    updates: Count | None = None  # pyright: ignore[reportIncompatibleVariableOverride]
    """Gradient steps in all. Default: one for each action, or each chunk of actions."""
    reward: Literal["auto", "env", "success"] = "auto"
    """Learn from the env's rewards, or from its success alone. `auto` takes success where the env
    reports it, unless `evaluation.score` is `return`."""
    lr: Positive = 5e-4
    """The critics' learning rate."""
    actor_lr: Positive = 1e-4
    """The residual's learning rate."""
    actor_hidden: Layers = (128, 128)
    """Widths of the residual's hidden layers."""
    critic_hidden: Layers = (128, 128)
    """Widths of the critics' hidden layers, unless the init brings its own critics."""
    gamma: Annotated[Fraction, Field(lt=1)] = 0.99
    """The discount for each env step."""
    n_step: Size = 3
    """Actions, or chunks, whose rewards a critic's target sums."""
    tau: Annotated[Fraction, Field(gt=0)] = 0.02
    """How far the target critics move at every second update."""
    noise: Positive = 0.4
    """Each episode draws its level of exploration from 0 to this. A continuous action gets noise
    of that many deviations of the init's actions. A discrete one is random with half that
    chance."""
    penalty: Positive = 0.3
    """The weight of the residual's square, in deviations of the init's actions, beside the value,
    in deviations of the return."""
    final_penalty: Positive = 0.03
    """The penalty moves geometrically to this."""
    warmup_fraction: Annotated[Fraction, Field(lt=1)] = 0.1
    """The share of the budget in which only the critics learn."""
    validation: FinetuneValidation = FinetuneValidation()  # pyright: ignore[reportIncompatibleVariableOverride]

    def products_per_update(self) -> int:
        return self.batch_size * mlp_products(self.critic_hidden)

    @staticmethod
    def refusal(kind: str) -> str:
        """For an init of a kind that has no residual form."""
        what = "a Decision Transformer" if kind == "dt" else "a network of your own"
        return (
            f"{what} cannot be fine-tuned, as a residual goes only on our plain, chunked and flow "
            "networks. Record demos from it, clone them with 'bc', and fine-tune that."
        )
