"""One file as named columns. This is the only way in which a table is read."""

import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

from lipfed_flwr.config.fields import split_list
from lipfed_flwr.config.sections import TableSettings
from lipfed_flwr.core.errors import InputError, RefusalError, suggestion
from lipfed_flwr.core.problems import Problems
from lipfed_flwr.core.types import Floats, Indices, Marks
from lipfed_flwr.data.names import NO_VALUE_WORDS, key_of, respelled, tidy
from lipfed_flwr.data.survey import Kind
from lipfed_flwr.data.tables.reading import formats, layout, notation
from lipfed_flwr.data.tables.reading.values import Column

_STYLES = {
    Kind.NUMBER: ("decimal", ("point", "comma")),
    Kind.DATE: ("date-order", ("day-first", "month-first")),
}
Named = tuple[str, Any]
"""A column's name, and its cells as Arrow's texts."""


@dataclass(eq=False)
class Sheet:
    """`lines` has each row's line or number. A column is read when it is first asked for."""

    source: str
    lines: Indices
    cells: dict[str, Named]
    settings: TableSettings
    problems: Problems
    unit: str = "row"
    delimiter: str = ","

    def __post_init__(self) -> None:
        if not len(self.lines):
            raise InputError(f"{self.source} has no rows of data. Remove it, or save it again.")
        self.is_private, self.names = self.settings.is_private, [c[0] for c in self.cells.values()]
        self._column, self._style = cache(self._read_column), cache(self._find_style)
        self._missing = [
            entry.rpartition("=") for entry in split_list(self.settings.missing_values)
        ]
        self._is_respelled = False
        self._checked: set[tuple[str, Kind]] = set()

    def place(self, row: int) -> str:
        return f"{self.source}, {self.unit} {self.lines[row]}"

    def note(self, code: str, rows: Indices, column: str | None = None, **facts: str) -> None:
        """Count the rows that have a problem, if there are any."""
        if len(rows):
            self.problems.add(code, self.place(rows.min()), len(rows), column, **facts)

    def column(self, name: str, role: str) -> Column:
        if key_of(name) in self.cells:
            return self._column(key_of(name))
        start = f"{self.source} has no column '{name}' ({role})."
        if self.is_private:  # a node sends this, so it names none of the file's own columns
            raise RefusalError(f"{start} With privacy on, the header must be the first row.")
        raise InputError(f"{start} {suggestion(name, self.names)}").sent_as(start)

    def has(self, name: str | None) -> bool:
        return key_of(name or "") in self.cells

    def respell(self, spellings: Mapping[str, Mapping[str, str]]) -> None:
        """Have the names spelled as in a schema."""
        for name in () if self._is_respelled else filter(self.has, spellings):
            column = self.column(name, "spellings")
            column.text_names[:] = respelled(column.text_names, spellings[name])
        self._is_respelled |= bool(spellings)

    def _read_column(self, key: str) -> Column:
        (name, texts), self.cells[key] = self.cells[key], ("", None)
        missing = {
            tidy(word).lower() for scope, _, word in self._missing if key_of(scope) in ("", key)
        }
        is_site = key == key_of(self.settings.client_column or "")  # NA may be North America
        missing |= {""} if is_site else NO_VALUE_WORDS
        return Column(name, texts, missing, self.is_private, self._style)

    def _find_style(self, kind: Kind) -> int | None:
        """Return the style that the file's numbers or dates show, or else the settings."""
        (setting, styles), settings = _STYLES[kind], self.settings
        unused = map(key_of, split_list(settings.drop_columns) + split_list(settings.categorical))
        used = map(self._column, () if self.is_private else self.cells.keys() - unused)
        seen = {style for c in used if not c.has_text for style in c.styles_seen(kind)}
        if len(seen) == 1:
            return seen.pop()
        if given := getattr(settings, setting.replace("-", "_")):
            return styles.index(given)
        # Where commas part the cells, they are not the decimal sign.
        return 0 if kind == Kind.NUMBER and not seen and self.delimiter == "," else None

    def numbers(self, column: Column, rows: Indices, kind: Kind, unit: str | None = None) -> Floats:
        """Return a column as numbers or dates. A cell that is neither that nor missing is refused.

        Under privacy it counts as missing, since a refusal would tell of that one record.
        """
        (values, is_unreadable), codes = column.values(kind, unit), column.codes[rows]
        if column.is_plain and kind == Kind.NUMBER:
            return values[codes]
        if not self.is_private and len(bad := rows[is_unreadable[codes]]):
            code, (setting, styles) = column.codes[bad[0]], _STYLES[kind]
            where = f"{self.place(bad[0])}, column '{column.name}'"
            start = f"{where}: '{column.texts[code][:40]}'"
            sendable = f"a cell of column '{column.name}' cannot be read as a {kind.name.lower()}."
            if column.readings(kind)[1][code]:
                raise InputError(
                    f"{start} can be read in two ways. Set {setting} to {' or '.join(styles)}, "
                    "and write the whole column in that way."
                ).sent_as(sendable)
            # Only a feature, which has its unit from the schema, can be read in another way.
            other = "" if unit is None else " Or list the column in categorical or drop-columns."
            what = f"number in {unit}" if unit else kind.name.lower()
            raise InputError(
                f"{start} is not a {what}. Fix it, or list it in missing-values.{other}"
            ).sent_as(sendable)
        if (column.name, kind) not in self._checked:
            self._note_doubts(column, kind, values, is_unreadable & self.is_private)
            self._checked.add((column.name, kind))
        return values[codes]

    def _note_doubts(self, column: Column, kind: Kind, values: Floats, is_bad: Marks) -> None:
        is_read, has_sign = ~np.isnan(values), column.matches(r"\d ?%$")
        lacks_sign = is_read & ~has_sign & has_sign.any()
        if not self.is_private and (abs(values[lacks_sign]) > 1).any():
            raise InputError(
                f"{self.source}, column '{column.name}': some numbers have a % and others do not. "
                "94% is read as 0.94 and 94 as 94. Write them all in one way."
            )
        doubts = {"unreadable-cell": is_bad, "no-percent-sign": lacks_sign}
        doubts["bound"] = is_read & column.matches(notation.BOUND)
        if kind == Kind.DATE:
            is_short = is_read & ~column.matches(r"\d{4}")
            centuries = set(values[is_short] >= notation.YEAR_2000)
            doubts["short-year"] = is_short & (len(centuries) == 2)
        for code, marks in doubts.items():
            if marks.any():
                self.note(code, np.flatnonzero(marks[column.codes]), column.name)


def read_sheet(
    path: Path, settings: TableSettings, wanted: Sequence[str], problems: Problems
) -> Sheet:
    """Read a table. `wanted` are column names that it should have, which mark its header."""
    readers: dict[str, Callable[[], Iterator[formats.Record]]]
    try:
        kind, text = formats.file_format(path), None
        if kind in ("parquet", "stata"):
            frame = formats.read_parquet(path) if kind == "parquet" else formats.read_stata(path)
            return sheet_from_frame(frame, str(path), settings, problems)
        if kind == "workbook":
            sheets = formats.workbook_sheets(path, settings.sheet)
            readers = {name: rows.__iter__ for name, rows in sheets.items()}
        else:
            text = formats.TextFile(path, settings, problems)
            readers = {mark: partial(text.records, mark) for mark in text.delimiters}
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {cause}. Check it, or save it again.") from None
    choice, header = layout.find_table(readers, path, settings, wanted, are_sheets=not text)
    formats.check_width(str(path), width := len(header.names))
    where = f"{path}, {'line' if text else 'row'}"
    rows = islice(readers[choice](), header.first_row, None)
    table = text.regular_table(choice, header.first_row, width) if text else None
    table = table or layout.as_table(rows, width, where, problems)
    lines, cells = layout.data_rows(table, header.names, where, problems)
    named = _named([*zip(header.names, cells, strict=True)], str(path), settings, wanted, problems)
    unit, delimiter = ("line", choice) if text else ("row", ",")
    return Sheet(str(path), lines, named, settings, problems, unit, delimiter)


def sheet_from_frame(
    frame: pd.DataFrame, source: str, settings: TableSettings, problems: Problems
) -> Sheet:
    named = _named(frame_cells(frame, source), source, settings, [settings.label or ""], problems)
    return Sheet(source, np.arange(1, len(frame) + 1), named, settings, problems)


def frame_cells(frame: pd.DataFrame, source: str) -> list[Named]:
    """Return each column's name, and its cells as text."""
    formats.check_width(source, frame.shape[1])
    cells: list[Named] = []
    for name, column in frame.items():
        if str(column.dtype).lower() == "float32":
            column = column.astype(str).astype(float)  # 0.1 as float32 is not 0.1 as float64
        try:
            codes, distinct = column.factorize()
        except (TypeError, pa.ArrowException):
            codes, distinct = column.astype(str).factorize()
        texts = _cell_texts(distinct).cast(pa.large_string()).take(pa.array(codes, mask=codes < 0))
        cells.append((tidy(str(name)), texts.fill_null("")))
    return cells


def _cell_texts(values: Any) -> Any:
    """Arrow writes most numbers as `cell_text` would, and ten times as fast."""
    if values.dtype != np.float64:
        return pa.array(map(formats.cell_text, values.tolist()), pa.string())
    numbers = values.to_numpy()
    is_usual = (numbers != np.rint(numbers)) & (abs(numbers) >= 1e-4) & (abs(numbers) < 1e9)
    usual = compute.binary_join_element_wise(pa.array(numbers).cast(pa.string()), "e0", "")
    others = _cell_texts(values[~is_usual].astype(object))
    return compute.replace_with_mask(usual, ~is_usual, others)


def _named(
    cells: list[Named],
    source: str,
    settings: TableSettings,
    wanted: Sequence[str],
    problems: Problems,
) -> dict[str, Named]:
    """Give each column a name of its own. Of b and B, one that a setting spells out keeps its."""
    dropped, is_private = split_list(settings.drop_columns), settings.is_private
    spelled_out = {*wanted, settings.label, *dropped, *split_list(settings.categorical)}
    for column in settings.split_columns.values():  # no other setting may choose its namesake
        spelled_out = {n for n in spelled_out if key_of(n or "") != key_of(column)} | {column}
    namesakes: dict[str, list[Named]] = {}
    for position, (name, texts) in enumerate(cells, start=1):
        if not name or re.fullmatch(r"Unnamed: \d+", name):
            if position == 1 or is_private or not any(map(str.strip, texts.to_pylist())):
                continue  # the row numbers that pandas and R write, or a margin
            name = f"column {position}"
        namesakes.setdefault(key_of(name), []).append((name, texts))
    named = []
    for found in namesakes.values():
        first, *others = sorted(found, key=lambda cell: (cell[0] not in spelled_out, cell[0]))
        named.append(first)
        free = (n for n in count(1) if key_of(f"{first[0]}.{n}") not in namesakes)
        for (name, texts), number in zip(others, free, strict=False):
            if name in dropped or (not is_private and texts.equals(first[1])):
                problems.add("repeated-column", source, column=name)
            elif name == first[0] and name in wanted and f"{name}.{number}" not in wanted:
                raise InputError(f"{source} has two different columns named '{name}'. Rename one.")
            else:
                problems.add("renamed-column", source, column=name, number=number)
                named.append((f"{name}.{number}", texts))
    return {key_of(cell[0]): cell for cell in named}
