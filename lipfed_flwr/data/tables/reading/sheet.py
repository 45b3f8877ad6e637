"""One file as named columns. This is the only way in which a table is read."""

import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import parquet

from lipfed_flwr.config.fields import split_list
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.errors import InputError, RefusalError, suggestion
from lipfed_flwr.data.left_out import LeftOut
from lipfed_flwr.data.names import key_of, tidy
from lipfed_flwr.data.tables.reading import dates, numbers, records
from lipfed_flwr.data.tables.reading.body import data_rows
from lipfed_flwr.data.tables.reading.locating import best_reading, check_width, chosen_sheets
from lipfed_flwr.data.tables.reading.readings import common_style
from lipfed_flwr.data.tables.reading.records import Record
from lipfed_flwr.data.tables.reading.values import Column, Kind

MAX_PARQUET_CELLS = 500_000_000
_CHUNK_CELLS = 500_000
_TEXT = pd.StringDtype("pyarrow")


@dataclass
class Sheet:
    source: str
    lines: NDArray[np.int64]
    """Each row's line in a text file, or its row number."""
    unit: str = "line"
    columns: dict[str, Column] = field(default_factory=dict)
    """By `key_of` their names."""
    is_private: bool = False

    def place(self, row: int) -> str:
        return f"{self.source}, {self.unit} {self.lines[row]}"

    def column(self, name: str, role: str) -> Column:
        if key_of(name) not in self.columns:
            if self.is_private:  # a node sends this, so it names none of the file's own columns
                raise RefusalError(
                    f"{self.source} has no column '{name}' ({role}). With privacy on, the header "
                    "must be the first row."
                )
            known = [column.name for column in self.columns.values()]
            raise InputError(
                f"{self.source} has no column '{name}' ({role}). {suggestion(name, known)}"
            )
        return self.columns[key_of(name)]

    def numbers(self, column: Column, rows: NDArray[np.int64], kind: Kind) -> NDArray[np.float64]:
        """Return a column as numbers or dates. A cell that is neither that nor missing is refused.

        Under privacy it counts as missing, since a refusal would tell of that one record.
        """
        if kind == Kind.NUMBER:
            column.read_as_numbers()
        is_unreadable, values = column.unreadable(rows, kind), column.numbers(rows)
        if self.is_private:
            return np.where(is_unreadable, np.nan, values)
        for row in rows[is_unreadable][:1]:
            text = column.text(row)
            start = f"{self.place(row)}, column '{column.name}': '{text[:40]}'"
            if column.kinds(np.array([row]))[0] != kind:
                raise InputError(
                    f"{start} is not a {kind.name.lower()}, unlike the rest of the column. Correct it, "
                    "list it in missing-values, or list the column in categorical or drop-columns."
                )
            setting, styles = ("date-order", dates) if kind == Kind.DATE else ("decimal", numbers)
            raise InputError(
                f"{start} can be read in two ways. Set {setting} to {' or '.join(styles.STYLES)}, "
                "and write the whole column in that way."
            )
        return values


def read_sheet(path: Path, settings: Settings, wanted: Sequence[str], left_out: LeftOut) -> Sheet:
    """Read a table. `wanted` are column names that it should have, which mark its header."""
    try:
        kind = records.file_format(path)
        if kind == "parquet":
            return sheet_from_frame(_read_parquet(path), str(path), settings)
        if kind == "workbook":
            sheets = records.workbook_sheets(path)
            readers = {
                name: partial(iter, rows) for name, rows in chosen_sheets(sheets, path, settings)
            }
        else:
            text = records.TextFile(path)
            readers = {mark: partial(text.records, mark) for mark in text.delimiters}
        choice, found = best_reading(readers, path, settings, wanted, kind)
        sheet = Sheet(str(path), np.empty(0, np.int64), "line" if kind == "text" else "row")
        cells = _collect(
            sheet, islice(readers[choice](), found.first_row, None), found.names, left_out
        )
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot read {path}: {cause}. Check the file, or save it again."
        ) from None
    # Where commas part the cells, they are not the decimal sign.
    is_point = kind == "workbook" or choice == ","
    _interpret(sheet, zip(found.names, cells, strict=True), settings, 0 if is_point else None)
    for column in sheet.columns.values():
        if dates.spans_two_centuries(column.texts, column.as_dates):
            doubt = f"Files where '{column.name}' has two-digit years, read as 1930 to 2029"
            left_out.note(doubt, path)
    return sheet


def sheet_from_frame(
    frame: pd.DataFrame, source: str, settings: Settings, unit: str = "row"
) -> Sheet:
    sheet = Sheet(source, np.arange(1, len(frame) + 1), unit)
    return _interpret(sheet, frame_cells(frame, source), settings, 0)


def frame_cells(frame: pd.DataFrame, source: str) -> list[tuple[str, Any]]:
    """Return each column's name, and its cells as text."""
    check_width(source, frame.shape[1])
    cells = []
    for name, column in frame.items():
        if pd.api.types.is_float_dtype(column) and str(column.dtype).lower() == "float32":
            column = column.astype(str).astype(float)  # 0.1 as float32 is not 0.1 as float64
        try:
            codes, distinct = column.factorize()
        except (TypeError, pa.ArrowException):
            codes, distinct = column.astype(str).factorize()
        texts = pd.array([*map(records.cell_text, distinct.tolist()), ""], dtype=_TEXT)
        cells.append((tidy(str(name)), pd.Series(texts[codes])))
    return cells


def _read_parquet(path: Path) -> pd.DataFrame:
    with parquet.ParquetFile(path) as file:
        check_width(str(path), file.metadata.num_columns)
        if file.metadata.num_rows * file.metadata.num_columns > MAX_PARQUET_CELLS:
            raise InputError(
                f"{path} has over {MAX_PARQUET_CELLS:,} cells. Split it, or drop columns."
            )
        frame: pd.DataFrame = file.read().to_pandas(ignore_metadata=True)
    return frame.drop(columns=[name for name in frame if str(name).startswith("__index_level_")])


def _collect(
    sheet: Sheet, body: Iterator[Record], names: list[str], left_out: LeftOut
) -> list["pd.Series[str]"]:
    """Gather the rows of data into columns, a chunk at a time, and note their lines in `sheet`."""
    chunks: list[list[Any]] = [[pa.array([], pa.large_string())] for _ in names]
    lines = [sheet.lines]
    rows = data_rows(body, names, f"{sheet.source}, {sheet.unit}", left_out)
    while chunk := list(islice(rows, _CHUNK_CELLS // len(names))):
        lines.append(np.array([line for line, _ in chunk]))
        for parts, cells in zip(chunks, zip(*(row for _, row in chunk), strict=True), strict=True):
            parts.append(pa.array(cells, pa.large_string()))
    sheet.lines = np.concatenate(lines)
    return [pd.Series(pa.chunked_array(parts), dtype=_TEXT) for parts in chunks]


def _interpret(
    sheet: Sheet,
    cells: Iterable[tuple[str, "pd.Series[str]"]],
    settings: Settings,
    usual_decimal: int | None,
) -> Sheet:
    sheet.is_private = settings.is_private
    for position, (name, texts) in enumerate(cells, start=1):
        is_nameless = not name or re.fullmatch(r"Unnamed: \d+", name)
        if is_nameless and (position == 1 or not texts.str.strip().str.len().any()):
            continue  # the row numbers that pandas and R write, or an empty margin
        name = f"column {position}" if is_nameless else name
        if key_of(name) in sheet.columns:
            raise InputError(f"{sheet.source} has two columns named '{name}'. Rename one.")
        sheet.columns[key_of(name)] = Column(
            name, texts, _missing_values(settings, name), sheet.is_private
        )
    if not len(sheet.lines):
        raise InputError(f"{sheet.source} has no rows of data. Remove it, or save it again.")

    # Only columns that are used as numbers or dates say anything about the file's style.
    unused = set(
        map(key_of, [*split_list(settings.drop_columns), *split_list(settings.categorical)])
    )
    voters = [c for key, c in sheet.columns.items() if key not in unused and not c.has_text]
    given_decimal = numbers.STYLES.index(settings.decimal) if settings.decimal else None
    given_order = dates.STYLES.index(settings.date_order) if settings.date_order else None
    usual_decimal = usual_decimal if given_decimal is None else given_decimal
    decimal = common_style((column.as_numbers for column in voters), usual_decimal)
    order = common_style(column.as_dates for column in voters)
    for column in sheet.columns.values():
        column.settle(
            given_decimal if decimal is None else decimal, given_order if order is None else order
        )
    return sheet


def _missing_values(settings: Settings, column: str) -> set[str]:
    entries = (entry.rpartition("=") for entry in split_list(settings.missing_values))
    return {
        tidy(value).lower() for name, _, value in entries if key_of(name) in ("", key_of(column))
    }
