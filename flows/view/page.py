"""The page's folder: `index.html` lists the episodes, and loads each one's files on a click."""

import contextlib
import json
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import jinja2

from ...artifacts.curation.quality import check_dataset
from ...artifacts.datasets.frames import browser_mp4
from ...artifacts.datasets.reader import open_dataset
from ...artifacts.store.files import room_for
from ...artifacts.store.new_folder import new_folder, scratch_folder
from ...rl_core.base.episode import Episode
from ...rl_core.base.errors import InputError
from ...rl_core.base.monitor import Monitor
from ...rl_core.base.schema import Schema
from .series import cameras_of, plots_of

ASSETS = ("list.js", "player.js", "view.css")
CONTENTS = "contents.json"  # the files that were written, so that only those are ever replaced
COLUMNS = ("episode", "task", "length", "score", "return", "success", "quality")

Row = TypedDict(
    "Row",
    {
        "episode": int,
        "task": str | None,
        "length": int,
        "score": float | None,
        "return": float | None,
        "success": bool | None,
        "quality": float | None,
        "flags": list[str],
        "about": list[str],  # shown with the episode
    },
)


class Camera(NamedTuple):
    name: str
    file: str
    offset: float  # the time of the episode's first step, in seconds


def write_view(path: Path, out: Path, monitor: Monitor | None = None) -> Path:
    """Gives the page's path."""
    dataset, monitor = open_dataset(path), monitor or Monitor()
    if out.resolve().is_relative_to(path.resolve()):
        raise InputError(f"{out} is inside the dataset. Choose a folder beside it.")
    rate, rows = playback_rate(dataset.schema.rate), []
    with page_folder(out) as folder:
        for checked in check_dataset(dataset):
            index, cameras = checked.index, []
            episode = dataset.episode(index, decode=False)
            for name, images in cameras_of(episode, dataset.schema, dataset.frame_stack):
                video, offset = browser_mp4(images, rate)
                cameras.append(Camera(name, f"episodes/{index}-{len(cameras)}.mp4", offset))
                (folder / cameras[-1].file).write_bytes(video)
            write_episode(folder, index, episode, dataset.schema, cameras)
            rows.append(row := row_of(index, episode))
            row.update(quality=round(checked.quality, 3), flags=checked.flags)
            row["about"][:0] = checked.reasons
            monitor.progress(len(rows), len(dataset))
        name = path.resolve().name
        facts = [f"{len(dataset):,} episodes", f"{dataset.lengths.sum():,} steps"]
        facts += [f"{dataset.schema.rate:g} Hz"] if dataset.schema.rate else []
        settings = {"digest": dataset.digest, "command": _edit_command(path), "order": "episode"}
        settings |= {"rate": dataset.schema.rate, "playback_rate": rate}
        write_index(folder, name, " · ".join(facts), rows, settings)
    return out / "index.html"


def playback_rate(rate: float | None) -> float:
    """Steps a second. A plant's log, with a row a minute, is not played in real time."""
    return rate if rate and 1 <= rate <= 240 else 30


def row_of(index: int, episode: Episode) -> Row:
    about = [] if episode.ending == "unknown" else [episode.ending]
    about += [] if episode.seed is None else [f"seed {episode.seed}"]
    about += [f"from {episode.source}"] if episode.source else []
    return {
        "episode": index,
        "task": episode.task,
        "length": len(episode),
        "score": None,
        "return": episode.total_reward,
        "success": episode.success,
        "quality": None,
        "flags": [],
        "about": about,
    }


@contextlib.contextmanager
def page_folder(out: Path) -> Iterator[Path]:
    """Like `new_folder`, but it replaces an earlier page, unless files were added to that."""
    with room_for(f"the page {out}"), contextlib.ExitStack() as stack:
        target, is_page = out.resolve(), (out / CONTENTS).is_file() and _is_untouched(out)
        home = stack.enter_context(scratch_folder(target.parent)) if is_page else None
        with new_folder(home / "page" if home else out) as folder:
            (folder / "episodes").mkdir()
            yield folder
            (folder / CONTENTS).write_text(json.dumps(_files_in(folder)))
        if home:
            target.rename(home / "earlier")
            (home / "page").rename(target)


def write_episode(
    folder: Path, index: int, episode: Episode, schema: Schema, cameras: Sequence[Camera]
) -> None:
    shown = {"index": index, "steps": len(episode), "parts": list(plots_of(episode, schema))}
    shown["cameras"] = [camera._asdict() for camera in cameras]
    (folder / "episodes" / f"{index}.js").write_text(f"showEpisode({json.dumps(shown)});\n")


def write_index(
    folder: Path, title: str, summary: str, rows: Sequence[Row], settings: dict[str, Any]
) -> None:
    """`settings` are what the scripts read of `dataset`, beside its columns and episodes."""
    here = Path(__file__).parent
    for name in ASSETS:
        shutil.copyfile(here / name, folder / name)
    columns = [name for name in COLUMNS if any(row[name] is not None for row in rows)]
    template = jinja2.Template((here / "index.html.jinja").read_text("utf-8"), autoescape=True)
    dataset = settings | {"columns": columns, "episodes": rows}
    page = template.render(title=title, summary=summary, columns=columns, dataset=dataset)
    (folder / "index.html").write_text(page, "utf-8", errors="replace")


def _edit_command(path: Path) -> str:
    """It writes into the current folder, as the dataset may lie in the workspace."""
    name = re.sub(r"^-+|\.zarr$", "", path.resolve().name)
    return shlex.join(
        ["demoflow", "data", "edit", os.path.abspath(path), f"{name}-clean", "--drop"]
    )


def _files_in(folder: Path) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*"))


def _is_untouched(folder: Path) -> bool:
    others = [name for name in _files_in(folder) if name not in (CONTENTS, ".DS_Store")]
    return (folder / CONTENTS).read_bytes() == json.dumps(others).encode()
