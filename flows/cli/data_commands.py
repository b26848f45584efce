"""`demoflow data …`."""

import contextlib
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...rl_core.base.errors import InputError
from . import curation_commands
from .arguments import Parser, add_command, print_json
from .progress import showing_progress

if TYPE_CHECKING:
    from ...artifacts.datasets.reader import Dataset
    from ...rl_core.envs.config import EnvConfig

# One for each of ImportOptions. Those with no metavar are switches.
IMPORT_FLAGS = {
    "what to take (KEYS are names or * patterns, such as 'temp_*,pixels=img,pos=state[0:2]')": (
        ("--observation-keys", "KEYS", "what makes up the observation"),
        ("--action-key", "KEYS", "what holds the action; several are joined"),
        ("--reward-key", "KEYS", "what holds the reward; several are summed"),
        ("--action-kind", "KIND", "discrete or continuous; default: a guess"),
        ("--clip-actions", "", "clip the actions into the env's bounds"),
        ("--resize", "H,W", "resize all images"),
        ("--max-episode-steps", "N", "the data's step limit; a table's series is cut there"),
        ("--steps", "N", "take whole episodes until there are this many steps; default: all"),
        ("--skip-missing", "", "go on without absent cameras, episodes, rewards or columns"),
    ),
    "what the source does not say": (
        ("--task", "TEXT", "one sentence for all the episodes"),
        ("--rate", "HZ", "the steps a second"),
        ("--robot", "TYPE", "the robot's type"),
    ),
    "tables": (
        ("--episode-key", "KEYS", "what tells episodes or units apart"),
        ("--time-key", "KEYS", "what puts rows in order; default: the file's order"),
        ("--terminated-key", "KEYS", "the flag of a step that ends the task"),
        ("--truncated-key", "KEYS", "the flag of a step that was cut off"),
        ("--next-observation-keys", "KEYS", "the observation after the step"),
        ("--max-gap", "SECONDS", "start a new episode where time moves on by more"),
        ("--missing", "WHAT", "for missing values: refuse (default), drop or previous"),
        ("--category-keys", "KEYS", "columns of numbers to take as categories"),
        ("--date-format", "FORMAT", "such as '%%d/%%m/%%Y %%H:%%M'; default: told from the dates"),
        ("--decimal", "MARK", ". or , (default: told from the numbers)"),
    ),
    "other formats": (
        ("--filter-key", "MASK", "robomimic: take only the demos that this mask lists"),
        ("--fill-missing-chunks", "", "diffusion-policy: read missing chunks as the fill value"),
    ),
}


def add_commands(commands: Any) -> None:
    data = commands.add_parser("data", help="Import, inspect, edit and export datasets.")
    actions = data.add_subparsers(metavar="ACTION", required=True)

    parser = add_command(actions, "import", import_)
    parser.add_argument(
        "sources",
        metavar="SOURCE",
        nargs="+",
        help="a file, folder or URL: a table (CSV, Parquet, .npz), LeRobot, robomimic, ALOHA, "
        "Minari, D4RL, d3rlpy, imitation, Stable Baselines, diffusion-policy, DI-engine, DQN "
        "Replay, or a demoflow dataset; several are joined",
    )
    parser.add_argument("destination", metavar="DEST", help="the new dataset's folder")
    _add_env(parser, "the env whose spaces the data must fit")
    for title, flags in IMPORT_FLAGS.items():
        group = parser.add_argument_group(title)
        for flag, metavar, text in flags:
            kind: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_true"}
            group.add_argument(flag, help=text, **kind)
    parser.add_argument(
        "--seed", type=int, default=0, metavar="S", help="DQN Replay: fixes what --steps draws"
    )

    add_command(actions, "info", info).add_argument("path", metavar="PATH")
    curation_commands.add_actions(actions)

    parser = add_command(actions, "verify", verify, json=False)
    parser.add_argument("path", metavar="PATH")
    _add_env(parser, "also replay the seeded episodes in this env")
    parser.add_argument("--trust", action="store_true", help="run the wrappers that the data names")

    parser = add_command(actions, "export", export, json=False)
    parser.add_argument("path", metavar="PATH")
    parser.add_argument("destination", metavar="DEST", help="the new dataset's folder")
    parser.add_argument("--format", choices=["lerobot", "minari"], required=True)
    parser.add_argument(
        "--drop-last-step",
        action="store_true",
        help="Minari: where an episode's last observation is unknown, export it one step shorter",
    )
    parser.add_argument("--fps", type=int, metavar="N", help="LeRobot: steps a second, if unknown")
    parser.add_argument("--lossless", action="store_true", help="LeRobot: PNGs in place of video")


def _add_env(parser: Parser, text: str) -> None:
    parser.add_argument("--env", metavar="ID", help=text)
    parser.add_argument(
        "--env-kwarg",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="set one of the env's kwargs; may be repeated",
    )


def import_(arguments: Namespace) -> None:
    """Convert other tools' data into a dataset."""
    from ...artifacts.interop.import_options import ImportOptions, split_keys
    from ...artifacts.interop.remote.sources import local_path
    from ...artifacts.interop.remote.urls import is_url
    from ...artifacts.interop.source_checks import check_sources
    from ...artifacts.store.new_folder import check_free, new_folder
    from ...artifacts.store.workspace import Workspace
    from ...rl_core.base.parsing import parse

    given = {name: getattr(arguments, name) for name in ImportOptions.model_fields}
    given |= {n: split_keys(text) for n, text in given.items() if text and n.endswith("_keys")}
    options = parse(ImportOptions, {name: v for name, v in given.items() if v is not None})
    if arguments.seed < 0:
        raise InputError(f"--seed must not be negative, and is {arguments.seed}.")
    if is_url(arguments.destination):
        raise InputError("DEST must be a folder on this machine. `data export` writes to a bucket.")
    destination = Path(arguments.destination).expanduser()
    check_free(destination)
    env, workspace = _env(arguments, {}), Workspace.find(arguments.workspace)
    sources = [local_path(source, Path(), workspace) for source in arguments.sources]
    check_sources(sources, options)

    from ...artifacts.datasets.info import describe
    from ...artifacts.datasets.reader import open_dataset
    from ...artifacts.interop.importer import import_data
    from .data_tables import summary

    with showing_progress("import") as monitor, new_folder(destination) as folder:
        import_data(sources, folder, options, env, arguments.seed, monitor)
    description = describe(open_dataset(destination))
    if arguments.json:
        print_json(description)
    else:
        print(f"Wrote {destination}: {summary(description)}.")


def info(arguments: Namespace) -> None:
    """Describe a dataset, and warn of what looks wrong in it."""
    from ...artifacts.datasets.info import describe
    from ...artifacts.datasets.warnings import find_warnings
    from .data_tables import print_description

    dataset = _open(arguments.path)
    description = describe(dataset) | {"warnings": list(find_warnings(dataset))}
    (print_json if arguments.json else print_description)(description)


def verify(arguments: Namespace) -> None:
    """Check every file of a dataset against its checksum, and with --env, replay it."""
    from ...artifacts.datasets.info import recorded_env
    from ...artifacts.datasets.replay import replay_episodes
    from ...rl_core.envs.pool import EnvPool

    dataset = _open(arguments.path)
    env = _env(arguments, recorded_env(dataset))
    dataset.verify()
    steps = dataset.lengths.sum()
    report = f"{arguments.path} is whole: {len(dataset):,} episodes, {steps:,} steps."
    if env:
        with showing_progress("replay") as monitor, EnvPool(env) as pool:
            replayed = replay_episodes(dataset, pool, monitor)
        report += f"\n{replayed:,} of {len(dataset):,} episodes replay in {arguments.env}."
        if replayed < len(dataset):
            report += " The others fit its spaces, and have no reset seed."
    print(report)


def export(arguments: Namespace) -> None:
    """Write a dataset in another tool's format."""
    from ...artifacts.interop.remote.file_systems import uploading
    from ...artifacts.interop.remote.urls import is_url, parse_url

    if arguments.fps is not None and not 0 < arguments.fps <= 10_000:
        raise InputError(f"--fps must be from 1 to 10,000, not {arguments.fps}.")
    dataset, target = _open(arguments.path), arguments.destination
    with showing_progress("export") as monitor, contextlib.ExitStack() as stack:
        if is_url(target):
            destination = stack.enter_context(uploading(parse_url(target), monitor))
        else:
            destination = Path(target).expanduser()
        if arguments.format == "minari":
            from ...artifacts.interop.exports.minari import export_minari

            written = export_minari(dataset, destination, arguments.drop_last_step, monitor)
            what = f"Minari dataset {written['dataset_id']}"
        else:
            from ...artifacts.interop.exports.lerobot import export_lerobot

            written = export_lerobot(
                dataset, destination, arguments.fps, arguments.lossless, monitor
            )
            what = "LeRobot v3 dataset"
    print(f"Wrote {target}: {what}, {written['episodes']:,} episodes, {written['steps']:,} steps.")


def _open(text: str) -> "Dataset":
    from ...artifacts.datasets.reader import open_dataset

    return open_dataset(Path(text).expanduser())


def _env(arguments: Namespace, recorded: dict[str, Any]) -> "EnvConfig | None":
    """What --env names, with the settings that the data was recorded under if it is that env."""
    from ...rl_core.base.parsing import parse
    from ...rl_core.envs.config import EnvConfig
    from ...rl_core.usercode.sources import is_reference
    from ..settings.documents import setting_value

    if arguments.env is None:
        if arguments.env_kwarg:
            raise InputError("--env-kwarg needs --env.")
        return None
    same = recorded.get("id") == arguments.env
    env = parse(EnvConfig, recorded if same else {"id": arguments.env}, "env").for_student()
    code = [wrapper.id for wrapper in env.wrappers if is_reference(wrapper.id)]
    if code and not arguments.trust:
        raise InputError(
            f"The data was recorded through the wrapper {code[0]}. To run that code, add --trust."
        )
    changes = [change.partition("=") for change in arguments.env_kwarg]
    return env.with_kwargs({key.strip(): setting_value(text) for key, _, text in changes})
