"""Print docs/config.md from the config models. Run `make docs`."""

import ast
import inspect
import json
from functools import cache
from itertools import pairwise
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from demoflow.flows.settings.experiment import Experiment
from demoflow.flows.settings.task_tables import TaskConfig
from demoflow.rl_core.algorithms import EXPERTS, STUDENTS
from demoflow.rl_core.base.expert_config import ExpertConfig
from demoflow.rl_core.base.parsing import nested_models
from demoflow.rl_core.base.student_config import StudentConfig

INTRODUCTION = """\
# Experiment settings

<!-- Generated from the config models by `make docs`. -->

An experiment is a TOML, YAML or JSON file. Only `env.id` is required, or else `demos.source`. An
unknown key is refused, as is [one with no effect](commands.md#settings-with-no-effect). Relative
paths start from the file's folder. `demoflow recipes cartpole` prints a file to start from.
"""

DATASETS = """\
## `[datasets.NAME]`

A further dataset, with the keys of `[demos]`, which is the dataset `demos`. See
[graph.md](graph.md).
"""


@cache
def own_descriptions(model: type) -> dict[str, str]:
    """The string under each field."""
    body = ast.parse(inspect.getsource(model)).body[0].body
    return {
        field.target.id: " ".join(text.value.value.split())
        for field, text in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def description(model: type[BaseModel], name: str) -> str:
    ours = [base for base in model.__mro__ if base.__module__.startswith("demoflow")]
    text = next((own_descriptions(b)[name] for b in ours if name in own_descriptions(b)), "")
    annotation = model.model_fields[name].annotation
    for option in (annotation, *get_args(annotation)):
        if get_origin(option) is Literal:
            text += f" One of {', '.join(f'`{choice}`' for choice in get_args(option))}."
    return text


def rows(model: type[BaseModel], prefix: str = "", inherited: type | None = None) -> list[str]:
    lines = []
    for name, field in model.model_fields.items():
        if inherited and name in inherited.model_fields:
            same = field.default == inherited.model_fields[name].default
            if same or name == "algo":
                continue
        nested = next(nested_models(field.annotation), None)
        if text := description(model, name):
            shown = not (field.is_required() or field.default is None or nested)
            default = f"`{json.dumps(field.default)}`" if shown else ""
            lines.append(f"| `{prefix}{field.alias or name}` | {default} | {text} |")
        if nested and model not in (Experiment, TaskConfig):
            shared = inherited and inherited.model_fields.get(name)
            base = next(nested_models(shared.annotation)) if shared else None
            lines += rows(nested, f"{prefix}{name}.", base if base is not nested else None)
    return lines


def section(title: str, lines: list[str]) -> str:
    return "\n".join([title, "", "| Key | Default | Meaning |", "|---|---|---|", *lines, ""])


def reference() -> str:
    sections = [INTRODUCTION, section("## Top level", rows(Experiment))]
    families = {ExpertConfig: EXPERTS, StudentConfig: STUDENTS}
    for name, field in Experiment.model_fields.items():
        if name == "datasets":
            sections.append(DATASETS)
        elif model := next(nested_models(field.annotation), None):
            table = f"{name}.NAME" if model in (StudentConfig, TaskConfig) else name
            sections.append(section(f"## `[{table}]`", rows(model)))
            for algo, algorithm in families.get(model, {}).items():
                kinds = [k for k in ("discrete", "continuous") if getattr(algorithm.config, k)]
                title = f'### `algo = "{algo}"`\n\nFor {" and ".join(kinds)} actions.'
                if getattr(algorithm.config, "defaults_by_env", None):
                    title += " [Some envs](envs.md#defaults-by-the-kind-of-env) change defaults."
                sections.append(section(title, rows(algorithm.config, inherited=model)))
    return "\n".join(sections)


if __name__ == "__main__":
    print(reference(), end="")
