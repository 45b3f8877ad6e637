"""A table's file as rows of text (delimited text, workbooks), or as a DataFrame (Parquet, Stata)."""

import csv
import datetime
import gzip
import io
import re
import struct
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice, tee
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv
from python_calamine import CalamineError, CalamineWorkbook, MergedCellsNotSupported

from lipfed_flwr.config.sections import TableSettings
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.files import decode_text, visible_entries
from lipfed_flwr.core.formats import is_table, refuse_unread
from lipfed_flwr.core.problems import Problems
from lipfed_flwr.data.names import key_of

Record = tuple[int, list[str]]
"""A line number and its cells."""

MAX_FILE_BYTES, MAX_WORKBOOK_BYTES, MAX_PARQUET_CELLS = 2 * 10**9, 200 * 10**6, 500_000_000
MAX_COLUMNS, MAX_EMPTY_ROWS, MAX_EMPTY_CELLS = 5000, 100_000, 10_000_000
_LEAST_BYTES_FOR_ARROW = 20_000
_SIGNATURES = {
    "parquet": rb"PAR1",
    "workbook": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "stata": rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01",
}
_DELIMITERS = ",;\t| "
_ADVICE = "Set encoding, as in cp1251, or save it as CSV in UTF-8, or as Excel or Parquet."
_LIMITS = (
    f"The limits are {MAX_COLUMNS:,} columns, {MAX_EMPTY_ROWS:,} empty rows and {MAX_EMPTY_CELLS:,} "
    "empty cells. Delete any stray cell far from the table, or save it as CSV."
)
_FAR_CELL_IN_ODS = re.compile(
    rb's-repeated="(?:\d{6,}"(?:(?!</table:table>).){,5000}?|(?:\d{5}|[5-9]\d{3})"/><table:table-cell'
    rb"[^>]*)value-type",
    re.DOTALL,
)
_FILLED_CELL = rb'c r="([A-Z]{%d,3})\d+"[^>/]*>(?!</)'


def file_format(path: Path) -> str:
    """Return `text` or another format, by content: exports often carry a wrong extension."""
    if path.is_dir():
        return "parquet"
    refuse_unread([path])
    with path.open("rb") as file:
        start = file.read(11)
    kind = next((kind for kind, mark in _SIGNATURES.items() if re.match(mark, start)), "text")
    limit = MAX_WORKBOOK_BYTES if kind == "workbook" else MAX_FILE_BYTES
    _check_size(path, path.stat().st_size, limit)
    return kind


def check_width(source: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{source} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}.")


def _check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(
            f"{path} is over the limit of {limit // 10**6:,} MB for such a file. "
            "Split it into one file per site, or drop columns."
        )


class TextFile:
    """A delimited text file, perhaps gzipped, held as UTF-8."""

    def __init__(self, path: Path, settings: TableSettings, problems: Problems) -> None:
        self._path, content = path, path.read_bytes()
        self._has_text = bool(settings.text_column)
        if self._has_text:
            csv.field_size_limit(MAX_FILE_BYTES)
        if content.startswith(b"\x1f\x8b"):
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_FILE_BYTES + 1)
            _check_size(path, len(content), MAX_FILE_BYTES)

        @cache
        def as_utf8(part: bytes) -> bytes:
            text, encoding = decode_text(part, path, _ADVICE, settings.encoding)
            if encoding == "Windows-1252" and not settings.encoding:
                problems.add("windows-1252", path)
            return part if encoding == "ascii" else text.encode()

        if settings.is_private and not (settings.encoding or b"\0" in content[:20]):
            # Letter by letter, so that no record decides how another is decoded.
            self._content = re.sub(rb"[\x80-\xff]+", lambda found: as_utf8(found[0]), content)
        else:
            self._content = as_utf8(content)
        named = re.match(rb'"?sep=([ -~\t])', self._content, re.IGNORECASE)
        self._skipped = int(bool(named))
        # Marks that the file lacks all give the same rows, so one of them is enough to try.
        lacking = [mark for mark in _DELIMITERS if mark.encode() not in self._content]
        possible = [mark for mark in _DELIMITERS if mark not in lacking[1:]]
        self.delimiters = [named[1].decode()] if named else possible

    def records(self, delimiter: str) -> Iterator[Record]:
        text = io.TextIOWrapper(io.BytesIO(self._content), "utf-8", newline="")
        lines: Iterator[str] = islice(text, self._skipped, None)
        if delimiter == " ":
            lines = (line.strip() + "\n" for line in lines)
        lines, copy = tee(lines) if self._has_text else (lines, None)
        parse = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
        reader = parse(lines)
        line, width = 1 + self._skipped, 2
        try:
            for cells in reader:
                following = reader.line_num + 1 + self._skipped
                own = [*islice(copy, following - line)] if copy else []
                if following > line + 1 and _swallowed_rows(cells, delimiter, width):
                    if not own:
                        raise csv.Error
                    next(parse(own, strict=True))  # a text's lines may look like rows
                yield line, cells
                line, width = following, max(width, len(cells))
        except csv.Error:
            raise InputError(
                f'{self._path}, line {line}: a quote (") opens and is not closed. Close or remove it.'
            ) from None

    def regular_table(self, delimiter: str, start: int, width: int) -> tuple[Any, Any] | None:
        """Return lines and columns, many times faster, if each line from `start` is a whole row."""
        content, names = self._content, [str(index) for index in range(width)]
        if len(content) < _LEAST_BYTES_FOR_ARROW:
            return None
        has_spaced_quotes = b'"' in content and f'{delimiter} "'.encode() in content
        line, _ = next(islice(self.records(delimiter), start, None), (0, []))
        if not line or delimiter == " " or has_spaced_quotes:
            return None
        read = arrow_csv.ReadOptions(use_threads=False, skip_rows=line - 1, column_names=names)
        parse = arrow_csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False)
        convert = arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()))
        try:
            table = arrow_csv.read_csv(pa.BufferReader(content), read, parse, convert)
        except pa.ArrowInvalid:
            return None
        lines = np.arange(line, content.count(b"\n") + 1 + (not content.endswith(b"\n")))
        return (lines, table.columns) if table.num_rows == len(lines) else None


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


def cell_text(cell: Any) -> str:
    """Write a typed value as text that has only one reading."""
    if isinstance(cell, float):
        text = str(int(cell)) if cell.is_integer() else repr(cell)
        # An exponent keeps 1.234 from being read as a thousand, or as a sign of the file's style.
        return text + "e0" if "." in text and "e" not in text else text
    return cell.isoformat() if isinstance(cell, datetime.date) else str(cell)


def workbook_sheets(path: Path, chosen: str | None) -> dict[str, list[Record]]:
    """Return the chosen sheet, or else all, by name."""
    try:
        with suppress(KeyError, zipfile.BadZipFile), zipfile.ZipFile(path) as packed:
            if _FAR_CELL_IN_ODS.search(packed.read("content.xml")):  # opening reads every sheet
                raise InputError(f"{path} has a cell far from all others. {_LIMITS}")
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        names = [name for name in book.sheet_names if key_of(chosen or name) == key_of(name)]
        sheets = {name: _sheet_records(book, name, path) for name in names}
    except (CalamineError, zipfile.BadZipFile, ElementTree.ParseError) as error:
        raise InputError(
            f"Cannot open {path} as a workbook ({error}). Unzip it, remove any password, or save it "
            "as CSV."
        ) from None
    if not sheets:
        raise InputError(f"{path} has no sheet '{chosen}'. It has {listing(book.sheet_names)}.")
    return sheets


def _sheet_records(book: CalamineWorkbook, name: str, path: Path) -> list[Record]:
    def check(height: int, width: int, empty_cells: int, empty_rows: int) -> None:
        if width > MAX_COLUMNS or empty_rows > MAX_EMPTY_ROWS or empty_cells > MAX_EMPTY_CELLS:
            extent = f"the sheet '{name}' reaches row {height:,} and column {width:,}"
            raise InputError(f"{path}: {extent}. {_LIMITS}")

    check(*_xlsx_extent(path, name))
    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
        merged = sheet.merged_cell_ranges
    except MergedCellsNotSupported:  # in OpenDocument
        sheet, merged = book.get_sheet_by_name(name, load_merged_cells=False), []
    height, width = (last + 1 for last in sheet.end or (-1, -1))
    empty_rows = empty_cells = 0
    for cells in sheet.iter_rows() if height > MAX_EMPTY_ROWS or width > 100 else ():
        empty_cells += (empty := cells.count(""))
        empty_rows += empty == len(cells)
        check(height, width, empty_cells, empty_rows)
    rows = [[cell_text(cell) for cell in row] for row in sheet.to_python(skip_empty_area=False)]
    # A cell that is merged downwards, such as a site's name, holds for each of its rows.
    for (top, left), (bottom, _) in merged:
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row):
                row[left] = rows[top][left]
    return list(enumerate(rows, start=1))


def _xlsx_extent(path: Path, sheet: str) -> tuple[int, int, int, int]:
    """Return the last row and column with a value, and the empty cells and rows. Other formats: 0.

    calamine first takes memory for that whole rectangle, and ends the process if there is too little.
    The size that a sheet states is no help, since it counts cells that are only formatted.
    """
    height = width = cells = rows = 0
    if not zipfile.is_zipfile(path):
        return 0, 0, 0, 0
    with zipfile.ZipFile(path) as book, suppress(KeyError):
        sheets = ElementTree.fromstring(book.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        links = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
        ids = {s.get("name"): v for s in sheets for k, v in s.items() if k.endswith("}id")}
        target = {link.get("Id"): link.get("Target", "") for link in links}[ids[sheet]]
        with book.open(str(PurePosixPath("/xl", target))[1:]) as file:
            text = b""
            while chunk := file.read(2**24):
                text = text[-1000:] + chunk
                cells, rows = cells + chunk.count(b"c>"), rows + chunk.count(b"row>")
                # For speed, the columns A to Z are only looked for in the first rows.
                columns = re.findall(_FILLED_CELL % 1, text[: 10**5])
                columns += re.findall(_FILLED_CELL % 2, text)
                width = max([width, *map(_column_number, set(columns))])
                last = text.rfind(b'c r="', 0, max(text.rfind(b"v>"), text.rfind(b"is>"), 0))
                if row := re.match(rb'c r="[A-Z]+(\d+)', text[max(last, 0) : last + 20]):
                    height = int(row[1])
    return height, width, height * width - cells, height - rows


def _column_number(letters: bytes) -> int:
    return sum((letter - 64) * 26**place for place, letter in enumerate(reversed(letters)))


def read_parquet(path: Path) -> pd.DataFrame:
    """Read a file, or a folder of parts. A folder named `site=A` adds that column, as text."""
    from pyarrow import parquet  # slow to import

    parts, cells = [], 0
    for part in _parts(path):
        with parquet.ParquetFile(part) as file:
            check_width(str(part), file.metadata.num_columns)
            cells += file.metadata.num_rows * file.metadata.num_columns
            if cells > MAX_PARQUET_CELLS:
                raise InputError(f"{path} has over {MAX_PARQUET_CELLS:,} cells. Drop some columns.")
            parts.append(frame := file.read().to_pandas(ignore_metadata=True))
        for name, _, value in (name.partition("=") for name in part.relative_to(path).parts[:-1]):
            frame[unquote(name)] = unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "")
    whole: pd.DataFrame = pd.concat(parts, ignore_index=True)
    return whole.drop(columns=[name for name in whole if str(name).startswith("__index_level_")])


def _parts(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / "_delta_log").exists():  # its old files would count rows twice
        raise InputError(f"{path} is a Delta Lake table, which is not read. Save it as Parquet.")
    entries = [entry for entry in visible_entries(path) if not entry.name.startswith("_")]
    refuse_unread(entries)
    if not (parts := [part for e in entries if e.is_dir() or is_table(e) for part in _parts(e)]):
        raise InputError(f"{path} holds no Parquet file. Restore its rows, or remove it.")
    return parts


def read_stata(path: Path) -> pd.DataFrame:
    """Values come as their labels, where they have any."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return pd.read_stata(path, compression=None, order_categoricals=False)
    except (ValueError, KeyError, IndexError, OverflowError, struct.error) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"Cannot read {path} as a Stata file ({cause}). Save it as CSV.") from None
