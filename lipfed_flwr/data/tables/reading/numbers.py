"""Numbers with a decimal point (style 0) or a decimal comma (style 1)."""

import numpy as np
import pandas as pd

from lipfed_flwr.core.types import Floats, Marks
from lipfed_flwr.data.names import Names

STYLES = ("point", "comma")
SIMPLE = r"-?(?:\d+|0\.\d+|\d+\.(?:\d\d?|\d{4,}))(?:e[+-]?\d\d?)?"
"""Most numbers. They have one reading and need no cleaning, so they take a quicker path."""
BOUND = "^(?:[<>]=?|[\u2264\u2265]) ?"
_L = "A-Za-z\u00b5\u03bc"
_UNIT = rf"(?: ?°| ?/[{_L}]| [{_L}]| ?[{_L}][{_L}/²³])(?:[{_L}/²³][{_L}\d/²³^.]*)?$"
"""A single letter straight after a number, as in 3A, is a code."""
_CURRENCY = r" ?(?:[$€£¥₹]|USD|EUR|GBP|CHF) ?"


def _pattern(decimal: str, thousands: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands} '\u2019]\d{{3}})+".replace(r"\u2019", "\u2019")
    lakhs = rf"[1-9]\d?(?:[{thousands}]\d\d)+[{thousands}]\d{{3}}"
    plain = rf"(?:\d+(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?"
    return rf"[+-]?(?:{plain}|(?:{grouped}|{lakhs})(?:[{decimal}]\d*)?)"


def readings(texts: "pd.Series[str]") -> Floats:
    """Return each text's value in each style. It may have a currency, a % or a minus as in (5)."""
    values = np.full((2, len(texts)), np.nan)
    texts = texts.str.replace("\u2212", "-").str.replace(_CURRENCY, "", regex=True)
    texts = texts.str.replace(r"^(?:\((.+)\)|([\d.,]+)-)$", r"-\1\2", regex=True)
    is_percentage = texts.str.endswith("%").to_numpy(bool)
    texts = texts.str.removesuffix("%").str.strip()
    for style, (decimal, thousands) in enumerate([(".", ","), (",", ".")]):
        fits = texts.str.fullmatch(_pattern(decimal, thousands)).to_numpy(bool)
        digits = texts[fits].str.replace(f"[{thousands} '\u2019]", "", regex=True)
        values[style, fits] = digits.str.replace(",", ".").to_numpy(object).astype(float)
    values[~(np.abs(values) < 1e100)] = np.nan
    values[:, is_percentage] /= 100
    return values


def with_units(texts: "pd.Series[str]", is_odd: Marks) -> tuple[Floats, Names]:
    """Return the `readings` without any bound or unit, and the units. Odd is not `SIMPLE`."""
    values, units = np.full((2, len(texts)), np.nan), np.full(len(texts), "", dtype=object)
    values[:, ~is_odd] = texts[~is_odd].astype("float64[pyarrow]").to_numpy(float)
    values[1, texts.str.contains(".", regex=False)] = np.nan
    if not (is_odd & texts.str.contains(r"\d")).any():  # spares most columns all the work
        return values, units
    odd = texts[is_odd].str.replace(BOUND, "", regex=True)
    values[:, is_odd] = readings(odd)
    rest = odd[np.isnan(values[:, is_odd]).all(axis=0) & odd.str.match(rf"\W?\d[\d., ]*{_UNIT}")]
    parts = rest.str.extract(f"^(.*?)({_UNIT})")
    values[:, rest.index], units[rest.index] = readings(parts[0]), parts[1].str.strip()
    return values, units
