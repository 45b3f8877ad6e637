"""The rows of a delimited text file or a workbook, as lists of text."""

import codecs
import csv
import datetime
import gzip
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any, TextIO

from python_calamine import CalamineError, CalamineWorkbook

from lipfed_flwr.core.errors import InputError

Record = tuple[int, list[str]]
"""A line number and its cells."""

DELIMITERS = (",", ";", "\t", "|", " ")
MAX_FILE_BYTES = 2 * 10**9
MAX_WORKBOOK_BYTES = 200 * 10**6

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_SIGNATURES = {b"PAR1": "parquet", b"PK\x03\x04": "workbook", b"\xd0\xcf\x11\xe0": "workbook"}
_AS_WINDOWS = "lipfed-cp1252"


def _as_windows(error: UnicodeError) -> tuple[str, int]:
    """Read bytes that are not UTF-8 as Windows-1252. A file may have rows of each."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_AS_WINDOWS, _as_windows)


def file_format(path: Path) -> str:
    """Return `parquet`, `workbook` or `text`, by content: exports often carry a wrong extension."""
    with path.open("rb") as file:
        kind = _SIGNATURES.get(file.read(4), "text")
    _check_size(
        path, path.stat().st_size, MAX_WORKBOOK_BYTES if kind == "workbook" else MAX_FILE_BYTES
    )
    return kind


def _check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(
            f"{path} is over the limit of {limit // 10**6:,} MB for such a file. "
            "Split it into one file per site, or drop columns."
        )


class TextFile:
    """A delimited text file, perhaps gzipped, in UTF-8, UTF-16, UTF-32 or Windows-1252."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            self._opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
        with self._opener(path, "rb") as file:
            self._encoding = self._detect_encoding(file)
        with self._open() as text:
            first = text.readline(20).rstrip("\r\n").strip('"')
        self._has_sep_line = first[:4].lower() == "sep=" and len(first) > 4
        self.delimiters = (first[4],) if self._has_sep_line else DELIMITERS

    def _detect_encoding(self, file: IO[bytes] | gzip.GzipFile) -> str:
        chunk = file.read(2**20)
        for mark, encoding in _BYTE_ORDER_MARKS.items():
            if chunk.startswith(mark):
                return encoding
        start = chunk[:400]
        if start.count(0) > 2:  # UTF-16 without a mark has a zero in every other byte
            even, odd = start[::2].count(0), start[1::2].count(0)
            if min(even, odd) > len(start) / 50 or max(even, odd) < len(start) / 5:
                raise InputError(f"{self._path} is not a table. Save it as CSV, Excel or Parquet.")
            return "utf-16-le" if odd > even else "utf-16-be"
        # A gzipped file can hide any size.
        while chunk and isinstance(file, gzip.GzipFile):
            _check_size(self._path, file.tell(), MAX_FILE_BYTES)
            chunk = file.read(2**20)
        return "utf-8-sig"

    def _open(self) -> TextIO:
        errors = _AS_WINDOWS if self._encoding == "utf-8-sig" else "replace"
        text: TextIO = self._opener(
            self._path, "rt", encoding=self._encoding, errors=errors, newline=""
        )
        return text

    def records(self, delimiter: str) -> Iterator[Record]:
        with self._open() as text:
            lines = islice(text, self._has_sep_line, None)
            spaced = (line.strip() + "\n" for line in lines)
            reader = csv.reader(
                spaced if delimiter == " " else lines, delimiter=delimiter, skipinitialspace=True
            )
            line, width = 1 + self._has_sep_line, 2
            try:
                for cells in reader:
                    following = reader.line_num + 1 + self._has_sep_line
                    if following > line + 1 and _swallowed_rows(cells, delimiter, width):
                        raise csv.Error
                    yield line, cells
                    line, width = following, max(width, len(cells))
            except csv.Error:
                raise InputError(
                    f'{self._path}, line {line}: a quote (") opens and is not closed. '
                    "Close or remove it."
                ) from None


def _swallowed_rows(cells: list[str], delimiter: str, width: int) -> bool:
    """Tell a cell with line breaks from a stray quote, which takes the following rows with it."""
    for cell in cells:
        later = [line.count(delimiter) >= width - 1 for line in cell.splitlines()[1:] if line]
        # The last line may be cut short by the next quote.
        if (len(later) > 1 and all(later[:-1]) and len(cells) != width) or sum(later) > 1:
            return True
        if later == [True] and len(cells) < width:
            return True
    return False


def workbook_sheets(path: Path) -> dict[str, list[Record]]:
    """Return each sheet of an Excel or OpenDocument workbook, by name."""
    try:
        with path.open("rb") as file:
            workbook = CalamineWorkbook.from_filelike(file)
        sheets = {name: workbook.get_sheet_by_name(name) for name in workbook.sheet_names}
    except CalamineError as error:
        raise InputError(
            f"Cannot open {path} as a workbook ({error}). Unzip it, remove any password, or save it "
            "as CSV."
        ) from None
    return {name: _sheet_records(sheet) for name, sheet in sheets.items()}


def _sheet_records(sheet: Any) -> list[Record]:
    rows = [[cell_text(cell) for cell in row] for row in sheet.to_python(skip_empty_area=False)]
    # A cell that is merged downwards, such as a site's name, holds for each of its rows.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row):
                row[left] = rows[top][left]
    return list(enumerate(rows, start=1))


def cell_text(cell: Any) -> str:
    """Write a typed value as text that has only one reading."""
    if isinstance(cell, float):
        text = str(int(cell)) if cell.is_integer() else repr(cell)
        # An exponent keeps 1.234 from being read as a thousand, or as a sign of the file's style.
        return text + "e0" if "." in text and "e" not in text else text
    return cell.isoformat() if isinstance(cell, datetime.date) else str(cell)
