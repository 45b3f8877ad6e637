"""Dates with the day first (style 0) or the month first (style 1), as days since 1970."""

import re
import warnings
from datetime import UTC, datetime

import numpy as np
import pandas as pd
from dateutil import parser
from numpy.typing import NDArray

from lipfed_flwr.data.tables.reading.readings import Readings

STYLES = ("day-first", "month-first")

_TIME = r"(?:,?[ T]\d\d?:\d\d.*)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY, _YEAR = r"\d\d?(?:st|nd|rd|th|\.)?", r"(?:\d{4}|\d\d)"
_WITH_MONTH_NAME = (
    rf"(?:[a-z]{{3,9}},? )?(?:{_DAY}[ /-]?{_MONTH}|{_MONTH}[ /-]{_DAY}),?[ /-]?{_YEAR}{_TIME}"
)
_YEAR_FIRST = rf"\d{{4}}(?:[/.-]\d\d?[/.-]\d\d?{_TIME}|-(?:0[1-9]|1[0-2]))"
_YEAR_LAST = rf"(\d\d?)([/.-]) ?(\d\d?)[/.-] ?({_YEAR})({_TIME})"
_COMPACT = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
_EPOCH = datetime(1970, 1, 1)


class _FixedCentury(parser.parserinfo):
    """Reads 00 to 29 as 20xx, as Excel does. The default follows today's date, so a run would not repeat."""

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        return year if year >= 100 or century_specified else year + (2000 if year < 30 else 1900)


_PARSER = parser.parser(_FixedCentury())


def readings(texts: "pd.Series[str]", is_number: NDArray[np.bool_], each_alone: bool) -> Readings:
    pattern = f"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_WITH_MONTH_NAME})"
    lengths = texts.str.len().to_numpy(int)
    is_candidate = _matching(texts, pattern, among=~is_number & (lengths >= len("1/1/24")))
    # 20240131 is a date only in a column where every number could be one.
    is_compact = _matching(texts, _COMPACT, among=is_number & (lengths == len("20240131")))
    if each_alone or is_compact[is_number].all():
        is_candidate |= is_compact
    values = np.full((2, len(texts)), np.nan)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", parser.UnknownTimezoneWarning)
        for index, text in zip(np.flatnonzero(is_candidate), texts[is_candidate], strict=True):
            values[:, index] = _both_readings(text)
    return Readings(values)


def _matching(texts: "pd.Series[str]", pattern: str, among: NDArray[np.bool_]) -> NDArray[np.bool_]:
    matches = among.copy()
    if among.any():  # pandas parses the pattern anew on each call, which is slow
        matches[among] = texts[among].str.fullmatch(pattern, case=False).to_numpy(bool)
    return matches


def spans_two_centuries(texts: "pd.Series[str]", dates: Readings) -> bool:
    """Tell whether dates with two-digit years fall on both sides of 2000, where a guess can be wrong."""
    is_short = dates.is_possible & ~texts.str.contains(r"\d{4}").to_numpy(bool)
    is_recent = np.fmax(*dates.values)[is_short] >= _days("2000-01-01")
    return bool(is_recent.any() and not is_recent.all())


def _both_readings(text: str) -> tuple[float, float]:
    if not (match := re.fullmatch(_YEAR_LAST, text)):
        days = _days(text)
        return days, days
    first, separator, second, digits, time = match.groups()
    year = _PARSER.info.convertyear(int(digits))
    day_first = _days(f"{year}-{second:0>2}-{first:0>2}{time}") if int(second) <= 12 else np.nan
    month_first = _days(f"{year}-{first:0>2}-{second:0>2}{time}") if int(first) <= 12 else np.nan
    # Where dates are written with dots, the day comes first.
    return day_first, np.nan if separator == "." and int(second) <= 12 else month_first


def _days(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        try:
            moment = _PARSER.parse(text, default=_EPOCH)
        except (ValueError, OverflowError):
            return np.nan
    if moment.tzinfo:
        moment = moment.astimezone(UTC).replace(tzinfo=None)
    return (moment - _EPOCH).total_seconds() / 86_400
