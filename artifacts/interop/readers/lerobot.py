"""LeRobot v2.0, v2.1 and v3: rows in Parquet files, and cameras in MP4 files.

Real sets have wrong totals and stale file indices, so the rows say which episodes there are.
"""

import functools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ....rl_core.base.episode import INTERVENTION, Episode
from ....rl_core.base.errors import DamagedError, InputError
from ....rl_core.base.schema import Schema, name_key
from ...datasets.stream import Values
from ...datasets.wording import damage
from ...store.files import inside
from ..import_options import option
from ..reading.arrays import one_per_row
from ..reading.arrow import is_numeric, is_string, to_numpy, to_strings
from ..reading.features import action_part, as_action, as_reward, by_name, choose
from ..reading.images import still_frames
from ..reading.lerobot_features import depth_levels, feature_part
from ..reading.limits import json_text
from ..reading.source import Request, Source, name_episodes, what_is_there
from ..reading.video import check_video, video_frames

EXTRAS = {"next.success": "success", "next.done": "done", "intervention": INTERVENTION}
TASK = "task_index"
MAX_GAP = 1.5  # in steps. A set keeps its timestamps if a row lasts longer, or no time


def read(path: Path, request: Request) -> Source:
    options, info = request.options, json.loads(json_text(path / "meta/info.json"))
    if not re.match(r"v?[23]\.", version := str(info["codebase_version"])):
        raise InputError(f"It is LeRobot {version}, and demoflow reads v2.0, v2.1 and v3.")
    listing = {int(row["episode_index"]): row for row in _records(path, "episodes")}
    fps = float(info.get("fps") or 0)
    homes, lengths, has_gaps = _survey(path, fps)
    sentences, codes = _tasks(path)
    features = info["features"] | {TASK: {"info": {"categories": sentences}}}
    cameras = [key for key, about in features.items() if about.get("dtype") == "video"]
    columns = pq.read_schema(homes[min(homes)][0])
    stored = [f.name for f in columns if is_numeric(f.type) or _is_image(f.type)]
    stored = [key for key in stored if key not in cameras]
    texts = [field.name for field in columns if is_string(field.type)]
    action = choose(stored, options.action_key or "action", "action_key")
    rewarded = options.reward_key or [key for key in stored if key == "next.reward"]
    reward = choose(stored, rewarded, "reward_key")
    default = [key for key in (*stored, *cameras) if key.startswith("observation")]
    default += [key for key in texts if key.startswith("text.")]  # as our export names them
    stored += texts
    if not (wanted := request.wanted([*stored, *cameras], default)):
        raise InputError(f"Name the observation with observation_keys. It has {', '.join(stored)}.")

    def video(key: str, episode: int) -> Path:
        return _video_file(path, info, key, episode, listing.get(episode, {}))

    present = {e: [k for k in wanted if k in stored or video(k, e).is_file()] for e in homes}
    numbers, keys = what_is_there(request, wanted, present, set(listing) - set(homes))
    if odd := [e for e, rows in lengths.items() if listing.get(e, {}).get("length", rows) != rows]:
        request.warn(f"its metadata gives another length for {name_episodes(odd)}.")
    stated = info.get("total_episodes"), info.get("total_frames")
    found = len(lengths), lengths.total()
    if set(listing) <= set(lengths) and stated != found:
        request.warn(f"its totals of episodes and frames are {found}, not the stated {stated}.")
    acted = [feature.key for feature in action]
    needed = [*acted, *(f.key for f in reward), *keys, *(k for k in (*EXTRAS, TASK) if k in stored)]

    rivals = {
        key: _overlaps(
            [(video(key, e), _span(listing.get(e, {}), key)[0], e) for e in numbers], lengths, fps
        )
        for key in keys
        if key in cameras
    }

    @functools.lru_cache(maxsize=1)  # in v3, many episodes share a file
    def table_of(file: Path, names: tuple[str, ...]) -> pa.Table:
        return pq.ParquetFile(file).read(list(names))

    def rows_of(episode: int, names: list[str]) -> dict[str, Any]:
        order = [name for name in ("frame_index", "timestamp") if name in stored]
        columns = tuple(name for name in stored if name in (*names, *order, "episode_index"))
        table = pa.concat_tables(table_of(file, columns) for file in homes[episode])
        table = table.filter(_scalars(table, "episode_index") == episode)
        if order:
            table = table.take(np.argsort(_scalars(table, order[0]), kind="stable"))
        if "frame_index" in order:
            for step in np.flatnonzero(np.diff(_scalars(table, "frame_index")) != 1):
                raise damage(episode, int(step), "frame_index skips or repeats a number after it")
        rows = {name: _values(name, episode, table[name]) for name in columns}
        for key in (key for key in cameras if key in names):
            times = np.ravel(rows.get("timestamp", np.arange(len(table)) / (info["fps"] or 1)))
            file, depths = video(key, episode), depth_levels(features[key])
            name, span = _name(file, path), _span(listing.get(episode, {}), key)
            if (other := rivals[key].get(episode)) is not None:
                what = f"its metadata gives it the same part of {name} as episode {other}"
                raise damage(episode, None, what)
            frames = video_frames(
                file, name, episode, times.astype(float), span, depths, request.warn
            )
            check_video(frames, lengths.total())
            rows[key] = frames
        return rows

    def sound_rows(names: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each episode's number and rows. One bad take need not cost the others."""
        for number in numbers:
            try:
                rows = rows_of(number, names)
            except DamagedError as error:
                if not options.skip_missing:
                    hint = f"To go on without that episode, set {option('skip_missing')}."
                    raise DamagedError(f"{error} {hint}") from error
                request.warn(f"{error} The import goes on without it.")
            else:
                yield number, rows

    def episodes() -> Iterator[Episode]:
        doubts = defaultdict(list)
        for number, rows in sound_rows(needed):
            about, indexed = listing.get(number, {}), []
            if TASK in rows and codes:
                # A category. An index that is not listed is outside its space.
                coded = [codes.get(index, -1) for index in one_per_row(TASK, rows[TASK]).tolist()]
                rows[TASK] = np.array(coded)
                indexed = [sentences[c] for c in dict.fromkeys(coded) if c >= 0 and sentences[c]]
            task, doubt = _task_of(indexed, about.get("tasks") or ())
            if doubt:
                doubts[doubt].append(number)
            extras = {EXTRAS[k]: one_per_row(k, rows[k]) for k in EXTRAS if k in rows}
            if has_gaps:
                extras["timestamp"] = one_per_row("timestamp", rows["timestamp"]).astype(float)
            succeeded = extras["success"].any() if "success" in extras else about.get("success")
            yield Episode(
                {key: rows[key] for key in keys},
                as_action(action, rows),
                as_reward(reward, rows),
                extras=extras,
                task=task,
                success=None if succeeded is None else bool(succeeded),
            )
        for doubt, doubted in doubts.items():
            request.warn(f"in {name_episodes(doubted)}, {doubt}")

    def actions() -> Iterator[np.ndarray]:
        return (as_action(action, rows) for _, rows in sound_rows(acted))

    if not (first := next((rows for _, rows in sound_rows(needed)), None)):
        raise DamagedError("Nothing is left of it without what is damaged.")
    parts = {k: feature_part(k, features.get(k, {}), first[k], request.warn) for k in keys + acted}
    action = by_name(action, list(parts.values()))
    robot = info.get("robot_type")
    schema = Schema(
        tuple(parts[key] for key in keys),
        (action_part(action, parts),),
        fps or None,
        robot if isinstance(robot, str) and robot not in ("", "unknown") else None,
    )
    steps, facts = sum(lengths[n] for n in numbers), {"version": version, "observation_keys": keys}
    return Source("lerobot", episodes, steps, actions=actions, schema=schema, facts=facts)


def _records(path: Path, name: str) -> list[dict[str, Any]]:
    """A table of the metadata: JSON lines in v2, and Parquet in v3."""
    file = path / f"meta/{name}.jsonl"
    lines = json_text(file).split("\n") if file.is_file() else []
    rows = [json.loads(line) for line in lines if line.strip()]
    for file in (*path.glob(f"meta/{name}.parquet"), *path.glob(f"meta/{name}/*/[!.]*.parquet")):
        columns = [key for key in pq.read_schema(file).names if not key.startswith("stats/")]
        rows += pq.ParquetFile(file).read(columns).to_pylist()
    return rows


def _tasks(path: Path) -> tuple[list[str], dict[int, int]]:
    """The sentences, and each `task_index`'s place among them. Letter case does not count."""
    sentences, places, codes = [], {}, {}
    for row in sorted(_records(path, "tasks"), key=lambda row: row[TASK]):
        sentence = str(row.get("task", row.get("__index_level_0__")) or "")
        if name_key(sentence) not in places:
            places[name_key(sentence)] = len(sentences)
            sentences.append(sentence)
        codes[int(row[TASK])] = places[name_key(sentence)]
    return sentences, codes


def _task_of(indexed: list[str], listed: str | Sequence[str]) -> tuple[str | None, str | None]:
    """And any doubt about it. As in LeRobot, the rows' sentences come before the listed ones."""
    listed = [each for each in ([listed] if isinstance(listed, str) else listed) if each]
    doubt = None
    if len(indexed or listed) > 1:
        doubt = "there are several tasks, which are joined into one sentence with '; '."
    if indexed and listed and not {*map(name_key, indexed)} <= {*map(name_key, listed)}:
        doubt = (
            "meta/episodes names another task than task_index does. That of task_index is taken."
        )
    return "; ".join(indexed or listed) or None, doubt


def _span(about: dict[str, Any], key: str) -> tuple[float, float]:
    """The seconds of its video file that hold an episode."""
    start, stop = (about.get(f"videos/{key}/{end}_timestamp") for end in ("from", "to"))
    return start or 0, stop or np.inf


def _overlaps(
    starts: list[tuple[Path, float, int]], lengths: Counter[int], fps: float
) -> dict[int, int]:
    """Each episode that shares frames with another, as after a faulty merge, and that other one."""
    found = {}
    for (file, start, one), (next_file, next_start, other) in pairwise(sorted(starts)):
        if file == next_file and fps and (next_start - start) * fps < lengths[one] - MAX_GAP:
            found |= {one: other, other: one}
    return found


def _name(file: Path, root: Path) -> str:
    return file.relative_to(root).as_posix()


def _survey(path: Path, fps: float) -> tuple[dict[int, list[Path]], Counter[int], bool]:
    """The files that hold each episode's rows, how many there are, and whether time has gaps."""
    homes, lengths, has_gaps = {}, Counter(), False
    for file in sorted(path.glob("data/**/[!.]*.parquet")):
        try:
            table = pq.ParquetFile(file).read(["episode_index", "frame_index", "timestamp"])
            episodes = _scalars(table, "episode_index")
        except pa.ArrowInvalid as error:
            raise DamagedError(f"{file.relative_to(path)} is cut short or damaged.") from error
        if "timestamp" in table.column_names:
            times = _scalars(table, "timestamp")
            counted = "frame_index" in table.column_names
            order = np.lexsort((_scalars(table, "frame_index") if counted else times, episodes))
            gaps = np.diff(times[order])[np.diff(episodes[order]) == 0]
            has_gaps |= bool(((gaps <= 0) | (gaps * fps > MAX_GAP)).any())
        lengths.update(counts := Counter(episodes.astype(int).tolist()))
        for episode in counts:
            homes.setdefault(episode, []).append(file)
    if not homes:
        raise DamagedError("Its folder `data` holds no rows.")
    return homes, lengths, has_gaps


def _scalars(table: pa.Table, name: str) -> np.ndarray:
    return one_per_row(name, to_numpy(name, table[name]))


def _is_image(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and "bytes" in kind.names


def _values(name: str, episode: int, column: Any) -> Values:
    if _is_image(column.type):
        return still_frames(name, episode, len(column), lambda row: column[row]["bytes"].as_py())
    return to_strings(name, column) if is_string(column.type) else to_numpy(name, column)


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
