"""Read real trials from a CSV file: a row for each trial, or rows of counts."""

import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

from ...rl_core.base.errors import InputError
from ..store.files import hash_json
from .tables.names import words
from .text import decoded

MAX_BYTES, MAX_EPISODES = 2 * 2**20, 100_000
NAMES = {
    "success": r"success|succeeded|successful|outcome|result",
    "successes": r"(n |num )?successes",
    "episodes": r"(n |num )?(episodes|trials|attempts)",
    "intervention": r"interventions?|intervened|takeovers?|taken over",
    "task": r"task|instruction|prompt",
    "model": r"model|model uri|uri|version|policy",
}
SUMMARIES = {"total", "totals", "grand total", "sum", "average", "avg", "mean", "success rate"}
SUCCESS = r"1([.,]0+)?(e\+0+)?|true|yes|y|success|succeeded|pass|passed|ok"
FAILURE = r"0([.,]0+)?(e\+0+)?|false|no|n|failure|fail|failed"
COLUMNS = "It needs a column `success`, with 1 or 0 for each trial; or `successes` and `episodes`."


class TrialRow(NamedTuple):
    model: str  # empty if the file names none
    task: str | None
    successes: int
    episodes: int
    digest: str  # of all its cells, such as a date or a note
    was_helped: bool  # it succeeded after a takeover, which counts as a failure


def read_trial_table(file: Path) -> list[TrialRow]:
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is over {MAX_BYTES // 2**20} MB, the limit for a file of trials.")
    try:
        return _read(re.sub("[\0\x1a\x1b\ufeff]", "", str(decoded(file.read_bytes()))))
    except (InputError, csv.Error) as error:
        raise InputError(f"{file}: {str(error).rstrip('.')}. Nothing was added.") from error


def check_counts(successes: int, episodes: int) -> None:
    if not 1 <= episodes <= MAX_EPISODES:
        raise InputError(f"Episodes must be from 1 to {MAX_EPISODES:,}, not {episodes}.")
    if not 0 <= successes <= episodes:
        raise InputError(f"Successes must be from 0 to the {episodes} episodes, not {successes}.")


def _read(text: str) -> list[TrialRow]:
    header, rows = _below_header(text)
    places = _places(header)
    if "episodes" in places and "success" in places:  # as counts, unless they may be trials
        outcomes = (row[places["success"]] for row in rows.values())
        if all(re.fullmatch(f"{SUCCESS}|{FAILURE}", cell, re.IGNORECASE) for cell in outcomes):
            raise InputError(f"It is unclear whether a row is one trial. {COLUMNS}")
        places["successes"] = places.pop("success")
    if ("successes" in places) != ("episodes" in places):
        raise InputError(COLUMNS)
    _check_last_row(rows, places)
    trials = []
    for line, row in rows.items():
        cells = {role: row[place] for role, place in places.items()}
        try:
            if any(row[len(header) :]):
                raise InputError("It has more cells than the header.")
            successes, episodes = _counts(cells)
        except InputError as error:
            raise InputError(f"row {line}: {error}") from error
        digest = hash_json([[successes, episodes], sorted(filter(None, row))])[:16]
        took_over = not re.fullmatch(f"{FAILURE}|none|-|", cells.get("intervention", ""), re.I)
        helped = took_over and "success" in cells and successes == 1
        model, task = cells.get("model", ""), cells.get("task") or None
        trials.append(TrialRow(model, task, successes - helped, episodes, digest, helped))
    if not trials:
        raise InputError("It has no trials below its header.")
    return trials


def _below_header(text: str) -> tuple[list[str], dict[int, list[str]]]:
    """The header is known by its names, so a title above it, or a single column, does no harm.

    The rows are by their numbers in a spreadsheet, without blank ones, totals or the header again.
    """
    tables = []
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, None), delimiter=delimiter, skipinitialspace=True)
        rows = {
            line: [" ".join(cell.split()) for cell in row] for line, row in enumerate(reader, 1)
        }
        if start := next((line for line, row in rows.items() if _is_header(row)), None):
            tables.append((rows[start], {line: row for line, row in rows.items() if line > start}))
    if not tables:
        raise InputError(COLUMNS)
    header, rows = max(tables, key=lambda table: len(table[0]))
    return header, {
        line: row + [""] * (len(header) - len(row))
        for line, row in rows.items()
        if any(row) and row != header and not _is_total(row)
    }


def _check_last_row(rows: dict[int, list[str]], places: dict[str, int]) -> None:
    """One that has only figures, below rows that all have more, may be their unlabelled sum."""
    figures = {places.get(role) for role in ("success", "successes", "episodes", "intervention")}
    has_more = [any(c for i, c in enumerate(row) if i not in figures) for row in rows.values()]
    if len(has_more) > 1 and all(has_more[:-1]) and not has_more[-1]:
        raise InputError(
            f"row {max(rows)}: It may be a sum. If so, start it with `Total`; else fill it in."
        )


def _is_header(row: list[str]) -> bool:
    return any(re.fullmatch(f"{NAMES['success']}|{NAMES['successes']}", _name(c)) for c in row)


def _is_total(row: list[str]) -> bool:
    return words(next(filter(None, row))) in SUMMARIES


def _name(cell: str) -> str:
    """`Success (0/1)` is `success`."""
    return words(re.sub(r"\(.*?\)", "", cell))


def _places(header: list[str]) -> dict[str, int]:
    places = {}
    for role, pattern in NAMES.items():
        found = [i for i, cell in enumerate(header) if re.fullmatch(pattern, _name(cell))]
        found = [i for i in found if _name(header[i]) == role] or found
        if len(found) > 1:
            names = " and ".join(f"'{header[i]}'" for i in found)
            raise InputError(f"Both {names} may be the {role}. Call just one of them `{role}`.")
        places |= {role: found[0]} if found else {}
    if "successes" in places:
        places.pop("success", None)  # beside counts, it is their rate
    return places


def _counts(cells: dict[str, str]) -> tuple[int, int]:
    if "success" in cells:
        if not re.fullmatch(f"{SUCCESS}|{FAILURE}", outcome := cells["success"], re.IGNORECASE):
            raise InputError(f"'{outcome[:40]}' is no outcome. Write 1 or 0, or yes or no.")
        return int(bool(re.fullmatch(SUCCESS, outcome, re.IGNORECASE))), 1
    successes, episodes = _whole(cells["successes"]), _whole(cells["episodes"])
    check_counts(successes, episodes)
    return successes, episodes


def _whole(cell: str) -> int:
    # 1,000 and 1.000 may each be a thousand or one.
    if not (number := re.fullmatch(r"(\d{1,9})([.,]00?)?", cell)):
        raise InputError(f"'{cell[:40]}' is no count. Write a whole number, with digits only.")
    return int(number[1])
