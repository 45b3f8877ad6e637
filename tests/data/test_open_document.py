"""OpenDocument workbooks, of which the reader cannot ask for merged cells."""

import zipfile

from lipfed_flwr.data.tables.reading.workbooks import workbook_sheets


def test_an_open_document_workbook_is_read(tmp_path):
    cell = '<table:table-cell office:value-type="float" office:value="{}"/>'
    rows = "".join(f"<table:table-row>{cell.format(n)}</table:table-row>" for n in (7, 8))
    with zipfile.ZipFile(path := tmp_path / "a.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="one">{rows}</table:table>')
    assert workbook_sheets(path, None) == {"one": [(1, ["7"]), (2, ["8"])]}
