"""Applying a schema: the same for training, scoring and prediction."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.core.schema import MAX_STANDARD_SCORE, CategoryColumn, ColumnSchema, Schema
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.names import positions
from lipfed_flwr.data.tables.reading.sheet import Sheet
from lipfed_flwr.data.tables.reading.values import Kind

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
