"""What the cells of a column mean: missing, a number, a date or a name."""

import unicodedata
from collections.abc import Set
from enum import IntEnum
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lipfed_flwr.data.names import INVISIBLE, SPACES
from lipfed_flwr.data.tables import dates, numbers

MISSING_WORDS = {"", "?", "na", "n/a", "nan", "null", "#n/a", "<na>", "nat", r"\n"}
# These can be names, so they count as missing only among numbers and dates.
_GAP_WORDS = {"none", "nil", "missing", "unknown", "n.a.", ".", "-", "--", "\u2013", "\u2014"}
_GAP_WORDS |= {"#value!", "#div/0!", "#ref!", "#num!", "#null!"}


class Kind(IntEnum):
    MISSING = 0
    GAP = 1
    NUMBER = 2
    DATE = 3
    TEXT = 4


class Column:
    """One column of one file. Each distinct text is interpreted once, and `codes` index them."""

    def __init__(self, name: str, cells: "pd.Series[str]", missing: Set[str]) -> None:
        codes, distinct = cells.fillna("").factorize()
        self.name, self.codes = name, codes.astype(np.int32)
        texts = pd.Series(distinct).str.replace(INVISIBLE, "", regex=True)
        texts = texts.str.replace(SPACES, " ", regex=True).str.strip()
        # The two ways in which exports force a spreadsheet to keep text as text.
        self.texts = texts.str.replace(r"""^(?:="(.*)"|'([-+=@\d].*))$""", r"\1\2", regex=True)
        self._missing = missing

        lowered = self.texts.str.lower()
        self.as_numbers = numbers.readings(self.texts)
        is_number = self.as_numbers.is_possible
        self.as_dates = dates.readings(self.texts, is_number)
        self._kinds = np.select(
            [
                lowered.isin(MISSING_WORDS | missing),
                lowered.isin(_GAP_WORDS),
                self.as_dates.is_possible,
                is_number,
            ],
            [Kind.MISSING, Kind.GAP, Kind.DATE, Kind.NUMBER],
            Kind.TEXT,
        )
        self.values: NDArray[np.float64] = np.full(len(texts), np.nan)
        """Each distinct text as a number, or as days since 1970. NaN if it has no one reading."""

    def settle(self, decimal: int | None, date_order: int | None) -> None:
        """Fix the values, given which reading holds where the column itself leaves it open."""
        as_numbers = self.as_numbers.settled(decimal)
        values = np.where(self._kinds == Kind.DATE, self.as_dates.settled(date_order), as_numbers)
        missing = numbers.readings(pd.Series(sorted(self._missing), dtype="string")).settled(0)
        self._kinds[np.isin(as_numbers, missing)] = Kind.MISSING
        self.values = np.where(self._kinds >= Kind.NUMBER, values, np.nan)

    def kinds(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._kinds[self.codes[rows]]

    def numbers(self, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        return self.values[self.codes[rows]]

    def text(self, row: int) -> str:
        return str(self.texts.iloc[self.codes[row]])

    def names(self, rows: NDArray[np.int64]) -> NDArray[np.object_]:
        """Return the cells as names, where 1.0 is 1 and a missing value is ""."""
        return self._names[self.codes[rows]]

    def keys(self, rows: NDArray[np.int64]) -> NDArray[np.object_]:
        return self._keys[self.codes[rows]]

    @cached_property
    def _names(self) -> NDArray[np.object_]:
        cells = zip(self.texts, self._kinds, self.values, strict=True)
        return np.array([_name(*cell) for cell in cells], dtype=object)

    @cached_property
    def _keys(self) -> NDArray[np.object_]:
        return np.array([name.casefold() for name in self._names], dtype=object)


def _name(text: str, kind: int, value: float) -> str:
    if kind == Kind.MISSING:
        return ""
    if kind == Kind.NUMBER and abs(value) < 1e15:  # a longer code would lose digits
        return f"{value:z.15g}"
    if kind == Kind.DATE and value.is_integer():
        return str(np.datetime64(int(value), "D"))
    return unicodedata.normalize("NFC", text)
