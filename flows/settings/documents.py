"""Read TOML, YAML or JSON as people really save it, within limits."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from ...artifacts.interop.text import decoded
from ...rl_core.base.errors import InputError

MAX_BYTES = 2**18
MAX_DEPTH = 20
MAX_VALUES = 50_000
SUFFIXES = (".toml", ".yaml", ".yml", ".json")


def read_document(path: Path) -> dict[str, Any]:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path}: an experiment file ends in {', '.join(SUFFIXES)}.")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES // 1024} KiB")
        text = _tidied(str(decoded(data)))
        document = {".toml": _toml, ".json": _json}.get(suffix, _yaml)(text)
        if not isinstance(document, dict):
            raise ValueError("it should hold a table of settings, such as [env]")
        return plain(document)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    except RecursionError:
        raise InputError(f"{path}: it is nested deeper than {MAX_DEPTH} levels.") from None
    except (ValueError, InputError) as error:
        raise InputError(f"{path}: {str(error).rstrip('.')}.") from None


def plain(value: Any, place: str = "", depth: int = 0) -> Any:
    """Only what JSON can hold, since settings are hashed and stored as JSON."""
    if depth > MAX_DEPTH:
        raise InputError(f"it is nested deeper than {MAX_DEPTH} levels.")
    if isinstance(value, dict):
        prefix = f"{place}." if place else ""
        return {str(k): plain(v, f"{prefix}{k}", depth + 1) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, place, depth + 1) for item in value]
    if isinstance(value, Path) or hasattr(value, "isoformat"):  # TOML has dates
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(f"{place} holds a {type(value).__name__}, which a file could not.")


def table_at(value: Any, place: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise InputError(f"{place}: should be a table of settings, not {value!r}.")
    return {} if value is None else value


def setting_value(text: str) -> Any:
    """A value from the command line: TOML, `null`, or else plain text."""
    try:
        return None if text == "null" else plain(tomllib.loads(f"value = {text}")["value"])
    except (ValueError, InputError, RecursionError):
        return text


def _tidied(text: str) -> str:
    text = re.sub(r"\r+\n?", "\n", text).lstrip("\ufeff").rstrip("\x1a\0")
    # Text pasted from a web page often has no-break spaces up to a line's value, and after it.
    padding = r"(?m)^[ \xa0]*(?:[\w.-]+[ \xa0]*[=:][ \xa0]*)?|[ \xa0]+$"
    return re.sub(padding, lambda found: found[0].replace("\xa0", " "), text)


def _toml(text: str) -> Any:
    if re.search(rf"(?m)^[\s\[]{{0,200}}([\w\"' -]{{1,200}}\.){{{MAX_DEPTH + 1}}}", text):
        raise RecursionError  # before parsing, which is slow on such keys
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        message = str(error).replace("Cannot overwrite a value", "a key is given twice")
        if number := re.search(r"at line (\d+)", message):  # the line shows which key it is
            message += ": " + text.split("\n")[int(number[1]) - 1].strip()[:100]
        raise ValueError(message) from error


def _json(text: str) -> Any:
    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                raise ValueError(f"the key '{key}' is given twice")
            result[key] = value
        return result

    return json.loads(text, object_pairs_hook=table)


def _yaml(text: str) -> Any:
    """PyYAML finds the structure. Its own values follow YAML 1.1, where 1e-3 is text."""
    import yaml

    count = 0

    def convert(node: yaml.Node, place: str) -> Any:
        nonlocal count
        if (count := count + 1) > MAX_VALUES:
            raise ValueError(f"its aliases expand to more than {MAX_VALUES:,} values")
        line = f"line {node.start_mark.line + 1}"
        if not re.fullmatch(r"tag:yaml.org,2002:[a-z]+", node.tag):
            raise ValueError(f"{place} ({line}) has the tag {node.tag}, which is not supported")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _yaml_scalar(node.value, f"{place} ({line})")
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, place) for item in node.value]
        merged, own = {}, {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"a key on {line} is not plain text")
            name = f"{place}.{key.value}".lstrip(".")
            value = convert(item, name)
            if key.value == "<<" and isinstance(value, dict | list):
                for table in reversed(value) if isinstance(value, list) else [value]:
                    merged |= dict(table)
            elif key.value in own:
                raise ValueError(f"the key '{name}' is given twice")
            else:
                own[key.value] = value
        return merged | own

    if re.search(rf"(?:[\[{{]\s*){{{MAX_DEPTH + 1}}}", text):
        raise RecursionError
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        return root and convert(root, "")
    except (yaml.YAMLError, TypeError) as error:
        raise ValueError(
            " ".join(str(error).replace('in "<unicode string>",', "at").split())
        ) from error


def _yaml_scalar(text: str, where: str) -> Any:
    words = {"": None, "~": None, "null": None, "true": True, "false": False}
    words |= {"yes": True, "no": False, "on": True, "off": False}
    if text.lower() in words:
        return words[text.lower()]
    if re.fullmatch(r"[-+]?0\d+", text):
        raise ValueError(f"{where}: {text} could be octal or decimal. Drop the 0, or quote it")
    if re.fullmatch(r"[-+]?\d+(_\d+)*", text):
        return int(text)
    if re.fullmatch(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        return float(text)
    return text
