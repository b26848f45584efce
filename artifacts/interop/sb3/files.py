"""Find a Stable-Baselines3 model's files, and what the RL Zoo wrote beside it. Imports no torch."""

import re
from pathlib import Path
from typing import Any

from ....rl_core.base.errors import DamagedError, InputError

ZOO_FILES = ("vecnormalize.pkl", "config.yml", "args.yml")
NO_STATISTICS = "vecnormalize.none"  # an empty file, by which a user says that there are none


def is_sb3(path: Path) -> bool:
    """Any zip file counts, so that a damaged or foreign one gets the reader's own message."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04" or path.suffix == ".zip"


def statistics_file(path: Path) -> Path | None:
    candidates = [path.with_name("vecnormalize.pkl"), path.with_name("vec_normalize.pkl")]
    if folder := _zoo_folder(path):
        candidates.insert(0, folder / "vecnormalize.pkl")
    if checkpoint := re.fullmatch(r"(.*)_(\d+_steps)", path.stem):  # CheckpointCallback's names
        candidates.insert(0, path.with_name(f"{checkpoint[1]}_vecnormalize_{checkpoint[2]}.pkl"))
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def sb3_env_id(path: Path) -> str | None:
    """The zip does not name its env, but the Zoo's args.yml does, and so do the usual file names.

    Only a registered id is given: any other could name code to import.
    """
    import gymnasium

    arguments = zoo_settings(path, "args.yml")
    if arguments.get("env_kwargs") or zoo_settings(path, "config.yml").get("env_kwargs"):
        return None  # the id alone would make a different env
    names = [str(arguments["env"])] if "env" in arguments else [path.stem, path.parent.name]
    for name in (re.sub(r"_\d+$", "", name) for name in names):
        for candidate in (name, name.partition("-")[2]):  # CartPole-v1, or ppo-CartPole-v1
            if candidate in gymnasium.registry:
                return candidate
    return None


def zoo_settings(path: Path, name: str) -> dict[str, Any]:
    """The entries of the Zoo's `config.yml` or `args.yml` that are set, as text."""
    import yaml

    file = (_zoo_folder(path) or path.parent) / name
    text = file.read_bytes() if file.is_file() else b""
    if b"collections.OrderedDict" not in text[:100]:  # none, or another program's
        return {}
    try:
        # BaseLoader ignores the tags that name Python objects, and builds only text and lists.
        entries = dict(yaml.load(text, yaml.BaseLoader)[0])
    except (yaml.YAMLError, ValueError, TypeError, LookupError, RecursionError):
        raise DamagedError(f"{file} is damaged: it is not as the RL Zoo writes it.") from None
    return {key: value for key, value in entries.items() if value not in ("null", "false", "", {})}


def _zoo_folder(path: Path) -> Path | None:
    """The folder beside the zip that is named after the env."""

    def has_zoo_files(folder: Path) -> bool:
        return any((folder / name).is_file() for name in ZOO_FILES)

    if has_zoo_files(own := path.parent / path.stem):
        return own
    if re.search(r"-v\d+$", path.stem):  # named after an env that has no folder here
        return None
    # A folder that holds a zip is another model's.
    folders = sorted(filter(has_zoo_files, path.parent.glob("*-v[0-9]*")))
    folders = [folder for folder in folders if not any(folder.glob("*.zip"))]
    if len(folders) > 1:
        raise InputError(
            f"{path} could belong with {folders[0].name}/ or {folders[1].name}/. Move it to a "
            "folder of its own, with its vecnormalize.pkl."
        )
    return folders[0] if folders else None
