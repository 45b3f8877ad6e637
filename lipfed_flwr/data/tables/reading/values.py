"""What the cells of a column mean: missing, a name, a number or a date."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pyarrow import compute

from lipfed_flwr.core.schema import as_name
from lipfed_flwr.core.types import Floats, Indices, Marks
from lipfed_flwr.data.names import GAP_WORDS, INVISIBLE, MISSING_WORDS, Names, key_of
from lipfed_flwr.data.survey import Kind
from lipfed_flwr.data.tables.reading import dates, numbers
from lipfed_flwr.data.tables.reading.texts import among, as_texts, holding, replaced

TEXT = pd.StringDtype("pyarrow")
_SPACES = "[\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]+"
_FORCED_TEXT = r"""^(?:="(.*)"|'([-+=@\d].*))$"""  # how exports make a spreadsheet keep text
_NUMERAL = re.compile(r"\W?\d")


@dataclass
class Column:
    """One column of one file. Each of its distinct `texts` is read once, and `codes` index them.

    Cells help to read each other: 1,5 shows what 1,234 means. If none does, the file's `style`
    decides. With `each_alone` they do not: under privacy no record may change how another is read.
    """

    name: str
    cells: Any
    missing: set[str]
    each_alone: bool
    style: Callable[[Kind], int | None]

    def __post_init__(self) -> None:
        texts, self.cells = as_texts(self.cells), None
        if len(texts) > 10**5 and len(texts[:5000].unique()) == 5000:  # merging would save nothing
            self.codes = np.arange(len(texts), dtype=np.int32)
        else:
            merged = texts.dictionary_encode()
            self.codes, texts = merged.indices.to_numpy(), merged.dictionary
        self._simple = numbers.simple_readings(texts)
        self._is_odd: Marks = np.isnan(self._simple[0])
        self._typed_codes = [*filter(_NUMERAL.match, self.missing)]  # numbers that mean missing
        self.is_plain = not (self._is_odd.any() or self._typed_codes)
        """Whether every cell is a simple number. Such a column is spared most of the work."""
        if self._is_odd.any():
            odd = replaced(replaced(texts.filter(self._is_odd), INVISIBLE), _SPACES, " ")
            odd = replaced(compute.utf8_trim_whitespace(odd), _FORCED_TEXT, r"\1\2")
            texts = compute.replace_with_mask(texts, self._is_odd, odd)
        self._texts = texts
        self._is_listed: Marks = self._is_odd
        self._is_gap = self._is_odd
        if not self.is_plain:
            self._is_listed = among(lowered := compute.utf8_lower(texts), self.missing)
            self._is_gap = self._is_listed | among(lowered, GAP_WORDS)
        self._read: dict[tuple[Kind, str | None], tuple[Floats, Marks]] = {}

    @cached_property
    def texts(self) -> "pd.Series[str]":
        return pd.Series(self._texts, dtype=TEXT)

    def matches(self, pattern: str) -> Marks:
        """Mark the texts that hold a pattern, leaving out simple numbers."""
        marks = self._is_odd.copy()
        if not self.is_plain and marks.any():
            marks[marks] = holding(self._texts.filter(marks), pattern)
        return marks

    @cached_property
    def _numbers(self) -> tuple[Floats, Names]:
        return numbers.with_units(self._texts, self._simple, self.each_alone)

    @cached_property
    def _dates(self) -> Floats:
        return dates.readings(self._texts, self._is_odd)

    @cached_property
    def _is_missing(self) -> Marks:
        if self.is_plain or not (typed := self._typed_codes):
            return self._is_listed
        codes = numbers.readings(as_texts(typed))[0]  # -999 is -999.0 too
        return self._is_listed | np.isin(self._settled(Kind.NUMBER), codes)

    @cached_property
    def has_text(self) -> bool:
        return bool((np.isnan([*self._numbers[0], *self._dates]).all(axis=0) & ~self._is_gap).any())

    @cached_property
    def unit(self) -> str:
        """The unit that follows every number in the column, if there is one."""
        if self.is_plain:
            return ""
        values, units = self._numbers
        found = set(units[~np.isnan(values).all(axis=0) & ~self._is_gap])
        return str(found.pop()) if len(found) == 1 and not self.each_alone else ""

    @cached_property
    def may_be_lists(self) -> bool:
        """Whether cells such as 1,2 could be several answers from a few. 2,2 and 2,05 could not."""
        if self.is_plain or not self.matches(",").any():
            return False
        texts = self._texts.filter(self.text_kinds > Kind.GAP).to_pylist()
        cells = [text.replace(" ", "").split(",") for text in texts]
        codes = {code for cell in cells for code in cell}
        are_few = 0 < len(codes) <= 20 and all(re.fullmatch(r"[1-9]?\d", code) for code in codes)
        return are_few and all(len(set(cell)) == len(cell) for cell in cells)

    @cached_property
    def text_kinds(self) -> Indices:
        if self.is_plain and self._simple[0].max() < dates.LEAST_COMPACT:
            return np.full(len(self._texts), Kind.NUMBER.value)
        values, units = self._numbers
        is_number = ~np.isnan(values).all(axis=0) & (units == self.unit) & ~self._is_missing
        is_date = ~np.isnan(np.fmax(*self._dates))
        if not (self.each_alone or is_date[is_number].all()):
            is_date &= ~is_number  # 20240131 is a date only where every number could be one
        is_bound = is_number & self.matches(numbers.BOUND)
        kinds = [Kind.MISSING, Kind.GAP, Kind.DATE, Kind.BOUND, Kind.NUMBER]
        marks = [self._is_missing, self._is_gap, is_date, is_bound, is_number]
        return np.select(marks, kinds, Kind.TEXT)

    def readings(self, kind: Kind) -> tuple[Floats, Marks]:
        """Return each text's value in both styles, and which texts have two different ones."""
        values = self._dates if kind == Kind.DATE else self._numbers[0]
        return values, abs(values[0] - values[1]) > 0

    def styles_seen(self, kind: Kind) -> set[int]:
        """Return the styles that texts fit alone. One or two among many open ones may be slips."""
        values, is_open = self.readings(kind)
        fits = ~np.isnan(values) & ~holding(self._texts, r"\d[eE][\d+-]")
        enough = np.inf if self.each_alone else np.clip(is_open.sum() / 4, 1, 3)
        return {style for style in (0, 1) if (fits[style] & ~fits[1 - style]).sum() >= enough}

    def _settled(self, kind: Kind) -> Floats:
        """Return one value a text. It is NaN for two readings that nothing decides between."""
        values, is_open = self.readings(kind)
        seen = (self.styles_seen(kind) or [self.style(kind)]) if is_open.any() else []
        chosen = values[0] if [*seen] == [0] else values[1] if [*seen] == [1] else np.nan
        return np.where(is_open, chosen, np.fmax(*values))

    def values(self, kind: Kind, unit: str | None = None) -> tuple[Floats, Marks]:
        """Return the texts as numbers or days since 1970, and which cannot be read so."""
        if self.is_plain and kind == Kind.NUMBER:
            return self._simple[0], self._is_odd
        if (kind, unit) in self._read:
            return self._read[kind, unit]
        values, is_gap = self._settled(kind), self._is_missing | self._is_gap
        if kind == Kind.NUMBER and self.matches(r"\d").any():
            units = self._numbers[1]
            values[(units != "") & (units != (unit or self.unit))] = np.nan
            for strict, towards in (("^<[^=]", -np.inf), ("^>[^=]", np.inf)):  # <8 is under 8
                values = np.where(self.matches(strict), np.nextafter(values, towards), values)
        self._read[kind, unit] = np.where(is_gap, np.nan, values), np.isnan(values) & ~is_gap
        return self._read[kind, unit]

    @cached_property
    def text_names(self) -> Names:
        names = np.array([*map(as_name, self._texts.to_pylist())], dtype=object)
        return np.where(self._is_missing, "", names)

    def names(self, rows: Indices) -> Names:
        """Return the cells as typed, but 1.0 as 1 and a missing value as ""."""
        return self.text_names[self.codes[rows]]

    def contents(self, rows: Indices) -> Names:
        """Return the cells in a form that no setting and no other cell has a say in.

        Private splits follow from it, so a change would score stored runs on their training rows.
        """
        values = np.fmax(*numbers.readings(self._texts))
        cells = zip(map(key_of, self._texts.to_pylist()), values, strict=True)
        plain = ["" if t in MISSING_WORDS else t if np.isnan(n) else f"{n:z.15g}" for t, n in cells]
        return np.array(plain, dtype=object)[self.codes[rows]]
