"""`demoflow data view`, `check` and `edit`."""

import math
import re
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...rl_core.base.errors import InputError
from .arguments import add_command, print_json
from .progress import showing_progress

if TYPE_CHECKING:
    from ...artifacts.curation.edits_config import Edits

# One for each of Edits. Those with no metavar are switches.
EDIT_FLAGS: dict[str, tuple[tuple[str, Any, str], ...]] = {
    "which episodes (EPISODES are indices, ranges or ids, such as 3,7,10-19)": (
        ("--drop", "EPISODES", "leave these out"),
        ("--keep", "EPISODES", "take only these"),
        ("--successful", "", "take only those that succeed"),
        ("--keep-tasks", "TEXT", "take only those with this sentence; may be repeated"),
        ("--drop-duplicates", "", "leave out those that repeat another"),
        ("--drop-worst", "N", "leave out the N more that `data check` ranks lowest"),
    ),
    "which steps": (
        ("--trim-idle", "", "cut idle starts and ends"),
        ("--trim-start", "N", "cut N steps from the start of each episode"),
        ("--trim-end", "N", "cut N steps from the end of each episode"),
        ("--segments", "SPANS", "take some steps, as in 3:10-199, or split: 3:0-99,3:100-"),
    ),
    "labels and names": (
        ("--task", "TEXT", "give all the episodes this sentence"),
        ("--task-of", ("EPISODES", "TEXT"), "give these episodes this sentence; may be repeated"),
        ("--mark-successful", "EPISODES", "label these as successes"),
        ("--mark-failed", "EPISODES", "label these as failures"),
        ("--rename", ("OLD", "NEW"), "a part, camera, element or task; may be repeated"),
        ("--remove", "PART", "leave out this part of the observation; may be repeated"),
        ("--skip-missing", "", "merge without the rewards or columns that only some sources have"),
    ),
}


def add_actions(actions: Any) -> None:
    parser = add_command(actions, "view", view, json=False)
    parser.add_argument("path", metavar="PATH")
    parser.add_argument("--out", metavar="DIR", required=True, help="the page's folder")

    parser = add_command(actions, "check", check)
    parser.add_argument("path", metavar="PATH")
    parser.add_argument("--all", action="store_true", help="list the episodes without flags too")

    parser = add_command(actions, "edit", edit)
    parser.add_argument("paths", metavar="PATH", nargs="+", help="a dataset; several are merged")
    parser.add_argument("destination", metavar="DEST", help="the new dataset's folder")
    for title, flags in EDIT_FLAGS.items():
        group = parser.add_argument_group(title)
        for flag, metavar, text in flags:
            kind: dict[str, Any] = {"action": "store_true"}
            if metavar:
                count = len(metavar) if isinstance(metavar, tuple) else None
                kind = {"action": "append", "metavar": metavar, "nargs": count}
            group.add_argument(flag, help=text, **kind)
    parser.add_argument(
        "--split", metavar="SHARES", help="write DEST/train and DEST/test: train=0.9,test=0.1"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="fixes what --split draws")


def view(arguments: Namespace) -> None:
    """Write a page that lists a dataset's episodes, and plays them."""
    from ..view.page import write_view

    path, out = Path(arguments.path).expanduser(), Path(arguments.out).expanduser()
    with showing_progress("view") as monitor:
        page = write_view(path, out, monitor)
    print(page)


def check(arguments: Namespace) -> None:
    """Rank a dataset's episodes by quality, and say what is wrong with each."""
    from ...artifacts.curation.quality import check_dataset, worst_first
    from ...artifacts.curation.signals import MIN_PEERS
    from ...artifacts.datasets.reader import open_dataset
    from .data_tables import print_quality

    episodes = check_dataset(open_dataset(Path(arguments.path).expanduser()))
    if arguments.json:
        print_json({"episodes": [asdict(episode) for episode in episodes]})
    else:
        print_quality(worst_first(episodes), arguments.all)
        if len(episodes) < MIN_PEERS:
            print(f"The checks that compare episodes need {MIN_PEERS} or more, and were left out.")


def edit(arguments: Namespace) -> None:
    """Drop, trim, split, merge, rename and relabel episodes, into a new dataset."""
    from ...artifacts.store.new_folder import check_free, new_folder

    edits, shares = _edits(arguments), _shares(arguments.split)
    paths = [Path(text).expanduser() for text in arguments.paths]
    destination = Path(arguments.destination).expanduser()
    if "://" in arguments.destination:
        raise InputError("DEST must be a folder on this machine. `data export` writes to a bucket.")
    for path in paths:
        if destination.resolve().is_relative_to(path.resolve()):
            raise InputError(f"An edit never changes {path}. Give a DEST outside it.")
        if paths.count(path) > 1:
            raise InputError(f"{path} is given twice.")
    check_free(destination)

    from ...artifacts.curation.editing import Editor
    from ...artifacts.datasets.info import describe
    from ...artifacts.datasets.reader import open_dataset
    from .data_tables import summary

    datasets = {str(path): open_dataset(path) for path in paths}
    with showing_progress("edit") as monitor:
        editor = Editor(datasets, edits, monitor)
        with new_folder(destination) as folder:
            if shares:
                editor.write_parts(folder, shares, arguments.seed)
            else:
                editor.write(folder)
    written = {name: describe(open_dataset(destination / name)) for name in shares or [""]}
    if arguments.json:
        print_json({"parts": written} if shares else written[""])
    else:
        for change in editor.changes():
            print(change)
        for name, description in written.items():
            print(f"Wrote {destination / name}: {summary(description)}.")


def _edits(arguments: Namespace) -> "Edits":
    from ...artifacts.curation.edits_config import Edits
    from ...rl_core.base.parsing import parse

    given = {name: value for name in Edits.model_fields if (value := getattr(arguments, name))}
    for name, values in given.items():
        flag = f"--{name.replace('_', '-')}"
        if name in ("task_of", "rename"):
            given[name] = dict(values)
            if len(given[name]) < len(values):
                raise InputError(f"{flag} is given twice for the same thing.")
        elif name in ("task", "drop_worst", "trim_start", "trim_end"):
            given[name], *more = values
            if more:
                raise InputError(f"{flag} is given twice.")
    return parse(Edits, given)


def _shares(text: str | None) -> dict[str, float]:
    """Each name becomes a folder."""
    if text is None:
        return {}
    found = [re.fullmatch(r"\s*(\w[\w-]{0,59})\s*=\s*(\d*\.?\d+)%?\s*", s) for s in text.split(",")]
    shares = {match[1]: float(match[2]) for match in found if match}
    is_valid = all(0 < share < math.inf for share in shares.values())
    if not (is_valid and 2 <= len(found) == len({name.lower() for name in shares})):
        raise InputError(
            f"--split takes two or more names with shares above 0, such as train=0.9,test=0.1, "
            f"not '{text}'."
        )
    return shares
