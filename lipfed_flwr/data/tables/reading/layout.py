"""Finding the table in a file's rows: its delimiter or sheet, its header, and its rows of data."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from lipfed_flwr.config.fields import split_list
from lipfed_flwr.config.sections import TableSettings
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.problems import Problems
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.names import key_of, tidy
from lipfed_flwr.data.tables.reading.formats import Record

Rows = list[list[str]]
Table = tuple[Indices, list[Any]]
"""Each row's line, and the columns as Arrow's arrays."""
_START_RECORDS = 100


@dataclass(frozen=True)
class Header:
    names: list[str]
    first_row: int
    """The index of the first record of data."""
    fit: tuple[int, float, int]
    """Higher is likelier: wanted names found, share of the rows that are as wide, and the width."""


def find_table(
    readers: Mapping[str, Callable[[], Iterator[Record]]],
    path: Path,
    settings: TableSettings,
    wanted: Sequence[str],
    are_sheets: bool,
) -> tuple[str, Header]:
    """Choose among a file's possible delimiters, or a workbook's sheets, and find the header."""
    starts: dict[str, Rows] = {choice: [] for choice in readers}
    for choice, reader in readers.items():
        with suppress(InputError):  # under a wrong delimiter, quotes need not pair up
            starts[choice].extend(cells for _, cells in islice(reader(), _START_RECORDS))
    keys, given = set(map(key_of, wanted)), split_list(settings.columns)
    found = {choice: _header(rows, keys, settings.is_private) for choice, rows in starts.items()}
    best = max(found, key=lambda choice: found[choice].fit)
    if not found[best].names:
        list(readers[best]())  # says so if a stray quote is why nothing was read
        raise InputError(f"{path} is empty. Remove it, or save it again.")

    named = set(map(key_of, found[best].names))
    if given and not (named >= keys or len(named & set(map(key_of, given))) > len(given) / 2):
        # New rows to predict may come without their label.
        unlabelled = [name for name in given if key_of(name) != key_of(settings.label or "")]
        forms = [given] if settings.label in wanted else [given, unlabelled]
        width = len(found[best].names)
        for choice, rows in starts.items():
            found[choice] = max((_given_header(rows, f) for f in forms), key=lambda h: h.fit)
        best = max(found, key=lambda choice: found[choice].fit)
        if found[best].fit[1] < 0.3:
            raise InputError(
                f"{path} has {width} columns, but the setting columns names {len(given)}. "
                "Name every column, in order."
            )
    elif not found[best].fit[0] and any(map(_is_numeral, found[best].names)):
        raise InputError(
            f"{path} has no column '{wanted[0]}', and seems to have no header. "
            "Name its columns, in order, with the setting columns."
        )
    rivals = [choice for choice in found if found[choice].fit[0] == found[best].fit[0] > 0]
    if are_sheets and len(rivals) > 1:
        raise InputError(
            f"{path} has several sheets that could be meant: {listing(rivals)}. Name one with the "
            "setting sheet. If they are sites, save each as a file of its own in one folder."
        )
    return best, found[best]


def _header(rows: Rows, wanted: set[str], is_private: bool) -> Header:
    """Return the row with the most wanted names or, among equals, the first of the widest.

    Under privacy it is the first row, so that no choice of names can turn a record into the header.
    """
    filled = [_filled(row) for row in rows]
    candidates = [i for i in range(len(rows)) if filled[i]][: 1 if is_private else None]
    if not candidates:
        return Header([], 0, (0, 0, 0))
    found: dict[int, int] = {}
    for i in sorted(candidates, key=filled.__getitem__, reverse=True):
        found[i] = len(wanted.intersection(map(key_of, _uncommented(rows[i], wanted))))
        if found[i] == len(wanted):
            break
    index = max(found, key=found.__getitem__)
    header = [tidy(cell) for cell in _uncommented(rows[index], wanted)]
    body = [rows[i] for i in range(index + 1, len(rows)) if filled[i]]
    # R's write.table numbers the rows, and gives that column no cell in the header.
    longer = [row for row in body if len(row) == len(header) + 1 and row[-1]]
    if len({row[0] for row in longer if row[0].isdigit()}) == len(body) > 1:
        header.insert(0, "")
    as_wide = 0 if is_private else sum(len(row) == len(header) > 1 for row in body)
    fit = (found[index], round(as_wide / max(len(body), 1), 1), _filled(header))
    if _used_width(header) < len(header):
        header = header[: max(map(_used_width, [header, *body]))]
    return Header(header, index + 1, fit)


def _uncommented(row: list[str], wanted: set[str]) -> list[str]:
    """NumPy writes its header as a comment."""
    first = row[0]
    if "#" in first and key_of(first) not in wanted and key_of(tidy(first).lstrip("#")) in wanted:
        return [tidy(first).lstrip("# "), *row[1:]]
    return row


def _given_header(rows: Rows, names: list[str]) -> Header:
    """Return the given names, for data that starts at the first row which is not a title."""
    used = [i for i, row in enumerate(rows) if _filled(row)]
    fitting = [i for i in used if _used_width(rows[i]) <= len(names) <= len(rows[i])]
    first = next((i for i in fitting if _filled(rows[i]) > min(len(names) - 1, 1)), len(rows))
    reaches_end = any(_used_width(rows[i]) == len(names) for i in fitting)
    share = round(len(fitting) / len(used), 1) if reaches_end else 0
    return Header(names, first, (0, share, len(names)))


def as_table(records: Iterator[Record], width: int, where: str, problems: Problems) -> Table:
    """Make rows of any length into columns. `where` is like "a.csv, line"."""
    lines: list[int] = []
    columns: list[list[Any]] = [[] for _ in range(width)]
    while chunk := list(islice(records, 500_000 // width)):
        lines += (line for line, _ in chunk)
        for line, cells in (record for record in chunk if len(record[1]) != width):
            if cells and cells[0].startswith("# "):
                cells[1:] = []  # a comment, which may hold the separator
            if (used := _used_width(cells)) > width:
                raise InputError(
                    f"{where} {line} has {used} cells, but there are {width} columns. "
                    "Put quotes around a value that contains the separator, or correct the row."
                )
            if used > 1 and len(cells) < width:
                problems.add("short-row", f"{where} {line}")
            cells[:] = (cells + [""] * width)[:width]
        for parts, texts in zip(columns, zip(*(row for _, row in chunk), strict=True), strict=True):
            parts.append(pa.array(texts, pa.large_string()))
    return np.array(lines, np.int64), [pa.chunked_array(c, pa.large_string()) for c in columns]


def data_rows(table: Table, names: list[str], where: str, problems: Problems) -> Table:
    """Leave out empty rows, notes in the first cell and repeats of the header, each by itself alone."""
    (lines, columns), keys = table, [key_of(name) for name in names]
    rows, doubtful = np.arange(len(lines)), pa.array(["", *keys, *map(str.lower, names)])
    for texts in columns[1:] or columns:  # one cell is enough to clear most rows
        texts = texts.take(rows) if len(rows) < len(lines) else texts
        lowered = compute.utf8_lower(compute.utf8_trim_whitespace(texts))
        if not len(rows := rows[np.asarray(compute.is_in(lowered, doubtful))]):
            return table
    is_data = np.ones(len(lines), bool)
    for row, *cells in zip(rows, *(c.take(rows).to_pylist() for c in columns), strict=True):
        is_data[row] = False
        place, found = f"{where} {lines[row]}", [cell and key_of(cell) for cell in cells]
        if found == keys:
            problems.add("repeated-header", place)
        elif sorted(found) == sorted(keys):
            raise InputError(
                f"{place} repeats the header with the columns in another order. Put the rows below "
                "it in the same order, or in a file of their own."
            )
        elif _used_width(found) == 1 < len(keys) and not _is_numeral(tidy(cells[0])):
            problems.add("note-row", place)
        else:
            is_data[row] = any(found)
    return table if is_data.all() else (lines[is_data], [c.filter(is_data) for c in columns])


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, map(str.strip, cells)))


def _used_width(cells: Sequence[str]) -> int:
    """Return the number of cells, less the empty ones at the end."""
    return next((width for width in range(len(cells), 0, -1) if cells[width - 1].strip()), 0)


def _is_numeral(text: str) -> bool:
    return bool(re.fullmatch(r"-?[\d.,]+(e0)?", text))
