"""Policies that other tools trained: Stable-Baselines3's zips, and those inside D4RL's files.

Imports no torch until one is read.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from gymnasium import Space

from ...rl_core.base.errors import DamagedError, DemoflowError
from .sb3.files import is_sb3, sb3_env_id, statistics_file

if TYPE_CHECKING:
    from ...rl_core.nets.network_policy import NetworkPolicy


def is_foreign_model(path: Path) -> bool:
    return is_sb3(path) or (path.is_file() and path.suffix in (".hdf5", ".h5"))


def model_files(path: Path) -> list[Path]:
    """The files that decide how it acts."""
    statistics = statistics_file(path) if is_sb3(path) else None
    return [path, statistics] if statistics else [path]


def model_env_id(path: Path) -> str | None:
    return sb3_env_id(path) if is_sb3(path) else None


def read_model(path: Path, spaces: tuple[Space, Space] | None) -> "NetworkPolicy":
    """`spaces` are the env's observation and action spaces. Without them the file's are used."""
    from .d4rl_policy import read_d4rl_policy
    from .sb3.model import read_sb3

    try:
        return (read_sb3 if is_sb3(path) else read_d4rl_policy)(path, spaces)
    except DemoflowError as error:
        raise type(error)(f"Cannot use {path}. {error}") from error
    except PermissionError:
        raise
    except Exception as error:  # libraries report a damaged file with exceptions of every kind
        raise DamagedError(f"Cannot use {path}. It is cut short or damaged: {error!r}.") from error
