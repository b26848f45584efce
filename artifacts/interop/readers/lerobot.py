"""LeRobot v2.0, v2.1 and v3: rows in Parquet files, and cameras in MP4 files.

Real sets have wrong totals and stale file indices, so the rows say which episodes there are.
"""

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import DamagedError, InputError
from ...datasets.stream import Values
from ...store.files import inside
from ..reading.absent import listed, what_is_there
from ..reading.arrays import one_per_row
from ..reading.arrow import is_numeric, to_numpy
from ..reading.features import as_action, as_reward, choose
from ..reading.images import decode_images
from ..reading.limits import MAX_JSON_BYTES, check_limit
from ..reading.source import Request, Source, damage
from ..reading.video import frames_at

EXTRAS = {"task_index": "task_index", "next.success": "success", "next.done": "done"}
Listing = dict[int, dict[str, Any]]  # what the metadata says of each episode


def read(path: Path, request: Request) -> Source:
    options, info = request.options, json.loads(_text(path / "meta/info.json"))
    if not re.match(r"v?[23]\.", version := str(info["codebase_version"])):
        raise InputError(f"It is LeRobot {version}, and demoflow reads v2.0, v2.1 and v3.")
    listing, (homes, lengths) = _listing(path), _survey(path)
    schema = pq.read_schema(homes[min(homes)][0])
    cameras = [key for key, about in info["features"].items() if about["dtype"] == "video"]
    stored = [f.name for f in schema if is_numeric(f.type) or _is_picture(f.type)]
    stored = [key for key in stored if key not in cameras]
    action = choose(stored, options.action_key or "action", "action_key")
    rewarded = options.reward_key or ["next.reward"] * ("next.reward" in stored)
    reward = choose(stored, rewarded, "reward_key")
    default = [key for key in (*stored, *cameras) if key.startswith("observation")]
    if not (wanted := request.wanted([*stored, *cameras], default)):
        raise InputError(f"Name the observation with observation_keys. It has {', '.join(stored)}.")

    def video(key: str, episode: int) -> Path:
        return _video_file(path, info, key, episode, listing.get(episode, {}))

    lacking = {k: {e for e in homes if k in cameras and not video(k, e).is_file()} for k in wanted}
    numbers, keys = what_is_there(request, homes, set(listing) - set(homes), lacking)
    if odd := [e for e in numbers if listing.get(e, {}).get("length", lengths[e]) != lengths[e]]:
        request.warn(f"its metadata gives another length for {listed(odd)}. The rows are used.")
    totals = info.get("total_episodes"), info.get("total_frames")
    if set(listing) <= set(homes) and totals != (found := (len(homes), sum(lengths.values()))):
        request.warn(
            f"meta/info.json counts {totals[0]} episodes and {totals[1]} frames, but it holds "
            f"{found[0]} and {found[1]}."
        )

    @functools.lru_cache(maxsize=1)  # in v3, many episodes share a file
    def table_of(file: Path, names: tuple[str, ...]) -> pa.Table:
        return pq.ParquetFile(file).read(list(names))

    def rows_of(episode: int, names: list[str]) -> dict[str, Values]:
        order = [name for name in ("frame_index", "timestamp") if name in stored]
        columns = tuple(dict.fromkeys([*names, *order, "episode_index"]))
        table = pa.concat_tables(table_of(file, columns) for file in homes[episode])
        table = table.filter(_scalars(table, "episode_index") == episode)
        if order:
            table = table.take(_in_order(episode, order[0], _scalars(table, order[0])))
        return {name: _values(name, table[name]) for name in columns}

    def episodes() -> Iterator[Episode]:
        extras = [name for name in EXTRAS if name in stored]
        names = [*(f.key for f in (*action, *reward)), *extras, *(k for k in keys if k in stored)]
        for number in numbers:
            rows, about = rows_of(number, names), listing.get(number, {})
            times = rows.get("timestamp", np.arange(lengths[number]) / info["fps"])
            for key in set(keys) & set(cameras):
                start, stop = (about.get(f"videos/{key}/{end}_timestamp") for end in ("from", "to"))
                seconds = np.asarray(times, np.float64).reshape(-1)
                rows[key] = frames_at(video(key, number), seconds, start or 0, stop)
            yield Episode(
                {key: rows[key] for key in keys},
                as_action(action, rows),
                as_reward(reward, rows),
                extras={EXTRAS[name]: one_per_row(name, np.asarray(rows[name])) for name in extras},
            )

    def actions() -> Iterator[np.ndarray]:
        return (as_action(action, rows_of(n, [f.key for f in action])) for n in numbers)

    facts = {"version": version, "fps": info["fps"], "observation_keys": keys}
    facts |= {"robot_type": info.get("robot_type"), "tasks": _tasks(path)}
    steps = sum(lengths[number] for number in numbers)
    return Source("lerobot", episodes, steps, actions=actions, facts=facts)


def _text(file: Path) -> str:
    check_limit(file.name, file.stat().st_size, MAX_JSON_BYTES, "bytes")
    return file.read_text(encoding="utf-8-sig")


def _lines(file: Path) -> list[dict[str, Any]]:
    lines = _text(file).split("\n") if file.is_file() else []
    return [json.loads(line) for line in lines if line.strip()]


def _listing(path: Path) -> Listing:
    rows = _lines(path / "meta/episodes.jsonl")
    for file in sorted(path.glob("meta/episodes/*/[!.]*.parquet")):
        names = [name for name in pq.read_schema(file).names if not name.startswith("stats/")]
        rows += pq.ParquetFile(file).read(names).to_pylist()
    return {int(row["episode_index"]): row for row in rows}


def _tasks(path: Path) -> dict[str, str]:
    """Each `task_index`, and its words."""
    rows = _lines(path / "meta/tasks.jsonl")
    if (file := path / "meta/tasks.parquet").is_file():
        rows = pq.ParquetFile(file).read().to_pylist()
    return {str(r["task_index"]): str(r.get("task", r.get("__index_level_0__"))) for r in rows}


def _survey(path: Path) -> tuple[dict[int, list[Path]], dict[int, int]]:
    """The files that hold each episode's rows, and how many there are."""
    homes, lengths = {}, {}
    for file in sorted(path.glob("data/**/[!.]*.parquet")):
        try:
            episodes = _scalars(pq.ParquetFile(file).read(["episode_index"]), "episode_index")
        except pa.ArrowInvalid as error:
            raise DamagedError(f"{file.relative_to(path)} is cut short or damaged.") from error
        for episode, count in zip(*np.unique(episodes, return_counts=True), strict=True):
            homes.setdefault(int(episode), []).append(file)
            lengths[int(episode)] = lengths.get(int(episode), 0) + int(count)
    if not homes:
        raise DamagedError("Its folder `data` holds no rows.")
    return homes, lengths


def _scalars(table: pa.Table, name: str) -> np.ndarray:
    return one_per_row(name, to_numpy(name, table[name]))


def _in_order(episode: int, name: str, values: np.ndarray) -> np.ndarray:
    order = np.argsort(values, kind="stable")
    steps = np.diff(values[order])
    if name == "frame_index" and len(jumps := np.flatnonzero(steps != 1)):
        before, after = values[order][jumps[0] : jumps[0] + 2]
        raise damage(episode, int(jumps[0]), f"frame_index goes from {before} to {after}")
    return order


def _is_picture(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and "bytes" in kind.names


def _values(name: str, column: Any) -> Values:
    if _is_picture(column.type):
        return decode_images(name, len(column), lambda row: column[row]["bytes"].as_py() or b"")
    return to_numpy(name, column)


def _video_file(
    path: Path, info: dict[str, Any], key: str, episode: int, about: dict[str, Any]
) -> Path:
    fields = {
        "video_key": key,
        "episode_index": episode,
        "episode_chunk": episode // (info.get("chunks_size") or 1000),
        "chunk_index": about.get(f"videos/{key}/chunk_index"),
        "file_index": about.get(f"videos/{key}/file_index"),
    }
    # Not `str.format`: the template is a stranger's, and that can reach attributes.
    name = re.sub(
        r"\{(\w+)(?::0?(\d{1,2})d)?\}",
        lambda field: str(fields.get(field[1])).zfill(int(field[2] or 0)),
        info.get("video_path") or "",
    )
    if (file := inside(path, name)).is_file():
        return file
    elsewhere = (
        inside(chunk, key) / f"episode_{episode:06}.mp4" for chunk in path.glob("videos/*")
    )
    return next((other for other in elsewhere if other.is_file()), file)
