"""Numbers with a decimal point (style 0) or a decimal comma (style 1)."""

import numpy as np
import pandas as pd

from lipfed_flwr.data.tables.reading.readings import Readings

STYLES = ("point", "comma")
_CURRENCY = r"(?:[$€£¥₹]|USD|EUR|GBP|CHF)"


def _pattern(decimal: str, thousands: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands} '\u2019]\d{{3}})+".replace(r"\u2019", "\u2019")
    lakhs = rf"[1-9]\d?(?:[{thousands}]\d\d)+[{thousands}]\d{{3}}"
    plain = rf"(?:\d+(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?"
    return rf"[+-]?(?:{plain}|(?:{grouped}|{lakhs})(?:[{decimal}]\d*)?)"


def readings(texts: "pd.Series[str]") -> Readings:
    """Read numbers, also with thousands separators, a currency, a % or an accountant's minus."""
    texts = texts.str.replace("\u2212", "-").str.replace(rf" ?{_CURRENCY} ?", "", regex=True)
    texts = texts.str.replace(r"^(?:\((.+)\)|([\d.,]+)-)$", r"-\1\2", regex=True)
    is_percentage = texts.str.endswith("%").to_numpy(bool)
    texts = texts.str.removesuffix("%").str.strip()

    values = np.full((2, len(texts)), np.nan)
    for style, (decimal, thousands) in enumerate([(".", ","), (",", ".")]):
        fits = texts.str.fullmatch(_pattern(decimal, thousands)).to_numpy(bool)
        digits = texts[fits].str.replace(f"[{thousands} '\u2019]", "", regex=True)
        values[style, fits] = digits.str.replace(",", ".").to_numpy(object).astype(float)
    values[~(np.abs(values) < 1e100)] = np.nan
    has_exponent = texts.str.contains("[eE]").to_numpy(bool)
    return Readings(values / np.where(is_percentage, 100, 1), is_evidence=~has_exponent)
