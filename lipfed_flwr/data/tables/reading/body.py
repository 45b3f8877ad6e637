"""Telling rows of data from the notes, totals and repeated headers that people leave among them."""

import re
from collections.abc import Iterator

from lipfed_flwr.core.errors import InputError
from lipfed_flwr.data.left_out import LeftOut
from lipfed_flwr.data.names import key_of, tidy
from lipfed_flwr.data.tables.reading.header import filled, looks_like_data, used_width
from lipfed_flwr.data.tables.reading.records import Record

_TOTAL = re.compile(r"\s*((\S+ ){0,3}(sub)?totals?|sum|mean|average)\s*:?\s*", re.IGNORECASE)
_NOTE = "rows that hold only a note or a total"


def data_rows(
    body: Iterator[Record], names: list[str], where: str, left_out: LeftOut
) -> Iterator[Record]:
    """Yield each row of data, with one cell per name. `where` is like "a.csv, line"."""
    # A row that starts with Total is one if it ends the table, and no row of data starts alike.
    waiting: list[Record] = []
    ordinary: set[str] = set()
    for line, cells in _rows(body, names, where, left_out):
        if not _TOTAL.fullmatch(cells[0]) or key_of(cells[0]) in ordinary:
            ordinary.update(key_of(row[0]) for _, row in waiting)
            yield from waiting
            waiting.clear()
            yield line, cells
        elif filled(cells) <= len(names) / 2:
            left_out.add(_NOTE, f"{where} {line}")
        else:
            waiting.append((line, cells))
    for line, _ in waiting:
        left_out.add(_NOTE, f"{where} {line}")


def _rows(
    body: Iterator[Record], names: list[str], where: str, left_out: LeftOut
) -> Iterator[Record]:
    width, last = len(names), used_width(names) - 1
    keys = [key_of(name) for name in names[: last + 1]]
    suspicious = {"", *keys}
    for line, cells in body:
        # Nearly every row is ordinary, and must get past quickly.
        if len(cells) == width and cells[last].strip().casefold() not in suspicious:
            yield line, cells
            continue
        if not any(map(tidy, cells)):
            continue
        place, used = f"{where} {line}", used_width(cells)
        found = [key_of(cell) for cell in cells[:used]]
        if found == keys:
            left_out.add("rows that repeat the header", place)
        elif sorted(found) == sorted(keys):
            raise InputError(
                f"{place} repeats the header with the columns in another order. Put the rows below "
                "it in the same order, or in a file of their own."
            )
        elif _is_note(cells, width):
            left_out.add(_NOTE, place)
        elif used > width:
            raise InputError(
                f"{place} has {used} cells, but there are {width} columns. "
                "Put quotes around a value that contains the separator, or correct the row."
            )
        else:
            if len(cells) <= last:
                left_out.note("Rows that end early, whose last cells count as missing", place)
            yield line, (cells + [""] * width)[:width]


def _is_note(cells: list[str], width: int) -> bool:
    first = tidy(cells[0])
    is_lone_text = used_width(cells) == 1 and not looks_like_data([first])
    is_short = len(cells) < width
    return (is_lone_text and (width > 2 or is_short)) or (
        first.startswith("# ") and len(cells) != width
    )
