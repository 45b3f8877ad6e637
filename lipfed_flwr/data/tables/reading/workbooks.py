"""The rows of an Excel or OpenDocument workbook, as text."""

import re
import zipfile
from contextlib import suppress
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from python_calamine import CalamineError, CalamineWorkbook, MergedCellsNotSupported

from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.data.names import key_of
from lipfed_flwr.data.tables.reading.records import MAX_COLUMNS, Record, cell_text

MAX_EMPTY_ROWS, MAX_EMPTY_CELLS = 100_000, 10_000_000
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
