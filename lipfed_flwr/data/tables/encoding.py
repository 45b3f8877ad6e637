"""Applying a schema, alike for training, scoring and prediction, and comparing new rows with it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.schema import MAX_STANDARD_SCORE, CategoryColumn, ColumnSchema, Schema
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.checks import columns
from lipfed_flwr.data.names import key_of, positions
from lipfed_flwr.data.survey import Kind
from lipfed_flwr.data.tables.reading.sheet import Sheet

MIN_INDICATOR_STD = 0.25  # so that a rare category does not become a huge feature


@dataclass(frozen=True)
class Encoded:
    """Rows in compact form. Categories become one-hot only a batch at a time."""

    numbers: NDArray[np.float32]
    ones: NDArray[np.int32]
    """For each category column, the indicator that is 1, or `width` if none is."""
    width: int
    off: NDArray[np.float32]
    on: NDArray[np.float32]
    """Each feature's value when its indicator is 0, and 1."""

    def features(self, rows: Indices) -> NDArray[np.float32]:
        if not self.ones.shape[1]:
            return self.numbers.take(rows, axis=0)
        dense = np.empty((len(rows), self.width), np.float32)
        ones, start = self.ones[rows], self.numbers.shape[1]
        dense[:, :start], dense[:, start:] = self.numbers[rows], self.off[start:]
        row, column = np.nonzero(ones < self.width)
        dense[row, ones[row, column]] = self.on[ones[row, column]]
        return dense


@np.errstate(over="ignore")  # a score too large for float32 is clipped like any other
def encode(sheet: Sheet, rows: Indices, schema: Schema) -> Encoded:
    """Return the features: first all numbers, and then all categories, in the schema's order."""
    sheet.respell(schema.spellings)
    numbers, ones = [], []
    start = sum(c.width for c in schema.columns.values() if not isinstance(c, CategoryColumn))
    off, on = np.zeros(schema.width, np.float32), np.ones(schema.width, np.float32)
    for name, rule in schema.columns.items():
        if not rule.width:
            continue
        cells = cells_of(sheet, rows, name, rule)
        if isinstance(rule, CategoryColumn):
            places = positions(cells, rule.values)
            ones.append(np.where(places < 0, schema.width, start + places).astype(np.int32))
            if rule.shares:
                shares, span = np.array(rule.shares), slice(start, start + rule.width)
                spread = np.maximum(np.sqrt(shares * (1 - shares)), MIN_INDICATOR_STD)
                off[span], on[span] = -shares / spread, (1 - shares) / spread
            start += rule.width
        else:
            scores = (cells - rule.mean) / rule.std
            numbers.append(scores.astype(np.float32))
            if rule.missing:
                numbers.append(np.isnan(scores))
    block = np.array(numbers, np.float32).reshape(len(numbers), len(rows)).T.copy()
    block[np.isnan(block)] = 0
    limit = MAX_STANDARD_SCORE if schema.clips else np.finfo(np.float32).max
    return Encoded(
        block.clip(-limit, limit, out=block),
        np.array(ones, np.int32).reshape(len(ones), len(rows)).T.copy(),
        schema.width,
        off,
        on,
    )


def cells_of(sheet: Sheet, rows: Indices, name: str, rule: ColumnSchema) -> NDArray[Any]:
    column = sheet.column(name, "a feature")
    if isinstance(rule, CategoryColumn):
        return column.names(rows)
    return sheet.numbers(column, rows, Kind[rule.type.upper()], rule.unit)


def check_new_rows(sheet: Sheet, sites: Mapping[str, Indices], task: Task) -> Iterator[Problem]:
    """Compare each site's rows with the schema. Sites of a few rows are taken together, as "".

    Cells that the model cannot use are counted among the sheet's `problems`.
    """
    assert task.table is not None
    sheet.respell(task.table.spellings)
    rows, parts = np.concatenate([*sites.values()]), defaultdict(list)
    starts = np.cumsum([*map(len, sites.values())])[:-1]
    for site, at in zip(sites, np.split(np.arange(len(rows)), starts), strict=True):
        parts[site if len(at) >= columns.MIN_ROWS or len(sites) == 1 else ""].append(at)
    known = {name: columns.of_rule(task.table.columns[name]) for name in task.table.used_columns}
    differing: dict[str, dict[str, columns.Compared]] = {site: {} for site in parts}
    for name, usual in known.items():
        cells = cells_of(sheet, rows, name, rule := task.table.columns[name])
        _count_unusable(sheet, rows, name, rule, cells)
        if rule.type == "number" and (codes := [*columns.find_missing_codes(name, cells, rule)]):
            yield from (replace(problem, quotes_few=True) for problem in codes)
            continue
        expected = {key_of(site) for column in (name, "") for site in task.unlike.get(column, ())}
        for site, places in parts.items():
            own = columns.of_cells(rule, cells[np.concatenate(places)])
            if expected.isdisjoint({"", key_of(site)}) and (kind := columns.difference(own, usual)):
                differing[site][name] = kind, own, usual, "in the model's training data"
    for site, compared in differing.items():
        for problem in columns.problems_of(site or None, compared, known):
            yield replace(problem, quotes_few="own" in problem.facts)


def _count_unusable(sheet: Sheet, rows: Indices, name: str, rule: ColumnSchema, cells: Any) -> None:
    if isinstance(rule, CategoryColumn):
        is_new = positions(cells, rule.values) < 0
        sheet.note("missing-cell", rows[is_new & (cells == "")], name)
        sheet.note("unknown-category", rows[is_new & (cells != "")], name)
    elif not rule.missing:
        sheet.note("missing-cell", rows[np.isnan(cells)], name)
