"""`demoflow sweep`, `compare`, `report`, `promote` and `export`."""

from typing import Any


def add_commands(commands: Any) -> None:
    pass
