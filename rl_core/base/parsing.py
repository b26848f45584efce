"""Turn pydantic's complaints into one message that names the key and the nearest valid choice."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from .errors import InputError, suggest

Model = TypeVar("Model", bound=BaseModel)


@contextmanager
def about(place: str) -> Iterator[None]:
    """Start a refusal from within with the file or the key that it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}".removeprefix(": ")) from error


def parse(model: type[Model], data: Any, place: str = "", context: Any = None) -> Model:
    try:
        return model.model_validate(data, context=context)
    except ValidationError as failure:
        # A misspelt key also leaves the right one missing; the misspelling is the cause.
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
    location, given = error["loc"], error["input"]
    key = place + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    match error["type"]:
        case "extra_forbidden":
            known = _model_at(model, location[:-1]).model_fields
            problem = f"unknown key. {suggest(location[-1], known)}"
        case "missing":
            problem = "this key is required."
        case "literal_error":
            choices = re.findall(r"'([^']*)'", error.get("ctx", {})["expected"])
            problem = f"unknown value {given!r}. {suggest(given, choices)}"
        case "value_error":
            problem = error["msg"].removeprefix("Value error, ") + "."
        case "model_type" | "dict_type":
            problem = f"should be a table of settings, not {repr(given)[:100]}."
        case _:
            wanted = re.sub(
                r"^(Input|Tuple|Value) |, (unable to|got a) .*| after validation.*",
                "",
                error["msg"],
            )
            problem = f"{wanted.replace('a valid tuple', 'a list')}, not {repr(given)[:100]}."
    raise InputError(f"{key.lstrip('.')}: {problem}".removeprefix(": ").strip())


def _model_at(model: type[BaseModel], location: tuple[str | int, ...]) -> type[BaseModel]:
    for part in location:
        if isinstance(part, str) and part in model.model_fields:
            model = next(nested_models(model.model_fields[part].annotation), model)
    return model


def nested_models(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from nested_models(argument)
