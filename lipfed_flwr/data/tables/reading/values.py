"""What the cells of a column mean: missing, a number, a date or a name."""

import re
import unicodedata
from collections.abc import Set
from dataclasses import replace
from enum import IntEnum
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lipfed_flwr.data.names import INVISIBLE, SPACES, key_of
from lipfed_flwr.data.tables.reading import dates, numbers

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
    """One column of one file. Each distinct text is interpreted once, and `codes` index them.

    Cells help to read each other: 1,5 shows what 1,234 means. With `each_alone` they do not, since
    under privacy no record may change how another is read.
    """

    def __init__(
        self, name: str, cells: "pd.Series[str]", missing: Set[str], each_alone: bool
    ) -> None:
        codes, distinct = cells.fillna("").factorize()
        self.name, self.codes = name, codes.astype(np.int32)
        texts = pd.Series(distinct).str.replace(INVISIBLE, "", regex=True)
        texts = texts.str.replace(SPACES, " ", regex=True).str.strip()
        # The two ways in which exports force a spreadsheet to keep text as text.
        self.texts = texts.str.replace(r"""^(?:="(.*)"|'([-+=@\d].*))$""", r"\1\2", regex=True)
        self._missing = missing

        lowered = self.texts.str.lower()
        self.as_numbers = numbers.readings(self.texts)
        is_number, is_missing = (
            self.as_numbers.is_possible,
            lowered.isin(MISSING_WORDS | missing).to_numpy(),
        )
        self.as_dates = dates.readings(self.texts, is_number & ~is_missing, each_alone)
        if each_alone:
            self.as_numbers = replace(self.as_numbers, is_evidence=False)
            self.as_dates = replace(self.as_dates, is_evidence=False)
        self._kinds = np.select(
            [
                is_missing,
                lowered.isin(_GAP_WORDS),
                self.as_dates.is_possible,
                is_number,
            ],
            [Kind.MISSING, Kind.GAP, Kind.DATE, Kind.NUMBER],
            Kind.TEXT,
        )
        self.has_text = bool((self._kinds == Kind.TEXT).any())
        if not (each_alone or self.has_text) and (self._kinds >= Kind.NUMBER).any():
            self._kinds[self._kinds == Kind.GAP] = Kind.MISSING
        self.values: NDArray[np.float64] = np.full(len(texts), np.nan)
        """Each distinct text as a number, or as days since 1970. NaN if it has no one reading."""

    def settle(self, decimal: int | None, date_order: int | None) -> None:
        """Fix the values, given which reading holds where the column itself leaves it open."""
        as_numbers = self.as_numbers.settled(decimal)
        values = np.where(self._kinds == Kind.DATE, self.as_dates.settled(date_order), as_numbers)
        self._kinds[np.isin(as_numbers, _as_numbers(frozenset(self._missing)))] = Kind.MISSING
        self.values = np.where(self._kinds >= Kind.NUMBER, values, np.nan)

    def read_as_numbers(self) -> None:
        """Take 20240131 for the number that the schema says it is, and not for a date."""
        is_compact = (self._kinds == Kind.DATE) & self.as_numbers.is_possible
        self._kinds[is_compact] = Kind.NUMBER
        self.values[is_compact] = self.as_numbers.values[0, is_compact]

    def kinds(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._kinds[self.codes[rows]]

    def numbers(self, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        return self.values[self.codes[rows]]

    def unreadable(self, rows: NDArray[np.int64], kind: Kind) -> NDArray[np.bool_]:
        """Mark the cells that are neither missing nor plainly of this kind."""
        kinds = self.kinds(rows)
        return np.asarray((kinds > Kind.GAP) & ((kinds != kind) | np.isnan(self.numbers(rows))))

    def text(self, row: int) -> str:
        return str(self.texts.iloc[self.codes[row]])

    def names(self, rows: NDArray[np.int64]) -> NDArray[np.object_]:
        """Return the cells as names, where 1.0 is 1 and a missing value is ""."""
        return self._names[self.codes[rows]]

    def keys(self, rows: NDArray[np.int64]) -> NDArray[np.object_]:
        return self._keys[self.codes[rows]]

    def contents(self, rows: NDArray[np.int64]) -> NDArray[np.object_]:
        """Return the cells in a form that no setting and no other cell has a say in."""
        cells = zip(map(key_of, self.texts), np.fmax(*self.as_numbers.values), strict=True)
        plain = ["" if t in MISSING_WORDS else t if np.isnan(n) else f"{n:z.15g}" for t, n in cells]
        return np.array(plain, dtype=object)[self.codes[rows]]

    @cached_property
    def _names(self) -> NDArray[np.object_]:
        cells = zip(self.texts, self._kinds, self.values, strict=True)
        return np.array([_name(*cell) for cell in cells], dtype=object)

    @cached_property
    def _keys(self) -> NDArray[np.object_]:
        return np.array([key_of(name) for name in self._names], dtype=object)


def as_cell_names(names: list[str], each_alone: bool) -> list[str]:
    """Spell names that a user typed in the way that `Column.names` spells the same cells."""
    column = Column("", pd.Series(names, dtype="string"), set(), each_alone)
    column.settle(decimal=0, date_order=None)
    return list(column.names(np.arange(len(names))))


@lru_cache(maxsize=64)
def _as_numbers(texts: frozenset[str]) -> NDArray[np.float64]:
    return numbers.readings(pd.Series(sorted(texts), dtype="string")).settled(0)


def _name(text: str, kind: int, value: float) -> str:
    if kind == Kind.MISSING:
        return ""
    # In a code, zeros as in 007 or 250.10 matter, and a long one would lose digits as a number.
    if (
        kind == Kind.NUMBER
        and abs(value) < 1e15
        and not re.fullmatch(r"0\d.*|\d+\.\d*[1-9]0+", text)
    ):
        return f"{value:z.15g}"
    if kind == Kind.DATE and value.is_integer():
        return str(np.datetime64(int(value), "D"))
    return unicodedata.normalize("NFC", text)
