"""How people write numbers and dates. A text has a value in each of two styles, or NaN where it has none.

The styles are the decimal point and comma, and the day or the month first. Dates are days since 1970.
"""

import re
import warnings
from datetime import UTC, datetime
from math import nan
from typing import Any

import numpy as np
import pyarrow as pa
from dateutil import parser
from pyarrow import compute

from lipfed_flwr.core.types import Floats, Marks
from lipfed_flwr.data.names import Names

Texts = Any
"""An Arrow array of strings. pandas makes the same calls, but adds a millisecond to each."""
FEW = 200
"""Python goes through so many texts in the time that Arrow takes to compile a pattern."""

BOUND = "^(?:[<>]=?|[\u2264\u2265]) ?"
_SIMPLE = re.compile(r"-?(?:\d+|(?:0|\d{4,})[.,]\d+|\d+[.,](?:\d\d?|\d{4,}))(?:e[+-]?\d\d?)?", re.A)
_LETTER = "A-Za-z\u00b5\u03bc"
_UNIT = r"(?: ?°| ?/[L]| [L]| ?[L][L/²³])(?:[L/²³][L\d/²³^.]*)?".replace("L", _LETTER)
"""A single letter straight after a number, as in 3A, is a code."""
_WITH_UNIT = rf"^(\W?\d[\d., ]*?)({_UNIT})$"
_CURRENCY = r" ?(?:[$€£¥₹]|USD|EUR|GBP|CHF) ?"
_IN_A_YEAR = {"Y": 1, "M": 12, "W": 365.25 / 7, "D": 365.25}

_TIME = r"(?:,?[ T:]\d\d?:\d\d.*)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY, _YEAR = r"\d\d?(?:st|nd|rd|th|\.)?", r"(?:\d{4}|\d\d)"
_NAMED = rf"(?:[a-z]{{3,9}},? )?(?:{_DAY}[ /-]?{_MONTH}|{_MONTH}[ /-]{_DAY}),?[ /-]?{_YEAR}{_TIME}"
_YEAR_FIRST = rf"\d{{4}}(?:[/.-]\d\d?[/.-]\d\d?{_TIME}|-(?:0[1-9]|1[0-2]))"
_YEAR_LAST = rf"(\d\d?)([/.-]) ?(\d\d?)[/.-] ?({_YEAR})({_TIME})"
_COMPACT = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
_DATE = f"(?i:{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED}|{_COMPACT})"
_EPOCH = datetime(1970, 1, 1)
YEAR_2000 = (datetime(2000, 1, 1) - _EPOCH).days


def holding(texts: Texts, pattern: str) -> Marks:
    if len(texts) <= FEW:
        return np.fromiter(map(re.compile(pattern).search, texts.to_pylist()), bool)
    return np.asarray(compute.match_substring_regex(texts, _for_any_script(texts, pattern)))


def fitting(texts: Texts, pattern: str) -> Marks:
    return holding(texts, f"^(?:{pattern})$")


def replaced(texts: Texts, pattern: str, by: str = "") -> Texts:
    if len(texts) <= FEW and not holding(texts, pattern).any():
        return texts
    return compute.replace_substring_regex(texts, _for_any_script(texts, pattern), by)


def _for_any_script(texts: Texts, pattern: str) -> str:
    """Arrow's digits and letters are ASCII alone. The wider classes are slow to compile."""
    if "\\" in pattern and compute.string_is_ascii(texts).false_count:
        for ascii_only, wide in ((r"\d", r"\p{Nd}"), (r"\D", r"\P{Nd}"), (r"\W", r"[^\pL\pN_]")):
            pattern = pattern.replace(ascii_only, wide)
    return pattern


def simple_readings(texts: Texts) -> Floats:
    """Read the texts that can only be one number and need no cleaning, as most are."""
    if len(texts) <= FEW:
        cells = (text.replace(",", ".") for text in texts.to_pylist())
        values = np.array([float(cell) if _SIMPLE.fullmatch(cell) else nan for cell in cells])
    else:
        fits = compute.match_substring_regex(texts, f"^(?:{_SIMPLE.pattern})$")
        values = np.full(len(texts), nan)
        digits = compute.replace_substring(texts.filter(fits), ",", ".")
        values[np.asarray(fits)] = digits.cast("float64")
    values[(values >= 19_000_101) & (values <= 20_991_231)] = nan  # they may be dates
    return values


def number_readings(texts: Texts) -> Floats:
    """A number may have separators, a currency, a % or a minus as in (5)."""
    values = np.full((2, len(texts)), nan)
    texts = replaced(replaced(texts, "\u2212", "-"), _CURRENCY)
    texts = replaced(texts, r"^(?:\((.+)\)|([\d.,]+)-)$", r"-\1\2")
    is_percentage = holding(texts, "%$")
    texts = compute.utf8_trim_whitespace(replaced(texts, "%$"))
    for own, (decimal, thousands) in zip(values, [(".", ","), (",", ".")], strict=True):
        separator = f"[{thousands} '\u2019]"
        grouped = rf"[1-9]\d{{0,2}}(?:{separator}\d{{3}})+"
        lakhs = rf"[1-9]\d?(?:[{thousands}]\d\d)+[{thousands}]\d{{3}}"
        plain = rf"(?:\d+(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?"
        fits = fitting(texts, rf"[+-]?(?:{plain}|(?:{grouped}|{lakhs})(?:[{decimal}]\d*)?)")
        digits = replaced(replaced(texts.filter(fits), separator), ",", ".")
        own[fits] = [*map(float, digits.to_pylist())]
    values[~(np.abs(values) < 1e100)] = nan
    return np.where(is_percentage, values / 100, values)


def measurements(texts: Texts, each_alone: bool) -> tuple[Floats, Names]:
    """Return a column's numbers, without any bound or unit, and the units."""
    units = np.array([""], object).repeat(len(texts))
    if not holding(texts, r"\d").any():  # which spares most columns all the work
        return np.full((2, len(texts)), nan), units
    values = number_readings(texts := replaced(texts, BOUND))
    is_age = _are_ages(texts, each_alone)
    values[:, is_age] = [int(a[:-1]) / _IN_A_YEAR[a[-1]] for a in texts.filter(is_age).to_pylist()]
    rest = np.flatnonzero(np.isnan(values).all(axis=0))
    if len(rest := rest[holding(texts.take(rest), _WITH_UNIT)]):
        parts = [re.findall(_WITH_UNIT, text)[0] for text in texts.take(rest).to_pylist()]
        values[:, rest] = number_readings(pa.array([number for number, _ in parts]))
        units[rest] = [unit.strip() for _, unit in parts]
    return values, units


def _are_ages(texts: Texts, each_alone: bool) -> Marks:
    """Mark DICOM's ages, such as 041Y and 006M, but not rooms such as 101W, or 041Y beside 041X."""
    is_age = fitting(texts, "[0-9]{3}[DWM]|[0-9]{1,3}Y")
    if each_alone or not is_age.any():
        return is_age
    has_other_codes = (fitting(texts, "[0-9]+[A-Z]") & ~is_age).any()
    return is_age & ((is_age & holding(texts, "^0|Y$")).any() and not has_other_codes)


class _FixedCentury(parser.parserinfo):
    """Reads 00 to 29 as 20xx, as Excel does. The default follows today's date, so a run would not repeat."""

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        return year if year >= 100 or century_specified else year + (2000 if year < 30 else 1900)


_PARSER = parser.parser(_FixedCentury())


def date_readings(texts: Texts) -> Floats:
    values, is_date = np.full((2, len(texts)), nan), fitting(texts, _DATE)
    with warnings.catch_warnings(action="ignore", category=parser.UnknownTimezoneWarning):
        read = [*map(_both_readings, texts.filter(is_date).to_pylist())]
    values[:, is_date] = np.reshape(read, (-1, 2)).T
    return values


def _both_readings(text: str) -> tuple[float, float]:
    if not (match := re.fullmatch(_YEAR_LAST, text)):
        days = _days(re.sub(r"(?i)([a-z]{3}\d+):", r"\1 ", text))  # SAS has a colon before the time
        return days, days
    first, separator, second, digits, time = match.groups()
    year = _PARSER.info.convertyear(int(digits))
    day_first = _days(f"{year}-{second:0>2}-{first:0>2}{time}") if int(second) <= 12 else nan
    month_first = _days(f"{year}-{first:0>2}-{second:0>2}{time}") if int(first) <= 12 else nan
    # Where dates are written with dots, the day comes first.
    return day_first, nan if separator == "." and int(second) <= 12 else month_first


def _days(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        try:
            moment = _PARSER.parse(text, default=_EPOCH)
        except (ValueError, OverflowError):
            return nan
    if moment.tzinfo:
        moment = moment.astimezone(UTC).replace(tzinfo=None)
    return (moment - _EPOCH).total_seconds() / 86_400
