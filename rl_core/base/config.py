"""Settings that every algorithm shares. Imports no torch, so that a typo is refused at once.

The string under a field is its entry in docs/config.md.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)


def _number(value: Any) -> Any:
    """Read `"1e5"` and `"10_000"` as numbers, and refuse `true` as 1."""
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    if isinstance(value, str):
        for parse in (int, float):
            try:
                return parse(value)
            except ValueError:
                continue
    return value


_NUMBER = BeforeValidator(_number)
Number = Annotated[float, _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Fraction = Annotated[float, Field(ge=0, le=1), _NUMBER]
Count = Annotated[int, Field(ge=1, le=10**12), _NUMBER]
Whole = Annotated[int, Field(ge=0, le=10**12), _NUMBER]
Size = Annotated[int, Field(ge=1, le=2**16), _NUMBER]
Seed = Annotated[int, Field(ge=0, lt=2**32), _NUMBER]
Episodes = Annotated[int, Field(ge=1, le=10**6), _NUMBER]
Layers = Annotated[tuple[Size, ...], Field(max_length=100)]
_ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Texts = Annotated[tuple[str, ...], Field(max_length=1000), _ONE_OR_MANY]
Channels = tuple[Size, Size, Size]
Activation = Literal["relu", "tanh", "gelu"]
Score = Annotated[str, Field(pattern=r"^(return|success|max_reward|info\..+)$")]
Device = Literal["cpu", "cuda", "mps", "auto"]


class Config(BaseModel):
    """Frozen settings that refuse unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _choices_ignore_case(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, str):
            for option in (annotation, *get_args(annotation)):
                if get_origin(option) is Literal and value.strip().lower() in get_args(option):
                    return value.strip().lower()
        return value


class StageConfig(Config):
    seed: Seed | None = None
    """Pins this stage's seed, so that all of the experiment's `seeds` share its result."""
    threads: Annotated[int, Field(ge=1, le=1024), _NUMBER] | None = None
    """Torch threads. Default: the top-level `threads`."""
    device: Device | None = None
    """Default: the top-level `device`."""

    def products_per_update(self) -> int | None:
        """Roughly, in a forward pass over a batch. It decides what `device = "auto"` means."""
        return None


def mlp_products(*layers: Sequence[int]) -> int:
    """For one sample, between hidden layers of these widths."""
    return sum(a * b for a, b in pairwise(width for widths in layers for width in widths))
