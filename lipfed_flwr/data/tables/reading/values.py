"""What the cells of a column mean: missing, a name, a number or a date."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from lipfed_flwr.core.schema import as_name
from lipfed_flwr.core.types import Floats, Indices, Marks
from lipfed_flwr.data.names import GAP_WORDS, INVISIBLE, MISSING_WORDS, Names, key_of
from lipfed_flwr.data.survey import Kind
from lipfed_flwr.data.tables.reading import notation
from lipfed_flwr.data.tables.reading.notation import holding, replaced

_SPACES = "[\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]+"
_FORCED_TEXT = r"""^(?:="(.*)"|'([-+=@\d].*))$"""  # how exports make a spreadsheet keep text
_NUMERAL = re.compile(r"\W?\d")


class Column:
    """One column of one file. Each of its distinct `texts` is read once, and `codes` index them.

    Cells help to read each other: 1,5 shows what 1,234 means. If none does, the file's `style`
    decides. With `each_alone` they do not: under privacy no record may change how another is read.
    """

    def __init__(
        self,
        name: str,
        cells: Any,
        missing: set[str],
        each_alone: bool,
        style: Callable[[Kind], int | None],
    ) -> None:
        self.name, self._missing, self._each_alone, self._style = name, missing, each_alone, style
        self._typed = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
        if len(cells) > 10**5 and len(cells[:5000].unique()) == 5000:  # merging would save nothing
            self.codes = np.arange(len(cells), dtype=np.int32)
        else:
            merged = self._typed.dictionary_encode()
            self.codes, self._typed = merged.indices.to_numpy(), merged.dictionary
        self._simple = notation.simple_readings(self._typed)
        self._is_odd: Marks = np.isnan(self._simple)
        """Marks the texts that are no simple number. Only these need the work below."""
        self._missing_numerals = [*filter(_NUMERAL.match, missing)]
        if self._missing_numerals:
            self._is_odd |= np.asarray(compute.is_in(self._typed, pa.array(self._missing_numerals)))
        self.is_plain = not (self._is_odd.any() or self._missing_numerals)
        self._read: dict[tuple[Kind, str | None], tuple[Floats, Marks]] = {}

    @cached_property
    def _odd(self) -> Any:
        odd = replaced(replaced(self._typed.filter(self._is_odd), INVISIBLE), _SPACES, " ")
        return replaced(compute.utf8_trim_whitespace(odd), _FORCED_TEXT, r"\1\2")

    @cached_property
    def texts(self) -> Names:
        texts: Names = self._typed.to_numpy(zero_copy_only=False)
        if not self.is_plain:
            texts[self._is_odd] = self._odd.to_numpy(zero_copy_only=False)
        return texts

    def cells(self, rows: Indices) -> Names:
        return self.texts[self.codes[rows]]

    def _has(self, mark: str) -> Marks:
        return np.asarray(compute.match_substring(self._typed, mark))

    def _among(self, words: set[str]) -> Marks:
        marks = self._is_odd.copy()
        if not self.is_plain:
            marks[self._is_odd] = compute.is_in(compute.utf8_lower(self._odd), pa.array(words))
        return marks

    def matches(self, pattern: str) -> Marks:
        """Mark the texts that hold a pattern, leaving out simple numbers."""
        marks = self._is_odd.copy()
        marks[self._is_odd] = holding(self._odd, pattern)
        return marks

    @cached_property
    def _numbers(self) -> tuple[Floats, Names]:
        """Each text's value in both styles, and its unit."""
        values = np.where([self._has(","), self._has(".")], np.nan, self._simple)
        units = np.array([""], object).repeat(len(self._typed))
        read = notation.measurements(self._odd, self._each_alone)
        values[:, self._is_odd], units[self._is_odd] = read
        return values, units

    @cached_property
    def _dates(self) -> Floats:
        values = np.full((2, len(self._typed)), np.nan)
        values[:, self._is_odd] = notation.date_readings(self._odd)
        return values

    @cached_property
    def _is_gap(self) -> Marks:
        return self._among(self._missing | GAP_WORDS)

    @cached_property
    def is_missing(self) -> Marks:
        is_listed = self._among(self._missing)
        if self._missing_numerals:
            codes = notation.number_readings(pa.array(self._missing_numerals))[0]
            is_listed |= np.isin(self._settled(Kind.NUMBER), codes)  # -999 is -999.0 too
        return is_listed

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
        return str(found.pop()) if len(found) == 1 and not self._each_alone else ""

    @cached_property
    def may_be_lists(self) -> bool:
        """Whether cells such as 1,2 could be several answers from a few. 2,2 and 2,05 could not."""
        if not self._has(",").any():
            return False
        texts = self.texts[self.text_kinds > Kind.GAP]
        codes = set(",".join(texts).replace(" ", "").split(","))
        if len(codes) > 20 or not all(re.fullmatch(r"[1-9]?\d", code) for code in codes):
            return False
        cells = (text.replace(" ", "").split(",") for text in texts)
        return all(len(set(cell)) == len(cell) for cell in cells)

    @cached_property
    def text_kinds(self) -> Indices:
        if self.is_plain:
            return np.full(len(self._typed), Kind.NUMBER.value)
        values, units = self._numbers
        is_number = ~np.isnan(values).all(axis=0) & (units == self.unit) & ~self.is_missing
        is_date = ~np.isnan(np.fmax(*self._dates))
        if not (self._each_alone or is_date[is_number].all()):
            is_date &= ~is_number  # 20240131 is a date only where every number could be one
        is_bound = is_number & self.matches(notation.BOUND)
        kinds = [Kind.MISSING, Kind.GAP, Kind.DATE, Kind.BOUND, Kind.NUMBER]
        marks = [self.is_missing, self._is_gap, is_date, is_bound, is_number]
        return np.select(marks, kinds, Kind.TEXT)

    @cached_property
    def is_mostly_text(self) -> bool:
        kinds = self.text_kinds
        return not self.is_plain and (kinds == Kind.TEXT).sum() > (kinds > Kind.GAP).sum() / 2

    def readings(self, kind: Kind) -> tuple[Floats, Marks]:
        """Return each text's value in both styles, and which texts have two different ones."""
        values = self._dates if kind == Kind.DATE else self._numbers[0]
        return values, abs(values[0] - values[1]) > 0

    def styles_seen(self, kind: Kind) -> set[int]:
        """Return the styles that texts fit alone. One or two among many open ones may be slips."""
        values, is_open = self.readings(kind)
        has_exponent = np.asarray(compute.match_substring_regex(self._typed, r"\d[eE][\d+-]"))
        fits = ~np.isnan(values) & ~has_exponent
        enough = np.inf if self._each_alone else np.clip(is_open.sum() / 4, 1, 3)
        return {style for style in (0, 1) if (fits[style] & ~fits[1 - style]).sum() >= enough}

    def _settled(self, kind: Kind) -> Floats:
        """Return one value a text. It is NaN for two readings that nothing decides between."""
        values, is_open = self.readings(kind)
        seen = list(self.styles_seen(kind) or [self._style(kind)]) if is_open.any() else []
        chosen = values[0] if seen == [0] else values[1] if seen == [1] else np.nan
        return np.where(is_open, chosen, np.fmax(*values))

    def values(self, kind: Kind, unit: str | None = None) -> tuple[Floats, Marks]:
        """Return the texts as numbers or days since 1970, and which cannot be read so."""
        if self.is_plain and kind == Kind.NUMBER:
            return self._simple, self._is_odd
        if (kind, unit) not in self._read:
            values, is_gap = self._settled(kind), self.is_missing | self._is_gap
            if kind == Kind.NUMBER and self.matches(r"\d").any():
                units = self._numbers[1]
                values[(units != "") & (units != (unit or self.unit))] = np.nan
                for strict, towards in (("^<[^=]", -np.inf), ("^>[^=]", np.inf)):  # <8 is under 8
                    np.nextafter(values, towards, out=values, where=self.matches(strict))
            self._read[kind, unit] = np.where(is_gap, np.nan, values), np.isnan(values) & ~is_gap
        return self._read[kind, unit]

    @cached_property
    def text_names(self) -> Names:
        return np.where(self.is_missing, "", np.array([*map(as_name, self.texts)], object))

    def names(self, rows: Indices) -> Names:
        """Return the cells as typed, but 1.0 as 1 and a missing value as ""."""
        return self.text_names[self.codes[rows]]

    @cached_property
    def contents(self) -> Names:
        """The texts in a form that no setting and no other cell has a say in.

        Private splits follow from it, so a change would score stored runs on their training rows.
        """
        values = np.fmax(*notation.number_readings(pa.array(self.texts, pa.large_string())))
        cells = zip(map(key_of, self.texts), values, strict=True)
        plain = ["" if t in MISSING_WORDS else t if np.isnan(n) else f"{n:z.15g}" for t, n in cells]
        return np.array(plain, dtype=object)
