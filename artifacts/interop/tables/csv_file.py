"""A text file's header and whole rows. Every cell stays text, as its kind is not known yet."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa

from ....rl_core.base.errors import DamagedError, InputError
from ..text import decoded

TOP_ROWS = 200  # the header is looked for among these
BLOCK = 2**22


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: list[str]  # empty for a column that has none
    width: int  # of the widest of the first rows
    # The last row has a line end; or has none, and looks whole; or is cut short, and left out.
    last_row: Literal["ended", "open", "cut"]


def copy_rows(file: Path, copy: Path) -> Layout | None:
    """Write the rows below the header as UTF-8, with one kind of line end. None if it has none."""
    with _open_text(file) as stream, copy.open("w", encoding="utf-8") as out:
        top = [line.lstrip("\ufeff") for line in itertools.islice(stream, TOP_ROWS)]
        if sum(bool(line.strip()) for line in top) < 2:
            return None
        delimiter, header, below = _find_header(top)
        rest = ""
        for block in itertools.chain(["".join(below)], iter(lambda: stream.read(BLOCK), "")):
            whole, end, rest = (rest + block.replace("\ufeff", "")).rpartition("\n")
            try:
                out.write(_spaced(whole, delimiter) + end)
            except UnicodeEncodeError:
                raise DamagedError("It mixes two encodings. Save it as UTF-8.") from None
        known, last_row = list(_rows(below[:-1], delimiter)), "ended"
        if rest := rest.strip(" \x1a"):  # DOS ends a file with this character
            last_row = "cut" if _is_cut_short(rest, delimiter, _width(header), known) else "open"
            out.write(_spaced(rest, delimiter) + "\n" if last_row == "open" else "")
    return Layout(delimiter, _names(header), max(map(len, [header, *known])), last_row)


def _open_text(file: Path) -> io.TextIOWrapper:
    """In the encoding of the first block that shows one."""
    with pa.input_stream(str(file)) as stream:  # which unpacks a .gz
        block = stream.read(BLOCK)
        if b"\0" in block[:4] or block[:2] in (codecs.BOM_LE, codecs.BOM_BE):
            block = block[: len(block) // 4 * 4]
        else:
            while block and block.isascii():
                block = stream.read(BLOCK)
            # It may end inside a character, and loggers pad with zeros.
            block = block.replace(b"\0", b"").rstrip(bytes(range(128, 256)))
    # A writer may have stopped inside a character. Elsewhere, such bytes are refused later.
    return io.TextIOWrapper(pa.input_stream(str(file)), decoded(block).encoding, "surrogateescape")


def _spaced(text: str, delimiter: str) -> str:
    """Columns that spaces divide may be aligned with more of them, or under NumPy's `#`."""
    return re.sub(r"(?m)^#? +| +$| +(?= )", "", text) if delimiter == " " else text


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    for row in csv.reader((_spaced(line, delimiter) for line in lines), delimiter=delimiter):
        yield [cell.strip() for cell in row]


def _find_header(top: Sequence[str]) -> tuple[str, list[str], list[str]]:
    """The delimiter, the header, and the lines below it."""
    for delimiter in "\t;|, ":  # commas come late, as they may be decimal
        widths = [_width(row) for row in _rows(top, delimiter) if any(row)]
        if (width := float(np.median(widths or [0]))) > 1:
            lines = iter(top)
            for row in _rows(lines, delimiter):
                # A title fills few cells. pandas leaves the first name empty.
                if sum(map(bool, row)) > max(1, width * 0.6) or _width(row) >= width:
                    return delimiter, row, list(lines)
    raise InputError("It has no columns that tabs, semicolons or commas divide.")


def _width(row: Sequence[str]) -> int:
    return max((i + 1 for i, cell in enumerate(row) if cell), default=0)


def _names(header: Sequence[str]) -> list[str]:
    names = [" ".join(name.split()) for name in (header[0].lstrip("#"), *header[1:])]
    counted = [str(i) for i in range(len(names))]  # pandas' names for columns that have none
    if all(re.fullmatch(r"[-+.,\d]*([eE][-+]?\d+)?", n) for n in names) and names != counted:
        raise InputError("Its first row holds numbers. Add a row of column names above it.")
    return names


def _is_cut_short(line: str, delimiter: str, width: int, known: Sequence[Sequence[str]]) -> bool:
    """Whether a last line with no line end lacks cells, or ends unlike the `known` rows do."""
    (row,) = _rows([line.replace("\0", "")], delimiter)
    if len(row) < width or line.count('"') % 2 or re.search("[\0\ud800-\udfff]", line):
        return True
    last = row[width - 1].lower()
    cells = [cells[width - 1].lower() for cells in known if _width(cells) >= width]
    if len(row) > width or not last or last in cells:
        return False
    if re.fullmatch(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", last):
        decimals, *usual = (len(re.sub(r"^[^.,]*[.,]?", "", cell)) for cell in (last, *cells))
        slack = 0 if len(set(usual)) == 1 else 3  # a writer may leave out the last zeros
        return len(cells) >= 10 and decimals < min(usual) - slack
    is_category = 0 < len(set(cells)) <= len(cells) / 2
    shape, *shapes = (re.sub(r"\d", "0", cell) for cell in (last, *cells))  # of dates and lists
    return is_category or (shape not in shapes and any(s.startswith(shape) for s in shapes))
