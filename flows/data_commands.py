"""`demoflow data …`."""

import json
from argparse import Namespace
from typing import Any

from .arguments import add_command, print_json


def add_commands(commands: Any) -> None:
    data = commands.add_parser("data", help="Inspect datasets.")
    actions = data.add_subparsers(metavar="ACTION", required=True)
    add_command(actions, "info", info).add_argument("path", metavar="PATH")
    add_command(actions, "verify", verify, json=False).add_argument("path", metavar="PATH")


def info(arguments: Namespace) -> None:
    """Describe a dataset."""
    from ..artifacts.dataset import open_dataset
    from ..artifacts.dataset_info import describe
    from .tables import print_table

    description = describe(open_dataset(arguments.path))
    if arguments.json:
        print_json(description)
    else:
        rows = [
            [name.replace("_", " "), value if isinstance(value, str) else json.dumps(value)]
            for name, value in description.items()
        ]
        print_table(["", ""], rows)


def verify(arguments: Namespace) -> None:
    """Check every file of a dataset against its checksum."""
    from ..artifacts.dataset import open_dataset

    dataset = open_dataset(arguments.path)
    dataset.verify()
    print(f"{arguments.path} is whole: {len(dataset):,} episodes, {dataset.lengths.sum():,} steps.")
