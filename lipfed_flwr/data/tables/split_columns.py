"""Reading the columns that `id-column`, `split-column` and `test-after` name."""

from datetime import date

import numpy as np
import pandas as pd

from lipfed_flwr.config.sections import TableSettings
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.problems import Problems
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.names import MISSING_WORDS, Names
from lipfed_flwr.data.splitting import SIDE_NAMES, Side
from lipfed_flwr.data.tables.reading.sheet import Sheet
from lipfed_flwr.data.tables.reading.values import Column, Kind

_THOUSANDS = r"[1-9]\d{0,2}(?:[,. ]\d{3})+"


def read_ids(column: Column, rows: Indices) -> Names:
    """Return each row's ID, whatever its case and with 1,000 or 1000.0 as 1000, or "" where it has none."""
    ids = _lowered(column, rows)
    ids = ids.mask(ids.str.fullmatch(_THOUSANDS), ids.str.replace(r"\D", "", regex=True))
    ids = ids.str.replace(r"^(\d+)[.,]0+$", r"\1", regex=True)
    # Under privacy, missing-values must not move a row.
    is_missing = ids.isin(MISSING_WORDS) if column.each_alone else column.names(rows) == ""
    return np.where(is_missing, "", ids.to_numpy(object))


def read_sides(
    sheet: Sheet, rows: Indices, settings: TableSettings, problems: Problems
) -> Indices | None:
    """Return each row's `Side`, if the user has chosen them."""
    if settings.split_column:
        column = sheet.column(settings.split_column, "split-column")
        sides = _lowered(column, rows).map(SIDE_NAMES).fillna(Side.UNUSED).to_numpy(np.int64)
        unknown = rows[(sides == Side.UNUSED) & (column.names(rows) != "")]
        if len(unknown) and not settings.is_private:  # a refusal would tell of that one record
            raise InputError(
                f"{sheet.place(unknown[0])}, column '{column.name}': "
                f"'{column.names(unknown)[0][:40]}' is no side of a split. Write train, validation "
                "or test, or leave the cell empty to leave the row out."
            )
    elif settings.test_after:
        name, _, limit = settings.test_after.rpartition("=")
        column = sheet.column(name, "test-after")
        if "-" in limit[1:]:  # whole days, so that noon on that day is not after it
            values = np.floor(sheet.numbers(column, rows, Kind.DATE))
            values -= (date.fromisoformat(limit) - date(1970, 1, 1)).days
        else:
            values = sheet.numbers(column, rows, Kind.NUMBER) - float(limit)
        sides = np.select([values > 0, values <= 0], [Side.TEST, Side.TRAIN], Side.UNUSED)
    else:
        return None
    if len(unused := rows[sides == Side.UNUSED]):
        problems.add("no-side", sheet.place(unused[0]), len(unused), column.name)
    return np.asarray(sides, np.int64)


def _lowered(column: Column, rows: Indices) -> "pd.Series[str]":
    return column.texts.take(column.codes[rows]).str.normalize("NFKC").str.casefold()
