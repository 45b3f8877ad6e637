"""OpenDocument workbooks, of which the reader cannot ask for merged cells."""

import zipfile

import pytest

from lipfed_flwr import InputError
from lipfed_flwr.data.tables.reading.formats import workbook_sheets

EMPTY_ROWS = (
    '<table:table-row table:number-rows-repeated="1048574"><table:table-cell/></table:table-row>'
)


def read(tmp_path, between="", after=""):
    cell = '<table:table-cell office:value-type="float" office:value="{}"/>'
    rows = between.join(f"<table:table-row>{cell.format(n)}</table:table-row>" for n in (7, 8))
    with zipfile.ZipFile(path := tmp_path / "a.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="one">{rows}{after}</table:table>')
    return workbook_sheets(path, None)


def test_an_open_document_workbook_is_read(tmp_path):
    assert read(tmp_path) == {"one": [(1, ["7"]), (2, ["8"])]}
    assert read(tmp_path, after=EMPTY_ROWS) == read(tmp_path)


def test_a_stray_cell_in_the_last_row_is_refused(tmp_path):
    with pytest.raises(InputError, match="100,000"):
        read(tmp_path, between=EMPTY_ROWS)
