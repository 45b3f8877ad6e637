"""Signs that a table has several rows for one person, where `id-column` is not set."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.util import hash_array

from lipfed_flwr.core.errors import listing
from lipfed_flwr.data.names import key_of
from lipfed_flwr.data.tables.site import Site

_PERSON = re.compile(
    r"(?i:^(pat|patient|subj|subject|participant|person|user|device|lesion)[\W_]?"
    r"(id|no|nr|nbr|num|number|key|code)?$|(^|[\W_])(id|[pe]id|usubjid|mrn|uuid)($|[\W_]))"
    r"|[a-z]I[dD]$"
)
_MIN_REPEATS, _MIN_SHARE, _TIMES_CHANCE = 5, 0.05, 10
_MAX_COLUMNS = 40


def warn_about_repeats(sites: Iterable[Site], warn: Callable[[str], None]) -> None:
    sites = list(sites)
    risk = "If one person has several rows, some train and others are scored, which flatters the "
    risk += "results."
    if names := {name: None for site in sites for name in _repeating_ids(site)}:
        warn(f"Values repeat in {listing(names)}, which looks like an ID. {risk} Set id-column.")
    elif repeats := {site.name: n for site in sites if (n := _repeated_rows(site))}:
        warn(
            f"{sum(repeats.values()):,} rows repeat an earlier row, or nearly so, at "
            f"{listing(repeats)}. {risk} Set id-column, or remove the repeats."
        )


def _repeating_ids(site: Site) -> list[str]:
    """A column with few values, such as ward_id, holds categories and not people."""
    found = []
    for column in site.sheet.columns.values():
        if _PERSON.search(column.name) and key_of(column.name) != key_of(site.roles.label):
            ids = column.names(site.rows)
            repeats = _repeats(ids := ids[ids != ""])
            if repeats >= _MIN_REPEATS and len(ids) - repeats >= max(10, len(ids) / 100):
                found.append(column.name)
    return found


def _repeated_rows(site: Site) -> int:
    """Count rows that equal an earlier one, if far more do than with each column shuffled alone.

    Columns that hardly repeat, such as a row number, are passed over, and so is any one other, such
    as the number of the visit.
    """
    least = max(_MIN_REPEATS, _MIN_SHARE * len(site.rows))
    codes = (column.codes[site.rows] for column in site.sheet.columns.values())
    columns = [cells for cells in codes if _repeats(cells) >= least][:_MAX_COLUMNS]
    generator = np.random.default_rng(0)
    seen, shuffled = _hashed(columns), _hashed(map(generator.permutation, columns))
    if len(seen) < 2:
        return 0
    whole, whole_shuffled = np.sum(seen, axis=0), np.sum(shuffled, axis=0)
    for skipped, skipped_shuffled in [(0, 0), *zip(seen, shuffled, strict=True)]:
        repeats = _repeats(whole - skipped)
        if repeats >= least and repeats > _TIMES_CHANCE * _repeats(
            whole_shuffled - skipped_shuffled
        ):
            return repeats
    return 0


def _hashed(columns: Iterable[NDArray[Any]]) -> list[NDArray[Any]]:
    """Hash each cell with its column, so that a row's sum stands for the row."""
    return [hash_array(c.astype(np.int64) * _MAX_COLUMNS + n) for n, c in enumerate(columns)]


def _repeats(values: NDArray[Any]) -> int:
    return len(values) - len(pd.unique(values))
