"""Numbers with a decimal point (style 0) or a decimal comma (style 1)."""

import re

import numpy as np
from pyarrow import compute

from lipfed_flwr.core.types import Floats, Marks
from lipfed_flwr.data.names import Names
from lipfed_flwr.data.tables.reading.texts import FEW, Texts, as_texts, fitting, holding, replaced

STYLES = ("point", "comma")
SIMPLE = r"-?(?:\d+|0\.\d+|\d+\.(?:\d\d?|\d{4,}))(?:e[+-]?\d\d?)?".replace(r"\d", "[0-9]")
"""Most numbers. They have one reading and need no cleaning, so they take a quicker path."""
_SIMPLE = re.compile(SIMPLE)
BOUND = "^(?:[<>]=?|[\u2264\u2265]) ?"
_L = "A-Za-z\u00b5\u03bc"
_UNIT = rf"(?: ?°| ?/[{_L}]| [{_L}]| ?[{_L}][{_L}/²³])(?:[{_L}/²³][{_L}\d/²³^.]*)?$"
"""A single letter straight after a number, as in 3A, is a code."""
_NUMBER_AND_UNIT = re.compile(f"^(.*?)({_UNIT})")
_IN_A_YEAR = {"Y": 1, "M": 12, "W": 365.25 / 7, "D": 365.25}
_CURRENCY = r" ?(?:[$€£¥₹]|USD|EUR|GBP|CHF) ?"


def _pattern(decimal: str, thousands: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands} '\u2019]\d{{3}})+".replace(r"\u2019", "\u2019")
    lakhs = rf"[1-9]\d?(?:[{thousands}]\d\d)+[{thousands}]\d{{3}}"
    plain = rf"(?:\d+(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?"
    return rf"[+-]?(?:{plain}|(?:{grouped}|{lakhs})(?:[{decimal}]\d*)?)"


def readings(texts: Texts) -> Floats:
    """Return each text's value in each style. It may have a currency, a % or a minus as in (5)."""
    values = np.full((2, len(texts)), np.nan)
    texts = replaced(replaced(texts, "\u2212", "-"), _CURRENCY)
    texts = replaced(texts, r"^(?:\((.+)\)|([\d.,]+)-)$", r"-\1\2")
    is_percentage = holding(texts, "%$")
    texts = compute.utf8_trim_whitespace(replaced(texts, "%$"))
    for style, (decimal, thousands) in enumerate([(".", ","), (",", ".")]):
        fits = fitting(texts, _pattern(decimal, thousands))
        digits = replaced(texts.filter(fits), f"[{thousands} '\u2019]")
        values[style, fits] = [*map(float, replaced(digits, ",", ".").to_pylist())]
    values[~(np.abs(values) < 1e100)] = np.nan
    values[:, is_percentage] /= 100
    return values


def simple_readings(texts: Texts) -> Floats:
    """Return the `readings` of the texts that are `SIMPLE`, and NaN for the others, the odd ones."""
    if len(texts) <= FEW:
        cells = texts.to_pylist()
        read = [float(cell) if _SIMPLE.fullmatch(cell) else np.nan for cell in cells]
        values = np.array([read, read])
        values[1, ["." in cell for cell in cells]] = np.nan
        return values
    values, is_simple = np.full((2, len(texts)), np.nan), fitting(texts, SIMPLE)
    values[:, is_simple] = texts.filter(is_simple).cast("float64").to_numpy()
    values[1, holding(texts, r"\.")] = np.nan
    return values


def with_units(texts: Texts, values: Floats, each_alone: bool) -> tuple[Floats, Names]:
    """Fill the odd texts into the `simple_readings`, without any bound or unit. Add the units."""
    is_odd, units = np.isnan(values[0]), np.full(len(texts), "", dtype=object)
    if not (is_odd.any() and holding(odd := texts.filter(is_odd), r"\d").any()):
        return values, units  # which spares most columns all the work
    values[:, is_odd] = read = readings(odd := replaced(odd, BOUND))
    if (is_age := _are_ages(odd, each_alone)).any():
        ages = odd.filter(is_age).to_pylist()
        values[:, np.flatnonzero(is_odd)[is_age]] = [int(a[:-1]) / _IN_A_YEAR[a[-1]] for a in ages]
    if (is_rest := np.isnan(read).all(axis=0)).any():
        is_rest &= holding(odd, rf"^\W?\d[\d., ]*{_UNIT}")
        parts = [_NUMBER_AND_UNIT.findall(text)[0] for text in odd.filter(is_rest).to_pylist()]
        rest = np.flatnonzero(is_odd)[is_rest]
        values[:, rest] = readings(as_texts([number for number, _ in parts]))
        units[rest] = [unit.strip() for _, unit in parts]
    return values, units


def _are_ages(texts: Texts, each_alone: bool) -> Marks:
    """Mark DICOM's ages, such as 041Y and 006M, but not rooms such as 101W, or 041Y beside 041X."""
    is_age = fitting(texts, "[0-9]{3}[DWM]|[0-9]{1,3}Y")
    if each_alone or not is_age.any():
        return is_age
    has_other_codes = (fitting(texts, "[0-9]+[A-Z]") & ~is_age).any()
    return is_age & ((is_age & holding(texts, "^0|Y$")).any() and not has_other_codes)
