"""How people write numbers and dates. A text has a value in each of two styles, or NaN where it has none.

The styles are the decimal point and comma, and the day or the month first. Dates are days since 1970.
"""

import re
import warnings
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache
from math import isnan, nan
from typing import Any

import numpy as np
from dateutil import parser
from pyarrow import compute

from lipfed_flwr.core.types import Floats
from lipfed_flwr.data.names import Names

FEW = 200
"""Python goes through so many texts in the time that Arrow takes to compile a pattern."""
BOUND = re.compile("^(?:[<>]=?|[\u2264\u2265]) ?")
_SIMPLE = r"-?(?:\d+|(?:0|\d{4,})[.]\d+|\d+[.](?:\d\d?|\d{4,}))(?:e[+-]?\d\d?)?"
_SIMPLE_STYLES = [re.compile(_SIMPLE.replace(".", mark), re.ASCII) for mark in ".,"]
_LETTER = "A-Za-z\u00b5\u03bc"
_UNIT = r"(?: ?°| ?/[L]| [L]| ?[L][L/²³])(?:[L/²³][L\d/²³^.]*)?".replace("L", _LETTER)
"""A single letter straight after a number, as in 3A, is a code."""
_WITH_UNIT = re.compile(rf"(\W?\d[\d., ]*?)({_UNIT})")
_CURRENCY = re.compile(r" ?(?:[$€£¥₹]|USD|EUR|GBP|CHF) ?")
_OTHER_MINUS = re.compile(r"\((.+)\)|([\d.,]+)-")
_CODE, _AGE = re.compile("[0-9]+[A-Z]"), re.compile("[0-9]{3}[DWM]|[0-9]{1,3}Y")
_IN_A_YEAR = {"Y": 1, "M": 12, "W": 365.25 / 7, "D": 365.25}

_TIME = r"(?:,?[ T:]\d\d?:\d\d.*)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY, _YEAR = r"\d\d?(?:st|nd|rd|th|\.)?", r"(?:\d{4}|\d\d)"
_NAMED = rf"(?:[a-z]{{3,9}},? )?(?:{_DAY}[ /-]?{_MONTH}|{_MONTH}[ /-]{_DAY}),?[ /-]?{_YEAR}{_TIME}"
_YEAR_FIRST = rf"\d{{4}}(?:[/.-]\d\d?[/.-]\d\d?{_TIME}|-(?:0[1-9]|1[0-2]))"
_YEAR_LAST = rf"(\d\d?)([/.-]) ?(\d\d?)[/.-] ?({_YEAR})({_TIME})"
_COMPACT = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
_DATE = re.compile(f"(?i){_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED}|{_COMPACT}")
_EPOCH = datetime(1970, 1, 1)
YEAR_2000 = (datetime(2000, 1, 1) - _EPOCH).days


def simple_readings(texts: Any) -> Floats:
    """Read those of Arrow's texts that can only be one number and need no cleaning, as most are."""
    values = np.full((2, len(texts)), nan)
    few = texts.to_pylist() if len(texts) <= FEW else None
    for own, simple in zip(values, _SIMPLE_STYLES, strict=True):
        if few is not None:
            own[:] = [float(t.replace(",", ".")) if simple.fullmatch(t) else nan for t in few]
            continue
        fits = compute.match_substring_regex(texts, f"^(?:{simple.pattern})$")
        digits = compute.replace_substring(texts.filter(fits), ",", ".")
        own[np.asarray(fits)] = digits.cast("float64")
    values[:, (values[0] >= 19_000_101) & (values[0] <= 20_991_231)] = nan  # may be dates
    return values


def _style(decimal: str, thousands: str) -> tuple[re.Pattern[str], dict[int, Any]]:
    """Return what a style's numbers look like, and what makes Python's of them."""
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands} '\u2019]\d{{3}})+"
    lakhs = rf"[1-9]\d?(?:[{thousands}]\d\d)+[{thousands}]\d{{3}}"
    plain = rf"(?:\d+(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?"
    pattern = re.compile(rf"[+-]?(?:{plain}|(?:{grouped}|{lakhs})(?:[{decimal}]\d*)?)")
    return pattern, str.maketrans(decimal, ".", f"{thousands} '\u2019")


_STYLES = _style(".", ","), _style(",", ".")


def number_readings(text: str) -> list[float]:
    """It may have a currency, a % or a minus as in (5)."""
    text = _CURRENCY.sub("", text.replace("\u2212", "-"))
    if negative := _OTHER_MINUS.fullmatch(text):
        text = f"-{negative[1] or negative[2]}"
    scale, text = 100 if text.endswith("%") else 1, text.removesuffix("%").strip()
    values = [float(text.translate(to)) if style.fullmatch(text) else nan for style, to in _STYLES]
    return [value / scale if abs(value) < 1e100 else nan for value in values]


@lru_cache(maxsize=2**16)
def _measurement(text: str) -> tuple[float, float, str]:
    (point, comma), unit = number_readings(text), ""
    if isnan(point) and isnan(comma) and (parts := _WITH_UNIT.fullmatch(text)):
        (point, comma), unit = number_readings(parts[1]), parts[2].strip()
    return point, comma, unit


def measurements(texts: Sequence[str], each_alone: bool) -> tuple[Floats, Names]:
    """Return a column's numbers, without any bound or unit, and the units.

    DICOM's ages, such as 041Y and 006M, are years. Rooms such as 101W are not, nor is 041Y beside 041X.
    """
    texts = [BOUND.sub("", text) for text in texts]
    read = np.array([*map(_measurement, texts)], object).reshape(-1, 3).T
    codes = {at: text for at, text in enumerate(texts) if _CODE.fullmatch(text)}
    ages = {at: text for at, text in codes.items() if _AGE.fullmatch(text)}
    if each_alone or (ages == codes and any(a[0] == "0" or a[-1] == "Y" for a in ages.values())):
        for at, age in ages.items():
            read[:2, at] = int(age[:-1]) / _IN_A_YEAR[age[-1]]
    return read[:2].astype(float), read[2]


class _FixedCentury(parser.parserinfo):
    """Reads 00 to 29 as 20xx, as Excel does. The default follows today's date, so a run would not repeat."""

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        return year if year >= 100 or century_specified else year + (2000 if year < 30 else 1900)


_PARSER = parser.parser(_FixedCentury())


@lru_cache(maxsize=2**16)
def date_readings(text: str) -> tuple[float, float]:
    if not _DATE.fullmatch(text):
        return nan, nan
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
            with warnings.catch_warnings(action="ignore", category=parser.UnknownTimezoneWarning):
                moment = _PARSER.parse(text, default=_EPOCH)
        except (ValueError, OverflowError):
            return nan
    if moment.tzinfo:
        moment = moment.astimezone(UTC).replace(tzinfo=None)
    return (moment - _EPOCH).total_seconds() / 86_400
