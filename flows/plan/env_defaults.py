"""An expert's defaults, chosen by the kind of env: a new env has no recipe to start from."""

import contextlib

from gymnasium.spaces import Box

from ...rl_core.base.errors import InputError
from ...rl_core.base.expert_config import EnvKind
from ...rl_core.base.parsing import parse
from ...rl_core.base.schema import Schema
from ...rl_core.base.spaces import is_image
from ..settings.experiment import Experiment
from .facts import EnvViews

SMALLEST_LARGE = 8  # observed numbers. Classic control has up to 6, and LunarLander 8


def with_env_defaults(experiment: Experiment, env: EnvViews | None) -> Experiment:
    if (expert := experiment.expert) is None or env is None:
        return experiment
    for name, value in expert.defaults_by_env.get(_kind_of(env.expert), {}).items():
        # Each alone gives way to settings that it does not fit, such as a budget below its round.
        with contextlib.suppress(InputError):
            expert = parse(type(expert), {name: value, **expert.model_dump(exclude_unset=True)})
    return experiment.model_copy(update={"expert": expert})


def _kind_of(schema: Schema) -> EnvKind:
    if any(part.path[:1] == ("desired_goal",) for part in schema.observations):
        return "goals"
    boxes = [part.space for part in schema.observations if isinstance(part.space, Box)]
    if not boxes or any(map(is_image, boxes)):
        return "other"
    return "large" if sum(box.low.size for box in boxes) >= SMALLEST_LARGE else "small"
