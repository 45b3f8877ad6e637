"""Reading `text-column`."""

import numpy as np

from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.tables.reading.sheet import Sheet
from lipfed_flwr.data.text import ngrams


def rows_with_text(sheet: Sheet, rows: Indices) -> Indices:
    """Leave out the rows without a text, and count those that are too long. NA or null is a text."""
    column = sheet.column(str(sheet.settings.text_column), "text-column")
    lengths = column.texts.str.len().to_numpy(np.int64)[column.codes[rows]]
    if len(empty := rows[lengths == 0]):
        sheet.problems.add("no-value", sheet.place(empty[0]), len(empty), what="text")
    if len(long := rows[lengths > ngrams.MAX_CHARACTERS]):
        most = f"{ngrams.MAX_CHARACTERS:,}"
        sheet.problems.add("long-text", sheet.place(long[0]), len(long), most=most)
    return rows[lengths > 0]


def texts_in(sheet: Sheet, rows: Indices) -> list[str]:
    column = sheet.column(str(sheet.settings.text_column), "text-column")
    return column.texts.take(column.codes[rows]).tolist()
