"""The rows below the header, as columns. Whether a row is data depends on that row alone."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.problems import Problems
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.names import key_of, tidy
from lipfed_flwr.data.tables.reading.header import is_numeral, used_width
from lipfed_flwr.data.tables.reading.records import Record
from lipfed_flwr.data.tables.reading.texts import among

Table = tuple[Indices, list[Any]]
"""Each row's line, and the columns."""


def as_table(records: Iterator[Record], width: int, where: str, problems: Problems) -> Table:
    """Make rows of any length into columns. `where` is like "a.csv, line"."""
    lines: list[int] = []
    columns: list[list[Any]] = [[] for _ in range(width)]
    while chunk := list(islice(records, 500_000 // width)):
        lines += (line for line, _ in chunk)
        for line, cells in (record for record in chunk if len(record[1]) != width):
            if cells and cells[0].startswith("# "):
                cells[1:] = []  # a comment, which may hold the separator
            if (used := used_width(cells)) > width:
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
    """Leave out empty rows, notes in the first cell, and repeats of the header."""
    (lines, columns), keys = table, [key_of(name) for name in names]
    rows, doubtful = np.arange(len(lines)), {"", *keys, *map(str.lower, names)}
    for texts in columns[1:] or columns:  # one cell is enough to clear most rows
        texts = texts.take(rows) if len(rows) < len(lines) else texts
        rows = rows[among(compute.utf8_lower(compute.utf8_trim_whitespace(texts)), doubtful)]
        if not len(rows):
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
        elif used_width(found) == 1 < len(keys) and not is_numeral(tidy(cells[0])):
            problems.add("note-row", place)
        else:
            is_data[row] = any(found)
    return table if is_data.all() else (lines[is_data], [c.filter(is_data) for c in columns])
