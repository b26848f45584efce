"""What a student takes from its `init`'s architecture. Imports no torch, so `plan` can refuse."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from .config import StageConfig
from .errors import InputError
from .parsing import parse
from .student_config import StudentConfig

if TYPE_CHECKING:
    from .schema import Schema

C = TypeVar("C", bound=StudentConfig)

# The settings that an init decides, even one that has no such setting.
FIXED = {
    *("hidden", "head_hidden", "activation", "squash", "width", "blocks", "heads", "norm_first"),
    *(
        "channels",
        "pooling",
        "backbone",
        "image_size",
        "depth_images",
        "angles",
        "feature_function",
        "encoder",
    ),
    *("history", "picture_history", "horizon", "relative_to", "differences"),
    *("residual", "cell_features", "goal_difference", "recurrent", "lstm_size"),
    *("context", "time_embedding", "best_return", "return_scale"),
}
ACTING = {"execute", "flow_steps", "noise_scale"}  # the init's, unless the student changes them
REGULARISERS = {"jitter", "shift", "dropout"}  # always the student's own, as `lr` is
EXPERT_KINDS = {"dqn": "q", "sac": "squashed-gaussian"}
EXPERT_KINDS |= dict.fromkeys(("ppo", "offpolicy-ppo"), "actor-critic")
RESIDUAL_KINDS = ("residual", "residual-chunks")
CQL_NEEDS_TANH = (
    "init: 'cql' draws continuous actions through tanh, so it starts only from a plain network "
    "with squash = true, or from SAC. 'iql' and 'td3bc' take this one."
)


class Architecture(NamedTuple):
    kind: str | None  # as in policy.json; None if it is not known before the init is trained
    settings: Mapping[str, Any]

    @property
    def is_feed_forward(self) -> bool:
        """Whether it maps one observation to one action."""
        return self.is_single_step and not self.settings.get("recurrent")

    @property
    def is_single_step(self) -> bool:
        """Whether it takes one observation at a time, and gives one action."""
        steps = [self.settings.get(name, 1) for name in ("history", "horizon")]
        return self.kind not in ("dt", "flow-matching") and steps == [1, 1]


def architecture_of(config: StageConfig) -> Architecture:
    """Of the policy that an expert or a student with no init will train."""
    settings = {name: value for name, value in config if name in FIXED}
    if isinstance(config, StudentConfig):
        kind = next(iter(config.starts_from), None)
        if kind == "feed-forward" and settings.get("recurrent"):
            kind = "chunked-mlp"
        return Architecture(kind, settings)
    return Architecture(EXPERT_KINDS.get(dict(config)["algo"]), settings)


def inherit_architecture(config: C, init: Architecture, schema: "Schema | None" = None) -> C:
    """The config with the init's settings. One that is given must agree with them."""
    if init.kind is None:
        return config
    _require_trainable(config, init)
    if config.algo == "cql" and schema and schema.actions[0].kind != "category":
        squashed = init.settings.get("squash") and init.kind != "imported-mlp"
        if not (squashed or init.kind == "squashed-gaussian"):
            raise InputError(CQL_NEEDS_TANH)
    settings, fields, inherited = _as_in_a_config(init), type(config).model_fields, {}
    fixed = FIXED if config.starts_from else ()  # a user's learner may mean other things by them
    for name in sorted((fields.keys() & {*fixed, *settings}) - REGULARISERS):
        value, default = getattr(config, name), fields[name].default
        if name in ACTING and value != default:
            continue
        theirs = settings.get(name, default)
        if name in config.model_fields_set and not _agrees(name, value, theirs):
            has = f"has {theirs!r}" if name in settings else "has no such setting"
            raise InputError(
                f"{name}: the architecture comes with the init, which {has}. Remove {name}."
            )
        if not (name == "hidden" and not theirs):  # critics need hidden layers
            inherited[name] = theirs
    checked = parse(type(config), dict(config) | inherited | {"init": None})
    config = config.with_values(**{name: getattr(checked, name) for name in inherited})
    config._init_kind = init.kind
    return config


def _require_trainable(config: StudentConfig, init: Architecture) -> None:
    if init.kind in ("function", "scripted"):
        raise InputError("init: a function has no weights to start from. Record demos from it.")
    if init.kind in RESIDUAL_KINDS and config.algo != "finetune":
        raise InputError(
            f"init: '{config.algo}' cannot train a fine-tuned policy, which is a frozen network "
            "and a residual. Start from that one's own init, or record demos from it."
        )
    kinds = {init.kind}
    if init.is_single_step:
        kinds.add("feed-forward" if init.is_feed_forward else "recurrent")
    if config.starts_from and not kinds.intersection(config.starts_from):
        steps = "" if init.is_feed_forward else ", which sees or predicts several steps"
        raise InputError(
            f"init: '{config.algo}' trains only {' and '.join(config.starts_from)} policies, and "
            f"the init is of kind '{init.kind}'{steps}. Use the algorithm that trained it."
        )


def _as_in_a_config(init: Architecture) -> dict[str, Any]:
    settings = {**init.settings, **init.settings.get("pictures", {})}
    if init.kind == "imported-mlp":  # another library's names
        del settings["activation"]
    if "shared_hidden" in settings:
        settings["hidden"] = settings["shared_hidden"]
    if "times" in settings:  # a DT's
        settings["best_return"] = "longest" in settings
        settings["time_embedding"] = settings["times"] > 1
    if settings.get("picture_history", 0) == settings.get("history"):
        del settings["picture_history"]
    return settings


def _agrees(name: str, given: Any, theirs: Any) -> bool:
    if name in ("angles", "depth_images"):  # the init may have found more in its data
        return set(given) <= set(theirs)
    if name == "goal_difference":
        return given is None or given == bool(theirs)
    if name in ("encoder", "feature_function") and given and theirs:  # it has its own copy
        return given.rpartition(":")[2] == theirs.rpartition(":")[2]
    return given == (tuple(theirs) if isinstance(theirs, list) else theirs)
