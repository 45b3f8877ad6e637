"""Telling which rows are one person's where `id-column` is not set, and which columns identify."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pandas.util import hash_array

from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.survey import Kind
from lipfed_flwr.data.tables.reading.values import Column

_SUFFIX = r" ?(id|no|nr|nbr|num|number|key|code|name|hash|identifier)"
_PERSON = re.compile(
    rf"(pat|patient|pt|subj|subject|participant|person|individual|user|device|member)({_SUFFIX})?"
    r"|(.* )?(pid|eid|usubjid|mrn|ssn|nhs n\w+|(medical )?record n(o|r|umber)|(patient|subject) ?id)"
    r"|(full ?)?name"
)
_ID = re.compile(
    rf"(.* )?(id|uuid|guid|serial ?no)|id .*|index|row|(record|row|case|study|visit|encounter){_SUFFIX}"
)
_CONTACT = re.compile(
    r"(.* )?((sur|first|last|given|family|fore)?name|address|e ?mail|(tele)?phone)( n\w+)?"
)
_MIN_REPEATS, _MIN_SHARE = 5, 0.05
_MIN_PEOPLE, _MOST_ROWS_EACH, _MAX_COLUMNS, _MIN_TO_JUDGE = 10, 50, 40, 20


def person_columns(columns: Sequence[Column], label: Column, rows: Indices) -> list[Column]:
    """Return a column that names each row's person, or those in which a person's rows are equal.

    The surest sign decides: a name such as mrn, then text that fixes other columns, then rows that
    repeat, and last a number that fixes other columns.
    """
    repeating = [(column, ids) for column in columns if (ids := _Ids(column, rows)).repeats]
    repeating.sort(key=lambda pair: -pair[1].people)  # a ward or a doctor would be too coarse
    for column, ids in repeating:
        if _PERSON.fullmatch(_words(column.name)) and ids.people >= _MIN_PEOPLE / 2:
            return [column]
    likely = [(column, ids) for column, ids in repeating if ids.may_be_people]
    others = [*(column for column, _ in repeating[:_MAX_COLUMNS]), label]
    for column, ids in likely:
        if _ID.fullmatch(_words(column.name)):
            if ids.people >= len(rows) / 20 or ids.fix(others, label, 0.95):
                return [column]
        elif column.is_mostly_text and ids.fix(others, label, 0.95):
            return [column]
    if equal := _equal_rows([column for column, _ in repeating], label, rows):
        return equal
    # A pile of ties, as of scores at 0 and 1, fixes the label too.
    spread = ((column, ids) for column, ids in likely if ids.share_with_repeats >= 0.25)
    return next(([column] for column, ids in spread if ids.fix(others, label, 0.995)), [])


class _Ids:
    """A column's filled cells, taken for people."""

    def __init__(self, column: Column, rows: Indices) -> None:
        is_filled = column.text_kinds[column.codes[rows]] > Kind.GAP
        self._column, self._rows = column, rows[is_filled]
        sizes = np.bincount(column.codes[self._rows], minlength=1)
        self.people = int(np.count_nonzero(sizes))
        self.repeats = len(self._rows) - self.people
        are_enough = self.people >= _MIN_PEOPLE and self.repeats >= _MIN_REPEATS
        self.share_with_repeats = np.count_nonzero(sizes > 1) / max(self.people, 1)
        self.may_be_people = are_enough and sizes.max() <= _MOST_ROWS_EACH

    def fix(self, others: Sequence[Column], label: Column, share: float) -> bool:
        """Tell whether the label, or two other columns, stay the same within a person."""
        pairs = _pairs(self._column.codes[self._rows], self._rows)
        fixed = [c for c in others if c is not self._column and _stays(c, pairs, self._rows, share)]
        return any(c is label for c in fixed) or sum(map(self._is_a_trait, fixed)) >= 2

    def _is_a_trait(self, column: Column) -> bool:
        """Tell a person's age or sex from the same column in other terms, such as an age's band."""
        if len(np.unique(column.codes[self._rows])) > 0.9 * self.people:
            return False
        own, other = (c.values(Kind.NUMBER)[0][c.codes[self._rows]] for c in (self._column, column))
        return not abs(np.corrcoef(own, other)[0, 1]) > 0.5  # as it is not for text


def _pairs(keys: NDArray[Any], rows: Indices) -> tuple[Indices, Indices]:
    """Return each row that has an earlier one with its key, and that earlier one."""
    order = np.argsort(keys, kind="stable")
    is_repeat = keys[order[1:]] == keys[order[:-1]]
    return rows[order[1:][is_repeat]], rows[order[:-1][is_repeat]]


def _stays(column: Column, pairs: tuple[Indices, Indices], rows: Indices, share: float) -> bool:
    """Tell whether the pairs agree in a column, in this share of those that chance would not explain."""
    step = len(pairs[0]) // 200 + 1  # a few pairs rule most columns out
    some = column.codes[pairs[0][::step]] == column.codes[pairs[1][::step]]
    if np.count_nonzero(some) < 0.6 * len(some):
        return False
    agreed = np.mean(column.codes[pairs[0]] == column.codes[pairs[1]])
    chance = np.square(np.bincount(column.codes[rows]) / len(rows)).sum()
    is_clear = len(pairs[0]) * -np.log(chance) > 12
    return bool(is_clear and agreed - chance >= share * (1 - chance))


def _equal_rows(columns: list[Column], label: Column, rows: Indices) -> list[Column]:
    """Return the columns in which far more rows repeat than with each column shuffled alone.

    Columns that hardly repeat, such as a row number, are passed over, and so is any one other, such
    as the number of the visit. Columns that follow from each other repeat together too, but then the
    label does not.
    """
    least = max(_MIN_REPEATS, _MIN_SHARE * len(rows))
    columns = list(islice((c for c in columns if _repeats(c.codes[rows]) >= least), _MAX_COLUMNS))
    if len(columns) < 2:
        return []
    # Each cell is hashed with its column, so that a row's sum stands for the row.
    cells = np.array([c.codes[rows] for c in columns], np.int64) * _MAX_COLUMNS
    hashes = hash_array((cells + np.arange(len(columns))[:, None]).ravel()).reshape(cells.shape)
    whole, shuffled = hashes.sum(axis=0), None
    for skipped in (None, *range(len(columns))):
        keys = whole if skipped is None else whole - hashes[skipped]
        if (seen := _repeats(keys)) < least or len(rows) - seen < len(rows) / _MOST_ROWS_EACH:
            continue
        if shuffled is None:
            shuffled = np.random.default_rng(0).permuted(hashes, axis=1)
        by_chance = _repeats(shuffled.sum(axis=0) - (0 if skipped is None else shuffled[skipped]))
        times = 3 if seen > len(rows) / 3 else 10  # related columns make a few rows equal too
        if seen > times * by_chance and _stays(label, _pairs(keys, rows), rows, 0.8):
            return [column for place, column in enumerate(columns) if place != skipped]
    return []


def _repeats(values: NDArray[Any]) -> int:
    ordered = np.sort(values)
    return int(np.count_nonzero(ordered[1:] == ordered[:-1]))


@lru_cache(maxsize=4096)
def is_named_like_id(name: str) -> bool:
    return any(pattern.fullmatch(_words(name)) for pattern in (_PERSON, _ID, _CONTACT))


def is_identifier(column: Column, rows: Indices) -> bool:
    """Tell an ID, a name or free text, given one row for each person."""
    codes = column.codes[rows]
    codes = codes[column.text_kinds[codes] > Kind.GAP]
    distinct, name = np.flatnonzero(np.bincount(codes)), _words(column.name)
    if is_named_like_id(column.name) and len(distinct) >= max(3, 0.5 * len(codes)):
        return True
    if len(distinct) < _MIN_TO_JUDGE:
        return False
    if _CONTACT.fullmatch(name) and len(distinct) >= 0.1 * len(codes):
        return True
    if column.is_mostly_text:
        words = np.mean([text.count(" ") for text in column.texts[distinct[:200]]]) + 1
        return bool(len(distinct) >= (0.2 if words >= 6 else 0.9) * len(codes))
    values = column.values(Kind.NUMBER)[0][codes]
    if len(distinct) < len(codes) or not (values == np.rint(values)).all():
        return False
    # Measurements that lay so close together would have met. Long numbers of one length are issued.
    meetings = len(codes) ** 2 / (2 * np.ptp(values) + 2)
    return bool(meetings >= 10 or 10**7 <= values.min() > values.max() / 10)


@lru_cache(maxsize=4096)
def _words(name: str) -> str:
    return " ".join(re.split(r"[\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).strip().lower()
