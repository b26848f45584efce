"""What a request says beside its observation. docs/serving.md describes the protocol."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from ...rl_core.base.config import Config, Number, Positive, Whole
from ...rl_core.base.episode import Ending
from ...rl_core.base.errors import InputError
from ...rl_core.base.parsing import about, parse
from .client import unpack

MAX_REQUEST_BYTES = 32 * 2**20
MAX_PROMPT_LENGTH = 2000


class Report(Config):
    """A request's `demoflow` map. A plain openpi client sends none."""

    # Of this observation in its episode. A client that gives it sends a message at every tick.
    step: Whole | None = None
    reset: bool = False  # it starts an episode, as step 0 does
    reply: bool = True
    # Of the tick before.
    action: Any = None
    intervention: bool = False
    reward: Number | None = None
    # With an episode's last message.
    end: bool = False
    success: bool | None = None
    ending: Ending = "unknown"
    # With its first.
    names: dict[str, Annotated[tuple[str, ...], Field(max_length=10_000)]] = Field({})
    rate: Positive | None = None
    robot: str | None = None


@dataclass(frozen=True)
class Request:
    parts: dict[Any, Any]  # all its other keys
    prompt: str | None
    report: Report


def read_request(message: bytes | str) -> Request:
    if isinstance(message, str):
        raise InputError("A request is a binary frame of msgpack, not text.")
    if len(message) > MAX_REQUEST_BYTES:
        raise InputError(
            f"The request is too large: {len(message) / 2**20:.1f} MiB, where the limit is "
            f"{MAX_REQUEST_BYTES // 2**20}. Send images as uint8, at the size that the policy sees."
        )
    try:
        parts = unpack(message)
    except (ValueError, TypeError, KeyError, OverflowError, SyntaxError) as error:
        why = str(error)[:200] or type(error).__name__
        raise InputError(f"The request is not msgpack with openpi's arrays: {why}.") from None
    if not isinstance(parts, dict):
        raise InputError('A request is a map of parts by name, as {"observation": [0.1, 0.2]}.')
    report = parts.pop("demoflow", {})
    if not isinstance(report, dict):
        raise InputError("The request's `demoflow` should be a map.")
    with about("In the request's `demoflow`"):
        report = parse(Report, report)
    prompt = parts.pop("prompt", None)
    return Request(parts, None if prompt is None else text_of("prompt", prompt) or None, report)


def text_of(name: str, value: Any) -> str:
    value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    if not isinstance(value, str) or len(value) > MAX_PROMPT_LENGTH:
        raise InputError(f"'{name}' should be text, of at most {MAX_PROMPT_LENGTH:,} characters.")
    return value.strip()
