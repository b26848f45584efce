"""What the subcommands share: their parser, and JSON output."""

import argparse
import json
import re
from collections.abc import Callable
from typing import Any, NoReturn

from ...rl_core.base.errors import InputError, suggest
from ..terminal.json_values import valid_json


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        if unknown := re.search(r"invalid choice: '(.*)' \(choose from (.*)\)", message):
            choices = unknown[2].replace("'", "").split(", ")
            message = f"unknown choice '{unknown[1]}'. {suggest(unknown[1], choices)}"
        raise InputError(
            f"{message.rstrip('.')}{'' if message[-1] == '?' else '.'} See `{self.prog} --help`."
        )

    def add_workspace(self, default: Any = argparse.SUPPRESS) -> None:
        self.add_argument(
            "--workspace",
            metavar="DIR",
            default=default,
            help="default: DEMOFLOW_WORKSPACE, else ./.demoflow",
        )


def add_command(
    commands: Any, name: str, handler: Callable[[argparse.Namespace], None], json: bool = True
) -> Parser:
    """The handler's docstring is the command's help."""
    parser = commands.add_parser(name, help=handler.__doc__, description=handler.__doc__)
    parser.set_defaults(handler=handler)
    parser.add_workspace()
    if json:
        parser.add_argument("--json", action="store_true", help="print one JSON document")
    return parser


def print_json(document: Any) -> None:
    print(json.dumps(valid_json(document), allow_nan=False))
