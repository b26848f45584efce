"""A student's settings that can have no effect. Imports no torch.

A value is accepted if it is the default, or only says what happens anyway. The rules for the rest
of an experiment are in flows/plan/no_effect.py.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from gymnasium import Space
from gymnasium.spaces import Box, MultiDiscrete

from .algorithms import STUDENTS
from .base.actions import option_counts
from .base.config import Config
from .base.errors import InputError
from .base.spaces import has_comparable_goals, is_image, is_text, leaves, shape_of
from .base.student_config import StudentConfig
from .finetuning.config import FinetuneConfig
from .students.chunk_config import ChunkConfig
from .students.dt_config import DTConfig
from .students.iql_config import IQLConfig
from .students.supervised_config import MLPConfig, ParallelConfig, RecurrentConfig, SupervisedConfig
from .students.td3bc_config import TD3BCConfig

# Keys, parted by spaces; why they do nothing; and what would make them work, or "".
Rules = Iterator[tuple[str, str, str]]


def check_student(config: StudentConfig, observations: Space, actions: Space) -> None:
    rules = chain(student_rules(config), space_rules(config, observations, actions))
    for message in refusals(config, rules).values():
        raise InputError(message)


def refusals(config: Config, rules: Rules, prefix: str = "") -> dict[str, str]:
    """By key, a message for each of the rules' settings that is given."""
    messages = {}
    for names, why, way_on in rules:
        advice = f"Remove it, or {way_on}." if way_on else "Remove it."
        for key in (prefix + name for name in names.split()):
            if given(config, key) is not None:
                messages[key] = f"{key}: this has no effect, as {why}. {advice}"
    return messages


def given(config: Config, key: str) -> Any:
    """A setting's value, or None if it is left at its default. A table counts once it is there."""
    value: Any = config
    for name in key.split("."):
        if isinstance(value, Mapping):
            value = value.get(name)
        elif isinstance(value, Config) and name in value.model_fields_set:
            default, value = type(value).model_fields[name].default, getattr(value, name)
            value = None if value == default and not isinstance(value, Config) else value
        else:
            return None
    return value


def has_images(space: Space) -> bool:
    return any(is_image(leaf) for _, leaf in leaves(space))


def student_rules(config: StudentConfig) -> Rules:
    if isinstance(config, FinetuneConfig):
        keys = "labels temperature tie_weight corrections mistake_steps"
        yield keys, "fine-tuning learns from rewards, and clones nothing", ""
        yield "precision text_encoder", "the init's network is not trained", ""
        keys = "fraction every max_episode_steps env_kwargs stop_return target_return"
        why = "fine-tuning validates only to compare its result with its start, in the env as it is"
        yield " ".join(f"validation.{key}" for key in keys.split()), why, ""
        return
    yield from _validation(config)
    if config.algo not in STUDENTS:  # a user's learner may read any other setting
        return
    if config.labels != "probabilities" and "logits" not in config.needs:
        why = "this student does not learn from the expert's logits"
        yield "temperature tie_weight", why, "set labels = 'probabilities'"
    if config.labels == "intended" and "logits" in config.needs:
        yield "labels", f"'{config.algo}' learns from the expert's logits", ""
    if config.algo in ("td3bc", "cql"):
        yield "loss", f"'{config.algo}' has a loss of its own", ""
    if isinstance(config, SupervisedConfig) and config.encoder:
        yield "channels differences", "it is for our encoder, which `encoder` replaces", ""
    if isinstance(config, SupervisedConfig) and config.warmup_updates >= (
        config.updates or math.inf
    ):
        yield "schedule", "the warm-up takes all the updates", "lower warmup_updates"
    if isinstance(config, MLPConfig) and not config.hidden:
        yield "activation", "there is no hidden layer", "add one to hidden"
    if isinstance(config, MLPConfig) and config.residual:
        yield "activation", "residual blocks use SiLU", ""
    if isinstance(config, RecurrentConfig) and not config.recurrent:
        yield "lstm_size", "the policy is not recurrent", "set recurrent = true"
    if isinstance(config, ParallelConfig) and config.nodes == 1:
        yield "rendezvous", "there is one node", "raise nodes"
    if isinstance(config, ChunkConfig) and config.history == 1:
        yield "differences", "only one observation is seen", "raise history"
    if isinstance(config, DTConfig) and not config.best_return:
        yield "expectile", "best_return is false", ""
    if isinstance(config, IQLConfig) and config.beta == 0:
        yield "expectile max_weight gamma tau", "all actions weigh the same at beta = 0", ""
    if isinstance(config, TD3BCConfig) and config.target_noise == 0:
        yield "noise_clip", "target_noise is 0", ""


def space_rules(config: StudentConfig, observations: Space, actions: Space) -> Rules:
    if config.algo not in STUDENTS:
        return
    depth = isinstance(config, SupervisedConfig) and config.depth_images
    if not (has_images(observations) or depth):
        keys = "channels image_size shift pooling backbone picture_history"
        yield keys, "the observations hold no image", ""
    categories = [leaf for _, leaf in leaves(observations) if isinstance(leaf, MultiDiscrete)]
    if not any(len(shape_of(leaf)) >= 3 for leaf in categories):
        yield "cell_features", "the observations hold no grid of categories", ""
    if dict(config).get("goal_difference") and not has_comparable_goals(observations):
        why = "the observations hold no achieved_goal and desired_goal, as numbers of one shape"
        yield "goal_difference", why, ""
    if all(is_image(leaf) or is_text(leaf) for _, leaf in leaves(observations)):
        yield (
            "differences jitter",
            "it leaves images and text alone, and nothing else is observed",
            "",
        )
    if not option_counts(actions):
        yield "sample", "it is for discrete actions, and these are continuous", ""
        if config.algo == "cql":
            yield "squash", "continuous CQL always ends in tanh", ""
        return
    yield "squash", "it is for actions that are all continuous", ""
    if not any(isinstance(leaf, Box) for _, leaf in leaves(actions)):
        yield "loss draws actor_lr", "it is for continuous actions, and these are discrete", ""


def _validation(config: StudentConfig) -> Rules:
    validation = config.validation
    if config.algo in STUDENTS and not isinstance(config, DTConfig):
        yield "validation.target_return", "only a DT has a target return", "use stop_return"
    if validation.episodes is None and validation.stop_return is None:
        keys = "validation.max_episode_steps validation.env_kwargs validation.target_return"
        if not validation.fraction:
            keys += " validation.every"
        yield keys, "validation runs no episodes", "set validation.episodes"
        if (validation.every or 0) > (config.updates or math.inf):
            yield "validation.every", f"there are only {config.updates:,} updates", "lower it"
