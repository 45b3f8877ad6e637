"""Signs that a table has several rows for one person, where `id-column` is not set."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pandas.util import hash_array

from lipfed_flwr.core.errors import listing
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.data.names import key_of
from lipfed_flwr.data.tables.site import Site

_PERSON = re.compile(
    r"(?i:^(pat|patient|subj|subject|participant|person|user|device|lesion)[\W_]?"
    r"(id|no|nr|nbr|num|number|key|code)?$|(^|[\W_])(id|[pe]id|usubjid|mrn|uuid)($|[\W_]))"
    r"|[a-z]I[dD]$"
)
_MIN_REPEATS, _MIN_SHARE, _TIMES_CHANCE = 5, 0.05, 10
_MAX_COLUMNS = 40


def check_repeats(sites: Sequence[Site]) -> Iterator[Problem]:
    if names := {name: None for site in sites for name in _repeating_ids(site)}:
        yield Problem("repeated-ids", facts={"columns": listing(names)})
    elif repeats := {site.name: n for site in sites if (n := _repeated_rows(site))}:
        rows = f"{sum(repeats.values()):,}"
        yield Problem("repeated-rows", facts={"rows": rows, "sites": listing(repeats)})


def _repeating_ids(site: Site) -> list[str]:
    """A column with few values, such as ward_id, holds categories and not people."""
    found = []
    for column in site.sheet.columns.values():
        if _PERSON.search(column.name) and key_of(column.name) != key_of(site.roles.label):
            ids = column.names(site.rows)
            repeats = len(ids := ids[ids != ""]) - len(set(ids))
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
    columns = list(islice((cells for cells in codes if _repeats(cells) >= least), _MAX_COLUMNS))
    if len(columns) < 2:
        return 0
    seen = _repeats_without_each(columns)
    if max(seen) < least:
        return 0
    by_chance = _repeats_without_each([*map(np.random.default_rng(0).permutation, columns)])
    pairs = zip(seen, by_chance, strict=True)
    return next((n for n, chance in pairs if n >= least and n > _TIMES_CHANCE * chance), 0)


def _repeats_without_each(columns: list[NDArray[Any]]) -> list[int]:
    """Count the repeated rows with all the columns, and then without each one in turn."""
    # Each cell is hashed with its column, so that a row's sum stands for the row.
    cells = np.array(columns, np.int64) * _MAX_COLUMNS + np.arange(len(columns))[:, None]
    hashes = hash_array(cells.ravel()).reshape(cells.shape)
    whole = hashes.sum(axis=0)
    return [_repeats(whole - skipped) for skipped in (0, *hashes)]


def _repeats(values: NDArray[Any]) -> int:
    ordered = np.sort(values)
    return int(np.count_nonzero(ordered[1:] == ordered[:-1]))
