"""Fine-tuning's settings."""

from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field

from ..base.config import Count, Fraction, Layers, Positive, Size
from ..base.student_config import StudentConfig, StudentValidation


class ByReward(NamedTuple):
    """The settings whose defaults depend on what it learns from."""

    actor_lr: float
    actor_hidden: tuple[int, ...]
    critic_hidden: tuple[int, ...]
    n_step: int


# Success says little about each action, so it is followed more warily.
FROM_SUCCESS = ByReward(1e-4, (128, 128), (128, 128), n_step=3)
FROM_REWARDS = ByReward(3e-4, (256, 256), (256, 256), n_step=1)


class FinetuneValidation(StudentValidation):
    episodes: Annotated[int, Field(ge=10, le=10**6)] = 100  # pyright: ignore[reportIncompatibleVariableOverride]
    """The most episodes on which the result is compared with its start. At least 10. Fewer
    than it allows are run if they settle it."""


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
    reports it, unless `evaluation.score` is `return` and the start's returns vary."""
    lr: Positive = 5e-4
    """The critics' learning rate."""
    actor_lr: Positive | None = None
    """The residual's learning rate. Default: 1e-4 from success, and 3e-4 from rewards."""
    actor_hidden: Layers | None = None
    """Widths of the residual's hidden layers. Default: two of 128 from success, or of 256."""
    critic_hidden: Layers | None = None
    """Likewise the critics', unless the init brings its own."""
    gamma: Annotated[Fraction, Field(lt=1)] = 0.99
    """The discount for each env step."""
    n_step: Size | None = None
    """Actions, or chunks, whose rewards a critic's target sums. Default: 3 from success, or 1."""
    tau: Annotated[Fraction, Field(gt=0)] = 0.02
    """How far the target critics move at every second update."""
    noise: Positive | None = None
    """Each episode draws its level of exploration from 0 to this. A continuous action gets noise
    of that many deviations of the init's actions. A discrete one is random with half that
    chance. Default: 0.4, or 0.2 for a flow policy, whose actions vary already."""
    penalty: Positive = 0.3
    """The weight of the residual's square, in deviations of the init's actions, beside the value,
    in deviations of the return. It falls to a tenth over the budget."""
    warmup_fraction: Annotated[Fraction, Field(lt=1)] = 0.1
    """The share of the budget in which only the critics learn."""
    validation: FinetuneValidation = FinetuneValidation()  # pyright: ignore[reportIncompatibleVariableOverride]

    def by_reward(self, success: bool) -> ByReward:
        given = {k: v for k, v in self if k in ByReward._fields and v is not None}
        return (FROM_SUCCESS if success else FROM_REWARDS)._replace(**given)

    @staticmethod
    def refusal(kind: str) -> str:
        """For an init of a kind that has no residual form."""
        what = "a Decision Transformer" if kind == "dt" else "a network of your own"
        return (
            f"{what} cannot be fine-tuned, as a residual goes only on our plain, chunked and flow "
            "networks. Record demos from it, clone them with 'bc', and fine-tune that."
        )
