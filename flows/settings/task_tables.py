"""Parse `[tasks.NAME]`, whose `env` and `expert` are changes to `[env]` and `[expert]`."""

import unicodedata
from pathlib import Path
from typing import Any

from pydantic import SerializeAsAny, field_validator

from ...artifacts.tracking.text import as_key, flatten
from ...rl_core.base.config import Config, Texts
from ...rl_core.base.errors import InputError, suggest
from ...rl_core.base.expert_config import ExpertConfig
from ...rl_core.base.parsing import about, parse
from ...rl_core.base.words import words_of
from ...rl_core.envs.config import EnvConfig
from .algorithm_tables import expert_settings, parse_expert
from .documents import table_at
from .overrides import Changes

MAX_TASKS = 500
MAX_NAME = 100


class TaskConfig(Config):
    """Once parsed, its env and its expert are whole."""

    env: EnvConfig
    """Changes to `[env]`. Tables are merged key by key, and any other value is replaced."""
    expert: SerializeAsAny[ExpertConfig] | None = None
    """Changes to `[expert]`. With another `algo`, it takes only the keys that this one has too."""
    instruction: Texts
    """What the student is told: a sentence, or a list of wordings. Default: the task's name."""

    @field_validator("instruction")
    @classmethod
    def _has_words(cls, sentences: tuple[str, ...]) -> tuple[str, ...]:
        if not (sentences and all(map(words_of, sentences))):
            raise ValueError("should be a sentence, or a list of them, each with a word in it")
        return tuple(dict.fromkeys(" ".join(sentence.split()) for sentence in sentences))


def task_tables(data: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By name, and sorted, so that their order in the file changes nothing."""
    tables, metrics = {}, {}
    if len(given := table_at(data.get("tasks"), "tasks")) > MAX_TASKS:
        raise InputError(f"tasks: there are {len(given):,}, and the limit is {MAX_TASKS}.")
    for typed, table in given.items():
        name = unicodedata.normalize("NFC", typed.strip())
        if not (words_of(name) and name.isprintable() and len(name) <= MAX_NAME):
            raise InputError(
                f"tasks: the name {typed[:200]!r} should be one line of at most {MAX_NAME} "
                "characters, with a letter or a digit."
            )
        if (other := metrics.setdefault(as_key(name).casefold(), typed)) != typed:
            raise InputError(f"tasks: the names '{other}' and '{typed}' are too alike. Rename one.")
        tables[name] = table_at(table, f"tasks.{name}")
        for key in sorted(tables[name].keys() - TaskConfig.model_fields.keys()):
            hint = suggest(key, TaskConfig.model_fields)
            raise InputError(f"tasks.{name}.{key}: unknown key. {hint}")
    return dict(sorted(tables.items()))


def parse_tasks(
    data: dict[str, Any], has_expert: bool, changes: Changes, base: Path
) -> dict[str, TaskConfig]:
    tables, tasks = task_tables(data), {}
    shared_env, shared_expert = (table_at(data.get(key), key) for key in ("env", "expert"))
    for name, table in tables.items():
        place = f"tasks.{name}"
        own_env, own_expert = (table_at(table.get(k), f"{place}.{k}") for k in ("env", "expert"))
        with about(place):  # the fault may lie in the shared table, or in the task's own
            env = parse(EnvConfig, _merged(shared_env, own_env), "env").within(base)
            expert = parse_expert(_expert_table(shared_expert, own_expert)) if has_expert else None
        settings = {"instruction": name} | table | {"env": env, "expert": expert}
        tasks[name] = parse(TaskConfig, settings, place)
    for key in changes.keys:
        if key.startswith(("env.", "expert.")) and all(key in flatten(t) for t in tables.values()):
            raise InputError(
                f"--set {key}: this has no effect, as each task has its own. Set tasks.NAME.{key}."
            )
    return tasks


def _merged(shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    merged = shared | own
    for key in shared.keys() & own.keys():
        if isinstance(shared[key], dict) and isinstance(own[key], dict):
            merged[key] = _merged(shared[key], own[key])
    return merged


def _expert_table(shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    if not own.keys() & {"algo", "source"}:
        return _merged(shared, own)
    foreign = expert_settings(shared) - expert_settings(own) | {"algo"}
    return _merged({key: value for key, value in shared.items() if key not in foreign}, own)
