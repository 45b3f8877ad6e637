"""Where the table is in a file: under which delimiter or on which sheet, and from which row."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from lipfed_flwr.config.fields import split_list
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.errors import InputError, listing, suggestion
from lipfed_flwr.data.names import key_of
from lipfed_flwr.data.tables.reading import header
from lipfed_flwr.data.tables.reading.records import Record

MAX_COLUMNS = 5000
_START_RECORDS = 100


def chosen_sheets(
    sheets: dict[str, Any], path: Path, settings: Settings
) -> Iterable[tuple[str, Any]]:
    if settings.sheet is None:
        return sheets.items()
    chosen = [item for item in sheets.items() if key_of(item[0]) == key_of(settings.sheet)]
    if not chosen:
        raise InputError(
            f"{path} has no sheet '{settings.sheet}'. {suggestion(settings.sheet, sheets)}"
        )
    return chosen


def best_reading(
    readers: dict[str, Any], path: Path, settings: Settings, wanted: Sequence[str], kind: str
) -> tuple[str, header.Header]:
    """Choose among a file's possible delimiters, or a workbook's sheets, and find the header."""
    starts = {choice: _start(reader) for choice, reader in readers.items()}
    given = split_list(settings.columns)
    found = {
        choice: header.find_header(start, wanted, settings.is_private)
        for choice, start in starts.items()
    }
    best = max(found, key=lambda choice: found[choice].fit)
    check_width(str(path), len(found[best].names))
    if not found[best].names:
        list(readers[best]())  # says so if a stray quote is why nothing was read
        raise InputError(f"{path} is empty. Remove it, or save it again.")

    if given and not _is_header(found[best], given, wanted):
        # New rows to predict may come without their label.
        unlabelled = [name for name in given if key_of(name) != key_of(settings.label or "")]
        forms = [given] if settings.label in wanted else [given, unlabelled]
        width = header.usual_width(starts[best])
        found = {
            choice: max(
                (header.without_header(start, names) for names in forms), key=lambda h: h.fit
            )
            for choice, start in starts.items()
        }
        best = max(found, key=lambda choice: found[choice].fit)
        if found[best].fit[1] < 0.3:
            raise InputError(
                f"{path} has {width} columns, but the setting columns names {len(given)}. "
                "Name every column, in order."
            )
    elif not found[best].fit[0] and header.looks_like_data(found[best].names):
        raise InputError(
            f"{path} has no column '{wanted[0]}', and seems to have no header. "
            "Name its columns, in order, with the setting columns."
        )
    rivals = [choice for choice in found if found[choice].fit[0] == found[best].fit[0] > 0]
    if kind == "workbook" and len(rivals) > 1:
        raise InputError(
            f"{path} has several sheets that could be meant: {listing(rivals)}. Name one with the "
            "setting sheet. If they are sites, save each as a file of its own in one folder."
        )
    return best, found[best]


def _is_header(found: header.Header, given: Sequence[str], wanted: Sequence[str]) -> bool:
    """Tell whether a file has a header of its own, although the setting `columns` is given."""
    keys = set(map(key_of, found.names))
    return keys >= set(map(key_of, wanted)) or len(keys & set(map(key_of, given))) > len(given) / 2


def _start(reader: Callable[[], Iterator[Record]]) -> list[Record]:
    start: list[Record] = []
    with suppress(InputError):  # under a wrong delimiter, quotes need not pair up
        for record in islice(reader(), _START_RECORDS):
            start.append(record)
    return start


def check_width(source: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{source} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}.")
