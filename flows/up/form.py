"""What every form does: give Prefect its schema, read what was filled in, and word a refusal."""

import re
import shlex
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, ConfigDict, WithJsonSchema

from ...rl_core.base.config import Config
from ...rl_core.base.errors import InputError
from ...rl_core.base.parsing import parse
from ..settings.seed_ranges import expand_seeds

# The flags that are not named as their fields are.
FLAGS = {"overrides": "set", "params": "param", "env_kwargs": "env-kwarg", "tasks": "task"}
FLAGS |= {"instructions": "instruction", "waive_tasks": "waive-task"}


def _typed_as_text(split: Callable[[str], list[str]]) -> tuple[Any, Any]:
    """The UI's editor of lists needs a click for each item, so it sends text. A script may not."""

    def items(value: Any) -> list[str]:
        parts = map(str, value) if isinstance(value, list) else split(str(value))
        return [part.strip() for part in parts if part.strip()]

    return BeforeValidator(items), WithJsonSchema({"type": "string"})


def _split_lines(text: str) -> list[str]:
    """A line that was copied from a command, as `--set a=1 --set b=2`, loses its flags."""
    items = []
    for line in text.splitlines():
        if line.lstrip().startswith("--"):
            flags = r"^--(set|grid|param|env-kwarg)(=|$)"
            items += [re.sub(flags, "", word) for word in shlex.split(line.rstrip(" \\"))]
        else:
            items.append(line)
    return items


def _split_seeds(text: str) -> list[str]:
    return expand_seeds(re.split(r"[\s,\[\]]", re.sub(r"(?<=\d) ?[-\N{EN DASH}] ?", "-", text)))


Lines = Annotated[tuple[str, ...], *_typed_as_text(_split_lines)]
Names = Annotated[tuple[str, ...], *_typed_as_text(re.compile(r"[\s,]").split)]
Seeds = Annotated[tuple[str, ...], *_typed_as_text(_split_seeds)]


class Form(Config):
    """Its fields are flat, as Prefect's UI mixes up the variants of nested settings.

    The string under a field is its help.
    """

    model_config = ConfigDict(use_attribute_docstrings=True, str_strip_whitespace=True)
    flow: ClassVar[str]  # its name in Prefect

    @classmethod
    def prefect_schema(cls, **changes: dict[str, Any]) -> dict[str, Any]:
        """`changes` are to the schemas of fields."""
        schema, properties = cls.model_json_schema(), {}
        for position, (name, field) in enumerate(schema["properties"].items()):
            field |= field.pop("anyOf", [{}])[0]  # an optional field is left empty, not null
            if not field.get("default"):
                field.pop("default", None)
            properties[name] = field | {"title": _title(name), "position": position}
            properties[name] |= changes.get(name, {})
        return {"type": "object", "properties": properties, "required": schema.get("required", [])}

    @classmethod
    def read(cls, parameters: dict[str, Any]) -> Self:
        filled = {k: v for k, v in parameters.items() if v not in (None, []) and str(v).strip()}
        try:
            return parse(cls, filled)
        except InputError as error:
            message = str(error).replace("this key", "this field")
            raise InputError(cls._with_titles(message)) from None

    @property
    def subject(self) -> str:
        """What was asked for, as the run's name starts."""
        raise NotImplementedError

    def reword(self, message: str) -> str:
        """A refusal that names a flag, or quotes what was typed, as one about these fields."""
        for name, value in self if "--" not in message else ():
            texts = value if isinstance(value, tuple) else [value]
            keys = (text.partition("=")[0].strip() for text in texts if isinstance(text, str))
            if any(f"'{key}'" in message for key in keys):
                return f"{_title(name)}: {re.sub(r'^[a-z_.]+: ', '', message)}"
        return self._with_titles(message)

    @classmethod
    def _with_titles(cls, message: str) -> str:
        for name in cls.model_fields:
            flag = FLAGS.get(name, name.replace("_", "-"))
            message = re.sub(rf"^(--{flag} (?=\S+: )|{name}: )", f"{_title(name)}: ", message)
            message = re.sub(rf"(?<![\w'-])--{flag}(?![\w-])", _title(name), message)
        return message


def _title(name: str) -> str:
    return name.replace("_", " ").capitalize()
