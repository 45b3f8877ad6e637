"""The rows of a delimited text file, as text, and what all formats share."""

import csv
import datetime
import gzip
import io
import re
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice, tee
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from lipfed_flwr.config.sections import TableSettings
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.files import decode_text
from lipfed_flwr.core.formats import refuse_unread
from lipfed_flwr.core.problems import Problems

Record = tuple[int, list[str]]
"""A line number and its cells."""

MAX_COLUMNS = 5000
MAX_FILE_BYTES = 2 * 10**9
MAX_WORKBOOK_BYTES = 200 * 10**6
_SIGNATURES = {
    "parquet": rb"PAR1",
    "workbook": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "stata": rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01",
}
_DELIMITERS = ",;\t| "
_ADVICE = "Set encoding, as in cp1251, or save it as CSV in UTF-8, or as Excel or Parquet."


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
        line, _ = next(islice(self.records(delimiter), start, None), (0, []))
        has_spaced_quotes = b'"' in content and f'{delimiter} "'.encode() in content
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
