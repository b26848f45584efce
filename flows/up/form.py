"""The form that starts a run in Prefect's UI: its fields, and what was typed in them."""

import re
from dataclasses import dataclass
from typing import Any

from ...rl_core.base.errors import InputError, suggest
from ..settings.experiment import Experiment

FIELD_OF_FLAG = {"set": "Overrides", "seeds": "Seeds", "refresh": "Refresh", "jobs": "Jobs"}


def form_schema(experiment: Experiment) -> dict[str, Any]:
    """Flat text fields: Prefect's UI mixes up the variants of nested settings."""
    students = list(experiment.students)
    stages = [name for name in experiment.outline if ":" not in name]
    seeds = ", ".join(map(str, experiment.seeds[:10]))
    example = f"students.{students[0]}.lr=3e-4" if students else "evaluation.episodes=20"
    fields = {
        "seeds": f"Such as 0, 1, 2. If empty, the experiment's own: {seeds}.",
        "overrides": f"Settings to change, one on each line, such as {example}",
        "refresh": f"Stages to compute again although they are cached: {', '.join(stages)}, "
        "evaluation.",
        "jobs": "Stages computed at once.",
        "experiment": "The recipe or file to run.",
    }
    properties = {
        name: {
            "title": name.capitalize(),
            "description": text,
            "type": "integer" if name == "jobs" else "string",
            "position": position,
        }
        for position, (name, text) in enumerate(fields.items())
    }
    return {"type": "object", "properties": properties, "required": ["experiment"]}


@dataclass(frozen=True)
class Form:
    experiment: str
    seeds: list[str]
    overrides: list[str]
    refresh: list[str]
    jobs: int | None

    @classmethod
    def read(cls, parameters: dict[str, Any]) -> "Form":
        """The UI sends text; a script may send lists."""
        if unknown := [name for name in parameters if name not in cls.__annotations__]:
            hint = suggest(unknown[0], cls.__annotations__)
            raise InputError(f"There is no parameter '{unknown[0]}'. {hint}")
        experiment, jobs = parameters.get("experiment"), parameters.get("jobs")
        if not isinstance(experiment, str):
            raise InputError("Experiment: should be a recipe's name, or a file's path.")
        if jobs not in (None, "") and not re.fullmatch(r"-?[0-9]{1,9}", str(jobs).strip()):
            raise InputError(f"Jobs: should be a whole number, not {jobs!r:.100}.")
        return cls(
            experiment.strip(),
            seeds=_items(parameters.get("seeds"), r"[\s,\[\]]"),
            overrides=_items(parameters.get("overrides"), r"[\r\n]"),
            refresh=_items(parameters.get("refresh"), r"[\s,]"),
            jobs=None if jobs in (None, "") else int(jobs),
        )

    def reword(self, message: str) -> str:
        """A refusal that names the command line's flags, or the file, as one about these fields."""
        about_file = message.removeprefix(f"{self.experiment}: ")
        key = re.split(r"[:\[ ]", about_file)[0]
        changed = [override.partition("=")[0].strip() for override in self.overrides]
        if self.seeds and key.partition(".")[0] == "seeds":
            return f"Seeds: {about_file.partition(': ')[2]}"
        if any(f"{a}.".startswith(f"{key}.") or key.startswith(f"{a}.") for a in changed):
            return f"Overrides: {about_file}"
        message = re.sub(r"^--set (?=\S+: )", "Overrides: ", message)
        flag = rf"(?<![\w'-])--({'|'.join(FIELD_OF_FLAG)})\b"
        return re.sub(flag, lambda found: FIELD_OF_FLAG[found[1]], message)


def _items(value: Any, separator: str) -> list[str]:
    if value is not None and not isinstance(value, list):
        value = re.split(separator, str(value))
    return [text for item in value or () if (text := str(item).strip())]
