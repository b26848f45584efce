"""An expert's defaults, chosen by the kind of env: a new env has no recipe to start from."""

import contextlib

from ...rl_core.base.errors import InputError
from ...rl_core.base.expert_config import EnvKind, ExpertConfig
from ...rl_core.base.parsing import parse
from ...rl_core.envs.config import EnvConfig

SMALLEST_LARGE = 8  # observed numbers. Classic control has up to 6, and LunarLander 8


def with_env_defaults(expert: ExpertConfig, env: EnvConfig) -> ExpertConfig:
    tables = expert.defaults_by_env
    if {name for table in tables.values() for name in table} <= expert.model_fields_set:
        return expert
    try:
        defaults = tables.get(_kind_of(env.for_expert()), {})
    except InputError:  # the checks before a run say what is wrong with an env
        return expert
    for name, value in defaults.items():
        # Each alone gives way to settings that it does not fit, such as a budget below its round.
        with contextlib.suppress(InputError):
            expert = parse(type(expert), {name: value, **expert.model_dump(exclude_unset=True)})
    return expert


def _kind_of(config: EnvConfig) -> EnvKind:
    from gymnasium.spaces import Box  # slow to import, and a typo's error should not wait

    from ...rl_core.base.spaces import is_image, leaves
    from ...rl_core.envs.making import make_env

    with contextlib.closing(make_env(config)) as env:
        parts = dict(leaves(env.observation_space))
    if any(path[:1] == ("desired_goal",) for path in parts):
        return "goals"
    boxes = [part for part in parts.values() if isinstance(part, Box)]
    if not boxes or any(map(is_image, boxes)):
        return "other"
    return "large" if sum(box.low.size for box in boxes) >= SMALLEST_LARGE else "small"
