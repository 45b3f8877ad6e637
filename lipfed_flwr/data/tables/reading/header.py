"""Finding where a table starts, under any title, from the column names that must be in it."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from lipfed_flwr.data.names import key_of, tidy
from lipfed_flwr.data.tables.reading.records import Record


@dataclass(frozen=True)
class Header:
    names: list[str]
    first_row: int
    """The index of the first record of data."""
    fit: tuple[int, float, int]
    """Higher is likelier: wanted names found, share of the rows that are as wide, and the width."""


def filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def used_width(cells: Sequence[str]) -> int:
    """Return the number of cells, less the empty ones at the end."""
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def find_header(start: Sequence[Record], wanted: Sequence[str], is_first: bool) -> Header:
    """Return the row with the most wanted names or, among equals, the first of the widest.

    `is_first` rules out a title, so that no choice of names can turn a record into the header.
    """
    wanted_keys = {key_of(name) for name in wanted}
    rows = [cells for _, cells in start]
    for index, cells in enumerate(rows):  # NumPy writes a header as a comment
        if (
            cells
            and key_of(cells[0]) not in wanted_keys
            and key_of(cells[0].lstrip("#")) in wanted_keys
        ):
            rows[index] = [cells[0].lstrip("#"), *cells[1:]]
    found = [len(wanted_keys & {key_of(cell) for cell in row}) for row in rows]
    if not any(map(filled, rows)):
        return Header([], 0, (0, 0, 0))
    candidates = [i for i, row in enumerate(rows) if filled(row)][: 1 if is_first else None]
    index = max(candidates, key=lambda i: (found[i], filled(rows[i]), -i))
    names = [tidy(cell) for cell in rows[index]]
    body = [row for row in rows[index + 1 :] if filled(row)]
    if _has_row_numbers(body, len(names)):
        names.insert(0, "")
    as_wide = sum(len(row) == len(names) for row in body) if len(names) > 1 else 0
    fit = (found[index], round(as_wide / max(len(body), 1), 1), filled(names))
    return Header(names[: max(map(used_width, [names, *body]))], index + 1, fit)


def _has_row_numbers(body: Sequence[Sequence[str]], width: int) -> bool:
    """R's write.table numbers the rows, and gives that column no cell in the header."""
    numbers = {row[0] for row in body if len(row) == width + 1 and row[0].isdigit() and row[-1]}
    return len(numbers) == len(body) > 1


def without_header(start: Sequence[Record], names: Sequence[str]) -> Header:
    """Return the given names, for data that starts at the first row which is not a title."""
    rows = [(index, cells) for index, (_, cells) in enumerate(start) if filled(cells)]
    fitting = [i for i, cells in rows if used_width(cells) <= len(names) <= len(cells)]
    first = next((i for i in fitting if filled(start[i][1]) > min(len(names) - 1, 1)), len(start))
    reaches_end = any(used_width(start[i][1]) == len(names) for i in fitting)
    share = len(fitting) / max(len(rows), 1) if reaches_end else 0
    return Header(list(names), first, (0, round(share, 1), len(names)))


def usual_width(start: Sequence[Record]) -> int:
    widths = Counter(len(cells) for _, cells in start if filled(cells))
    return widths.most_common(1)[0][0] if widths else 0


def looks_like_data(names: Sequence[str]) -> bool:
    return any(re.fullmatch(r"-?[\d.,]+(e0)?", name) for name in names)
